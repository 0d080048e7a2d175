"""The node acts on every field of a request, or refuses the request and names the unsupported field."""

import re
import uuid
from typing import Any

import pytest
from building import Builder
from e2b import Sandbox, Template
from raw import request
from states import TIMEOUT, Tracker, call, detail, post
from test_cli import aenv
from test_openapi import operations

pytestmark = pytest.mark.machine_only
BASE = {"templateID": "base"}
LOGIN = {"type": "registry", "username": "a", "password": "b"}
BUILD = "/v2/templates/none/builds/none"


def test_every_route_refuses_an_unknown_parameter_and_an_unknown_field(sbx: Sandbox) -> None:
    document = call("GET", "/openapi.json", 200)
    nodes = request("GET", "/nodes")
    which_node = f"?node={nodes.json()[0]['id']}" if nodes.status == 200 else ""
    for method, route in operations(document):
        if route.startswith("/console"):
            continue
        path = re.sub(r"\{\w+\}", "none", route.replace("/sandboxes/{id}", f"/sandboxes/{sbx.sandbox_id}"))
        attempts: list[tuple[str, Any]] = [("?surplus=1", None)]
        # The others take a file, or first want a volume's token.
        if not route.startswith(("/uploads", "/volumecontent")):
            attempts.append((which_node if route == "/node/drain" else "", {"surplus": False}))
        for query, body in attempts:
            answer = request(method.upper(), path + query, body)
            assert answer.status == 400 and "surplus" in answer.json()["message"], (method, route, body, answer.body)
    assert detail(sbx)["state"] == "running"


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/v2/sandboxes", {**BASE, "autoResume": {"enabled": True, "after": 3}}, "autoResume.after"),
        ("/v2/sandboxes", {**BASE, "volumeMounts": [{"name": "a", "path": "/a", "sub": "b"}]}, "volumeMounts[0].sub"),
        ("/v2/sandboxes", {**BASE, "network": {"rules": {"a.test": [{"transform": {"body": "b"}}]}}}, "transform.body"),
        ("/v2/sandboxes", {**BASE, "drives": [{"image": "a", "cache": True}]}, "drives[0].cache"),
        ("/v2/sandboxes", {**BASE, "metadata": {"aenv.drives": '[{"image": "a", "cache": true}]'}}, "[0].cache"),
        ("/v2/sandboxes", {**BASE, "imageRegistry": {**LOGIN, "token": "c"}}, "token"),
        ("/v2/sandboxes", {**BASE, "imageRegistry": LOGIN}, "imageRegistry"),
        ("/v2/sandboxes", {**BASE, "autoPauseMemory": False}, "autoPauseMemory"),
        ("/v3/templates", {"name": "a", "teamID": "b"}, "teamID"),
        ("/v3/templates", {"name": "a", "alias": "b"}, "alias"),
        (BUILD, {"steps": [{"type": "RUN", "args": ["true"], "mounts": ["a"]}]}, "steps[0].mounts"),
        (BUILD, {"steps": [{"type": "RUN", "args": ["true"], "filesHash": "a"}]}, "filesHash"),
        (BUILD, {"fromTemplate": "base", "fromImageRegistry": LOGIN}, "fromImageRegistry"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_is_refused_at_any_depth_and_where_it_would_do_nothing(path: str, body: Any, name: str) -> None:
    assert name in call("POST", path, 400, body)["message"]


def test_what_is_null_or_empty_asks_for_nothing() -> None:
    nothing = {"a": None, "b": "", "c": [], "d": {}}
    body = {**BASE, **nothing, "network": {**nothing, "egressProxy": {}}, "autoResume": nothing}
    call("POST", "/node/size?surplus=", 200, body)
    call("GET", "/snapshots?surplus=", 200, nothing)
    # The TypeScript SDK sends these with each step.
    step = {"type": "RUN", "args": ["true"], "forceUpload": True, "resolveSymlinks": False, "gzip": True}
    call("POST", BUILD, 404, {"steps": [step]})


def test_a_fork_and_a_snapshot_take_metadata_and_a_fork_variables(tracker: Tracker) -> None:
    parent, job = tracker.create(metadata={"role": "parent"}, envs={"A": "parent", "B": "parent"}), uuid.uuid4().hex
    [child] = post(parent, "fork", 201, timeout=TIMEOUT, metadata={"role": "child"}, envVars={"B": "child"})
    child = Sandbox.connect(child["sandbox"]["sandboxID"])
    assert detail(child)["metadata"] == {**tracker.metadata, "role": "child"}
    assert [one.commands.run("echo $A $B").stdout for one in (parent, child)] == ["parent parent\n", "parent child\n"]
    for body, name in [({"envVars": {"A=B": ""}}, "envVars"), ({"metadata": {"aenv.cpuCount": "2"}}, "aenv.cpuCount")]:
        assert name in post(parent, "fork", 400, **body)["message"]

    post(parent, "snapshots", 201)
    marked = post(parent, "snapshots", 201, metadata={"job": job, "step": "1"})
    assert marked["metadata"] == {"job": job, "step": "1"}
    for wanted, found in [(f"job%3D{job}", [marked]), (f"job%3D{job}%26step%3D2", []), ("role%3Dparent", [])]:
        listed = call("GET", f"/snapshots?metadata={wanted}", 200)
        assert [one["snapshotID"] for one in listed] == [one["snapshotID"] for one in found]


@pytest.mark.parametrize("long", ["x" * 200_000, "x " * 100_000], ids=["a word", "words"])
def test_an_error_does_not_quote_a_request_at_any_length(long: str) -> None:
    for answer in [
        request("POST", "/v2/sandboxes", {"templateID": long}),
        request("POST", "/v2/sandboxes", {**BASE, long: 1}),
        request("POST", "/v2/sandboxes", {**BASE, "timeout": long}),
        request("GET", "/health", headers={"E2b-Sandbox-Id": long[:50_000]}),
    ]:
        assert answer.status >= 400 and len(answer.body) < 3500, answer.body[:200]


def test_an_empty_id_is_called_that() -> None:
    for arguments in [("exec", "", "true"), ("delete", ""), ("snapshot", "rm", ""), ("template", "rm", "..")]:
        done = aenv(*arguments)
        assert done.returncode == 2 and b"expected an id" in done.stderr, done.stderr
    assert "empty id" in call("DELETE", "/sandboxes/", 400)["message"]


def test_the_lineage_knows_a_template_by_all_that_a_create_does(tracker: Tracker, builder: Builder) -> None:
    name = builder.name()
    build = builder.build(Template().from_template("base"), f"{name}:v1").info
    assert [entry["id"] for entry in call("GET", f"/lineage?id={name}:v1", 200)] == [name]
    sandbox = tracker.create(f"{name}:v1")
    for given in (name, f"{name}:v1", build.template_id, f"{name}:{build.build_id}"):
        assert [entry["id"] for entry in call("GET", f"/lineage?id={given}", 200)] == [name, sandbox.sandbox_id]
    call("GET", f"/lineage?id={name}:v2", 404)
