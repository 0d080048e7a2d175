"""What the sandboxes of a dead node are recovered to."""

import e2b
import pytest
from waiting import wait_until

from cluster.steps import TIMEOUT, await_loss, mark_of, marked, post, side_by_side

pytestmark = pytest.mark.machine_only


def snapshot(node, sandbox, mark, wait_for="store"):
    sandbox.commands.run(f"echo {mark} >/dev/shm/mark")
    return post(node, sandbox, "snapshots", 201, waitFor=wait_for)["snapshotID"]


def test_a_recovery_gives_the_newest_stored_state_that_the_sandbox_descends_from(cluster, template):
    (first, second), (source, _, node) = cluster.gateways, cluster.nodes
    first.call("POST", "/v2/sandboxes", 400, {"templateID": template.name, "metadata": {"aenv.recoverable": "no"}})
    moved = marked(source, template, "start")
    snapshot(source, moved, "older")
    moved.commands.run("echo paused >/dev/shm/mark")
    post(source, moved, "pause", 204, waitFor="store")
    post(node, moved, "connect", 201, timeout=TIMEOUT)
    rolled, killed = side_by_side(lambda mark: marked(node, template, mark), ["rolled", "killed"])
    opted_out = marked(node, template, "out", metadata={"aenv.recoverable": "false"})
    side_by_side(lambda one: snapshot(node, one, "any"), [killed, opted_out])
    good, _ = (snapshot(node, rolled, mark) for mark in ("good", "abandoned"))
    client = first.sdk.Sandbox.connect(rolled.sandbox_id, timeout=TIMEOUT)

    # Nothing waits between these and the node's death.
    side_by_side(lambda act: act(), [lambda: post(node, rolled, "rollback", 200, snapshotID=good), killed.kill])
    node.die()
    # Each gateway decides by itself that the node is dead.
    for gateway in (first, second):
        await_loss(gateway, rolled)
    assert first.states()[node.name] == "dead"
    with pytest.raises(e2b.SandboxException, match=f"lost with its node {node.name}"):
        client.commands.run("true")
    failed = {one["sandboxID"] for one in second.call("GET", "/sandboxes/failed", 200)}
    assert rolled.sandbox_id in failed and killed.sandbox_id not in failed
    post(first, killed, "recover", 404)
    assert "opted out" in post(first, opted_out, "recover", 410)["message"]
    origins = [post(second, one, "recover", 201)["recoveredFrom"]["snapshotID"] for one in (rolled, moved)]
    assert origins == [good, None]
    assert [mark_of(first, one) for one in (rolled, moved)] == ["good", "paused"]
    assert first.call("GET", f"/sandboxes/{rolled.sandbox_id}", 200)["parentID"] == good
    node.start()
    cluster.await_ready()


@pytest.mark.full
def test_a_recovery_follows_a_rollback_to_another_sandbox_and_can_be_repeated(cluster, template):
    first, (source, _, node) = cluster.gateways[0], cluster.nodes
    donor, sandbox = marked(source, template, "start"), marked(node, template, "own")
    elder, theirs = (snapshot(source, donor, mark) for mark in ("elder", "theirs"))
    snapshot(node, sandbox, "abandoned")
    post(first, sandbox, "rollback", 200, snapshotID=theirs)
    for expected, mark in [(theirs, "theirs"), (elder, "elder")]:
        (node := cluster.node_of(sandbox)).die()
        await_loss(first, sandbox)
        assert post(first, sandbox, "recover", 201, timeout=TIMEOUT)["recoveredFrom"]["snapshotID"] == expected
        own = first.sdk.Sandbox.connect(sandbox.sandbox_id, timeout=TIMEOUT)
        assert own.commands.run("cat /dev/shm/mark; echo $E2B_SANDBOX_ID").stdout.split() == [mark, own.sandbox_id]
        first.call("DELETE", f"/templates/{expected}", 204)
        node.start()
        cluster.await_ready()


@pytest.mark.full
def test_an_outage_of_the_store_stops_no_sandbox_that_has_opted_out(cluster, template):
    node = cluster.nodes[0]
    held, free = (marked(node, template, "on", metadata={"aenv.recoverable": value}) for value in ("true", "false"))
    side_by_side(lambda one: snapshot(node, one, "on"), [held, free])
    with node.relay.hanging("/rosters/"):
        wait_until(lambda: f"sandbox {held.sandbox_id} is stopped" in node.log())
        assert free.commands.run("cat /dev/shm/mark").stdout == "on\n"
        assert f"sandbox {free.sandbox_id} is stopped" not in node.log()
    cluster.await_ready()
