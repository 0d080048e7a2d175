"""A gateway decodes each request and each answer, and encodes them again. Nothing may get lost on the way."""

import json
import os
import urllib.request

import e2b
import pytest
from waiting import wait_until

from cluster.steps import TIMEOUT, post

pytestmark = pytest.mark.machine_only


def test_a_gateway_says_of_a_sandbox_what_its_node_says(cluster, template):
    first, second = cluster.gateways
    secret = first.call("POST", "/secrets", 201, {"name": "token", "value": "a", "metadata": {"for": "test"}})
    sandbox = first.sdk.Sandbox.create(template.name, timeout=TIMEOUT, metadata={"a&b": "c=%41 é"})
    node, path = cluster.node_of(sandbox), f"/sandboxes/{sandbox.sandbox_id}"
    second.call("PUT", f"{path}/network", 204, {"denyOut": ["192.0.2.0/24"]})
    second.call("PUT", f"{path}/paused-retention", 204, {"pausedRetentionSeconds": None})
    post(second, sandbox, "timeout", 204, timeout=TIMEOUT + 1)
    post(second, sandbox, "refreshes", 204)
    detail = second.call("GET", path, 200)
    assert detail == {**node.call("GET", path, 200), "node": node.name}
    assert detail["network"]["denyOut"] == ["192.0.2.0/24"]
    for metadata, count in [({"a&b": "c=%41 é"}, 1), ({"a&b": "c"}, 0)]:
        assert len(second.sdk.Sandbox.list(query=e2b.SandboxQuery(metadata=metadata)).next_items()) == count
    for logs in (f"{path}/logs?limit=1", f"/v2{path}/logs?limit=1"):
        assert second.call("GET", logs, 200) == node.call("GET", logs, 200)
    wait_until(lambda: second.call("GET", f"{path}/metrics", 200))
    newest = second.call("GET", f"/sandboxes/metrics?sandbox_ids={sandbox.sandbox_id}", 200)
    assert list(newest["sandboxes"]) == [sandbox.sandbox_id]

    post(second, sandbox, "pause", 204)
    post(first, sandbox, "connect", 201, timeout=TIMEOUT)
    post(second, sandbox, "connect", 200, timeout=TIMEOUT)
    assert "surplus" in post(second, sandbox, "pause", 400, surplus=1)["message"]

    assert second.call("GET", "/secrets/token", 200) == secret
    assert second.call("POST", "/secrets/token", 200, {"value": "b"})["currentVersion"] == secret["currentVersion"] + 1
    assert [one["name"] for one in first.call("GET", "/secrets", 200)] == ["token"]
    second.call("DELETE", "/secrets/token", 204)


def test_a_gateway_says_of_a_template_what_a_node_says(cluster, template):
    first, node, name = cluster.gateways[0], cluster.nodes[0], template.name
    for path in (f"/templates/{name}", f"/v2/templates/{name}", f"/templates/aliases/{name}"):
        assert first.call("GET", path, 200) == node.call("GET", path, 200)
    for path in ("/templates", "/v2/templates"):
        assert node.call("GET", f"/templates/{name}", 200)["templateID"] in str(first.call("GET", path, 200))
    [build] = first.call("GET", f"/templates/{name}/builds", 200)
    assert first.call("POST", "/templates/tags", 201, {"target": name, "tags": ["t"]})["buildID"] == build["buildID"]
    assert "t" in [one["tag"] for one in first.call("GET", f"/templates/{name}/tags", 200)]
    first.call("DELETE", "/templates/tags", 204, {"name": name, "tags": ["t"]})
    assert "t" not in [one["tag"] for one in first.call("GET", f"/templates/{name}/tags", 200)]
    assert "not whole" in first.call("PUT", "/uploads/token", 403)["message"]


def test_the_files_of_a_volume_stream_through_a_gateway(cluster):
    first, second = cluster.gateways
    volume = first.call("POST", "/volumes", 201, {"name": "streamed"})
    content, token = f"/volumecontent/{volume['volumeID']}", {"Authorization": f"Bearer {volume['token']}"}
    second.call("POST", f"{content}/dir?path=/a%20b", 201, **token)
    for name, data in [("empty", b""), ("large", os.urandom(3 << 20))]:
        target = f"{content}/file?path=/a%20b/{name}"
        urllib.request.urlopen(urllib.request.Request(first.url + target, data, token, method="PUT")).close()
        with urllib.request.urlopen(urllib.request.Request(second.url + target, headers=token)) as answer:
            assert (answer.headers["Content-Length"], answer.read()) == (str(len(data)), data)
    assert first.call("PATCH", f"{content}/path?path=/a%20b/large", 200, {"mode": 0o600}, **token)["mode"] == 0o600
    first.call("DELETE", f"{content}/path?path=/a%20b/empty", 204, **token)
    listed = second.call("GET", f"{content}/dir?path=/a%20b", 200, **token)
    assert listed == [second.call("GET", f"{content}/path?path=/a%20b/large", 200, **token)]
    assert second.call("GET", f"{content}/file?path=/missing", 404, **token)["code"] == "404"
    # The operator's key, which these calls also carry, is no token.
    second.call("GET", f"{content}/dir?path=/", 401)
    second.call("DELETE", f"/volumes/{volume['volumeID']}", 204)


def test_a_gateway_has_the_limits_and_the_answers_of_a_node(cluster, template):
    gateway, node = cluster.gateways[0], cluster.nodes[0]
    body = {"templateID": "nosuch", "envVars": {f"V{number}": "x" * 120_000 for number in range(8)} | {"LAST": ""}}
    body["envVars"]["LAST"] = "x" * ((1 << 20) - len(json.dumps(body)))
    unused = f"/lineage?id={template.name}"
    for server in (gateway, node):
        server.call("POST", "/v2/sandboxes", 404, body)
        server.call("POST", "/v2/sandboxes", 413, {**body, "timeout": 1})
        assert [entry["id"] for entry in server.call("GET", unused, 200)] == [template.name]
        assert "not found" in server.call("GET", "/sandboxes/%66ailed", 404)["message"]
    node.call("POST", "/sandboxes/lost/recover", 501)

    volume = gateway.call("POST", "/volumes", 201, {"name": "sized"})
    with_volume = {"templateID": template.name, "volumeMounts": [{"name": "sized", "path": "/data"}]}
    assert {gateway.call("POST", "/node/size", 200, with_volume)["cpuCount"] for _ in range(12)} == {1}
    gateway.call("DELETE", f"/volumes/{volume['volumeID']}", 204)

    parent = gateway.sdk.Sandbox.create(template.name, timeout=TIMEOUT, metadata={"parent": "x" * 60_000})
    for count in (1, 5):
        assert "64 KiB" in post(gateway, parent, "fork", 400, count=count, metadata={"child": "x" * 60_000})["message"]
