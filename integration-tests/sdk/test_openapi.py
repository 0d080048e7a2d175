"""The OpenAPI description against the node that serves it."""

import re
from typing import Any

import openapi_spec_validator
import pytest
from jsonschema import Draft202012Validator
from raw import request
from states import TIMEOUT, Tracker

pytestmark = pytest.mark.machine_only
METHODS = ("get", "post", "put", "patch", "delete")
PARAMETER = re.compile(r"\{\w+\}")


@pytest.fixture(scope="module")
def document() -> dict[str, Any]:
    answer = request("GET", "/openapi.json", headers={})
    assert (answer.status, answer.headers["Content-Type"]) == (200, "application/json")
    return answer.json()


def operations(document: dict[str, Any]) -> list[tuple[str, str]]:
    return [(method, path) for path, item in document["paths"].items() for method in METHODS if method in item]


def test_the_document_is_valid(document: dict[str, Any]) -> None:
    openapi_spec_validator.validate(document)
    assert document["info"]["version"] == request("GET", "/node").json()["version"]


def test_the_node_has_each_operation_and_guards_it_as_described(document: dict[str, Any]) -> None:
    for method, path in operations(document):
        # Nothing has this name, and this body is no JSON, so nothing is changed.
        call = (method.upper(), PARAMETER.sub("no-such-thing", path), None if method == "get" else "?")
        answer = request(*call)
        assert answer.status < 500 and answer.status != 405, (call, answer.body)
        assert b"there is no route" not in answer.body, call
        needs_key = document["paths"][path][method].get("security", document["security"]) == [{"key": []}]
        assert (b"X-API-Key header is missing" in request(*call, headers={}).body) == needs_key, call


def test_real_requests_and_answers_fit_their_schemas(document: dict[str, Any], tracker: Tracker) -> None:
    def fit(value: Any, described: dict[str, Any]) -> None:
        schema = described["content"]["application/json"]["schema"]
        Draft202012Validator({**schema, "components": document["components"]}).validate(value)

    def call(method: str, path: str, *names: str, body: Any = None, query: str = "") -> Any:
        operation, values = document["paths"][path][method], iter(names)
        if body is not None:
            fit(body, operation["requestBody"])
        answer = request(method.upper(), PARAMETER.sub(lambda _: next(values), path) + query, body)
        assert str(answer.status) in operation["responses"], (method, path, answer.status, answer.body)
        described = operation["responses"][str(answer.status)]
        assert bool(answer.body) == ("content" in described), (method, path)
        if answer.body:
            fit(answer.json(), described)
            return answer.json()
        return None

    it = call("post", "/v2/sandboxes", body={"templateID": "base", "timeout": TIMEOUT, "metadata": tracker.metadata})
    it = it["sandboxID"]
    call("get", "/sandboxes/{id}", it)
    for path in ("/sandboxes/{id}/metrics", "/sandboxes/{id}/logs", "/v2/sandboxes/{id}/logs"):
        assert call("get", path, it)
    assert it in call("get", "/sandboxes/metrics", query=f"?sandbox_ids={it}")["sandboxes"]
    snapshot = call("post", "/sandboxes/{id}/snapshots", it, body={})["snapshotID"]
    call("post", "/sandboxes/{id}/fork", it, body={"count": 1, "timeout": TIMEOUT})
    call("post", "/sandboxes/{id}/pause", it, body={"waitFor": "captured"})
    assert call("get", "/sandboxes/{id}", it)["pauseMode"] == "full"
    assert call("get", "/snapshots/{id}", snapshot)
    for path in ("/v2/sandboxes", "/sandboxes", "/snapshots", "/lineage", "/v2/templates", "/node", "/node/load"):
        assert call("get", path)
    for path in ("/v2/templates/{id}", "/templates/{id}/tags", "/templates/aliases/{name}"):
        assert call("get", path, "base")
    build = call("get", "/templates/{id}/builds", "base")[0]["buildID"]
    call("get", "/templates/{id}/builds/{build}/status", "base", build)
    fit(request("GET", "/sandboxes/nothing").json(), document["components"]["responses"]["Error"])
