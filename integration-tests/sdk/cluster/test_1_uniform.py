"""Several nodes give the answers that one would."""

import json
import subprocess

import e2b
import pytest
from teams import new_key
from waiting import wait_until

from cluster.steps import TIMEOUT, grpcurl, marked, post, side_by_side

pytestmark = pytest.mark.machine_only


def test_a_name_stands_for_one_snapshot_and_a_deleted_one_is_gone_on_every_node(cluster, template):
    first, second = cluster.gateways
    sources = side_by_side(lambda node: marked(node, template, node.name), cluster.nodes[:2])
    older, newer = (post(first, source, "snapshots", 201, name="best")["snapshotID"] for source in sources)
    assert [(one["snapshotID"], one["names"]) for one in second.call("GET", "/snapshots", 200)] == [
        (newer, ["best"]),
        (older, []),
    ]
    for node in cluster.nodes:
        assert node.call("GET", "/snapshots/best", 200)["snapshotID"] == newer
        assert node.call("GET", f"/snapshots/{older}", 200)["names"] == []
    copy = cluster.nodes[2].create("best")
    assert [one["sandboxID"] for one in first.call("GET", "/v2/sandboxes?template=best", 200)] == [copy.sandbox_id]
    first.call("POST", "/v3/templates", 409, {"name": "best"})
    post(first, copy, "snapshots", 409, name=template.name)

    assert second.sdk.Sandbox.delete_snapshot("best")
    for server in [*cluster.gateways, *cluster.nodes]:
        assert [one["snapshotID"] for one in server.call("GET", "/snapshots", 200)] == [older]
        for name in ("best", newer):
            server.call("POST", "/v2/sandboxes", 404, {"templateID": name})
    assert not first.sdk.Sandbox.delete_snapshot("best")


def test_the_lineage_and_the_events_span_nodes(cluster, template):
    first, second = cluster.gateways
    parent = marked(first, template, "root")
    snapshot = post(first, parent, "snapshots", 201, name="trunk")["snapshotID"]
    watching = grpcurl(cluster, second, "WatchEvents", {"sandbox_ids": [parent.sandbox_id]})
    with subprocess.Popen(watching, stdout=subprocess.PIPE, text=True) as watch:
        try:
            kinds = (line for line in watch.stdout if "KIND_" in line)
            assert "KIND_WATCHING" in next(kinds)
            children = parent.fork(count=4, timeout=TIMEOUT)
            assert "KIND_FORKED" in next(kinds)
        finally:
            watch.kill()
    [far, *_] = [child for child in children if cluster.node_of(child) is not cluster.node_of(parent)]

    def parents(query=""):
        return {entry["id"]: entry["parentID"] for entry in second.call("GET", f"/lineage{query}", 200)}

    fork = first.call("GET", f"/sandboxes/{parent.sandbox_id}", 200)["parentID"]
    trunk = {template.name: None, snapshot: template.name, fork: snapshot}
    family = {**trunk, **{one.sandbox_id: fork for one in [parent, *children]}}
    assert parents("?id=trunk") == parents(f"?id={template.name}") == family
    assert parents(f"?id={far.sandbox_id}") == {**trunk, far.sandbox_id: fork}
    assert [one["snapshotID"] for one in first.call("GET", "/snapshots", 200)] == [snapshot]
    wait_until(lambda: cluster.records("forks") == [])

    post(second, far, "rollback", 200, snapshotID="trunk")
    assert first.call("GET", f"/sandboxes/{far.sandbox_id}", 200)["parentID"] == snapshot
    side_by_side(lambda child: child is far or child.kill(), children)
    node = cluster.node_of(parent)
    first.aenv("node", "drain", "--node", node.name)
    first.aenv("node", "reopen", "--node", node.name)
    assert parents(f"?id={snapshot}") == {**trunk, parent.sandbox_id: fork, far.sandbox_id: snapshot}
    assert [entry["deleted"] for entry in first.call("GET", "/lineage", 200) if entry["id"] == snapshot] == [False]


@pytest.mark.parametrize("count", [1, 5])
def test_a_fork_keeps_its_metadata_and_variables_and_is_made_once_for_its_key(cluster, template, count):
    first = cluster.gateways[0]
    path = f"/sandboxes/{first.sdk.Sandbox.create(template.name, timeout=TIMEOUT).sandbox_id}/fork"
    body = {"count": count, "timeout": TIMEOUT, "metadata": {"branch": "b"}, "envVars": {"BRANCH": "b"}}
    key = {"Idempotency-Key": f"fork-{count}"}
    children, repeated = side_by_side(lambda one: one.call("POST", path, 201, body, **key), cluster.gateways)
    assert children == repeated
    ids = [child["sandbox"]["sandboxID"] for child in children]
    assert sorted(one["sandboxID"] for one in first.call("GET", "/v2/sandboxes?metadata=branch%3Db", 200)) == ids
    echoed = side_by_side(lambda one: first.sdk.Sandbox.connect(one).commands.run("echo $BRANCH").stdout, ids)
    assert echoed == ["b\n"] * count
    first.call("POST", path, 409, {**body, "count": 2}, **key)


def test_quotas_of_snapshots_and_templates_hold_over_all_nodes(cluster, image):
    key, (first, second) = new_key(), cluster.gateways
    (cluster.folder / "teams.toml").write_text(f"[blue]\nkeys = ['{key}']\nquota.snapshots = 2\nquota.templates = 2\n")
    blue = {"X-API-Key": key}
    wait_until(
        lambda: all(one.request("GET", "/volumes", **blue)[0] == 200 for one in [*cluster.gateways, *cluster.nodes])
    )
    first.sdk_with(key).Template.build(e2b.Template().from_image(image), "own")
    body = {"templateID": "own", "timeout": TIMEOUT}
    ids = side_by_side(lambda node: node.request("POST", "/v2/sandboxes", body, **blue)[1]["sandboxID"], cluster.nodes)
    statuses = side_by_side(lambda one: second.request("POST", f"/sandboxes/{one}/snapshots", **blue)[0], ids * 2)
    assert sorted(statuses) == [201] * 2 + [403] * 4
    first.call("DELETE", f"/templates/{first.call('GET', '/snapshots', 200, **blue)[0]['snapshotID']}", 204)
    keyed = {**blue, "Idempotency-Key": "last"}
    taken = [one.call("POST", f"/sandboxes/{ids[0]}/snapshots", 201, **keyed) for one in cluster.gateways]
    assert taken[0]["snapshotID"] == taken[1]["snapshotID"]
    # A fork that spills over to another node does not count as a snapshot.
    children = first.call("POST", f"/sandboxes/{ids[0]}/fork", 201, {"count": 4}, **blue)
    assert all("sandbox" in child for child in children), children
    assert [first.request("POST", "/v3/templates", {"name": f"t{n}"}, **blue)[0] for n in range(6)] == [202] + [403] * 5


@pytest.mark.full
def test_creates_that_fail_take_no_place_from_those_beside_them(cluster, template):
    batch = {"requests": [{"template": "nosuch"}, {"template": template.name}], "copies": 12}
    outcomes = subprocess.check_output(grpcurl(cluster, cluster.gateways[0], "BatchCreate", batch), text=True)
    assert outcomes.count('"sandboxId"') == 12, outcomes


def test_an_operator_sees_all_nodes_through_a_gateway(cluster, template):
    first, node = cluster.gateways[0], cluster.nodes[1]
    sandbox = node.create(template.name)
    assert first.call("GET", f"/sandboxes/{sandbox.sandbox_id}", 200)["node"] == node.name
    assert node.name in first.aenv("ls")
    for choice in ([], ["--node", node.name]):
        checked = json.loads(first.aenv("fsck", "--json", *choice))
        assert checked["problems"] == [] and checked["storeRecords"]
    for path in ("/nodes", "/health", "/node", "/lineage", "/v2/sandboxes", "/snapshots"):
        assert "surplus" in first.call("GET", f"{path}?surplus=1", 400)["message"]
    metrics = first.metrics()
    assert 'route="GET /sandboxes/{id}"' in metrics and 'route="POST /node/fsck"' in metrics


def test_a_collection_leaves_no_claim_of_a_sandbox_that_has_ended(cluster, template):
    first, (own, other, _) = cluster.gateways[0], cluster.nodes
    sandbox = own.create(template.name)
    for node in (own, other):
        post(own, sandbox, "pause", 204, waitFor="store")
        post(node, sandbox, "connect", 201, timeout=TIMEOUT)
    # The last pause stays, for a recovery.
    wait_until(lambda: len(cluster.records(f"sandboxes/{sandbox.sandbox_id}")) == 1)
    first.call("POST", "/store/gc", 200, {"minAgeSeconds": 0})
    assert len(cluster.records(f"claims/{sandbox.sandbox_id}")) == 2
    first.call("DELETE", f"/sandboxes/{sandbox.sandbox_id}", 204)
    wait_until(lambda: cluster.records("sandboxes") == [])
    wait_until(lambda: first.call("POST", "/store/gc", 200, {"minAgeSeconds": 0}) and cluster.records("claims") == [])
