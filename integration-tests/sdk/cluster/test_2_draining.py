"""Drains that find no room, nodes that stop after one, and traffic for what they had paused."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from waiting import wait_until

from cluster.steps import TIMEOUT, marked, post, side_by_side

pytestmark = pytest.mark.machine_only


def states(gateway):
    return {one["sandboxID"]: one["state"] for one in gateway.call("GET", "/v2/sandboxes", 200)}


def test_sandboxes_that_a_drain_cannot_move_are_named_and_go_on_when_there_is_room(cluster, template):
    first, (node, other, closed) = cluster.gateways[0], cluster.nodes
    sandboxes = side_by_side(lambda mark: marked(node, template, mark), "abc")
    fillers = side_by_side(lambda _: other.create(template.name), range(3))
    first.aenv("node", "drain", "--node", closed.name)

    drain = first.try_aenv("node", "drain", "--node", node.name)
    [moved] = drain.stdout.split()
    waiting, kept = (one for one in sandboxes if one.sandbox_id != moved)
    assert drain.returncode == 1 and waiting.sandbox_id in drain.stderr and kept.sandbox_id in drain.stderr
    post(first, kept, "pause", 204)
    node.stop()
    wait_until(lambda: first.states()[node.name] == "unreachable")
    assert sorted(states(first).values()) == ["paused"] * 2 + ["running"] * 4

    side_by_side(lambda filler: filler.kill(), fillers)
    wait_until(lambda: states(first)[waiting.sandbox_id] == "running")
    resumed = first.sdk.Sandbox.connect(waiting.sandbox_id, timeout=TIMEOUT)
    assert resumed.commands.run("cat /dev/shm/mark").stdout.strip() == "abc"[sandboxes.index(waiting)]
    assert states(first)[kept.sandbox_id] == "paused"
    first.call("DELETE", f"/sandboxes/{kept.sandbox_id}", 204)
    assert kept.sandbox_id not in states(first)
    closed.call("DELETE", "/node/drain", 204)
    node.start()


def test_a_command_of_the_cli_outlives_a_drain_and_what_it_woke_is_paused_again(cluster, template):
    first = cluster.gateways[0]
    sandbox = marked(first, template, "asleep")
    node = cluster.node_of(sandbox)
    sandbox.pause()
    script = "echo before; touch /tmp/begun; until [ -e /tmp/go ]; do sleep 0.2; done; echo after"
    with ThreadPoolExecutor() as pool:
        printed = pool.submit(first.aenv, "exec", "-n", sandbox.sandbox_id, "sh", "-c", script)
        wait_until(lambda: sandbox.is_running() and sandbox.files.exists("/tmp/begun"))
        assert first.aenv("node", "drain", "--node", node.name).split() == [sandbox.sandbox_id]
        sandbox.files.write("/tmp/go", "")
        assert printed.result() == "before\nafter\n"
    assert states(first) == {sandbox.sandbox_id: "paused"}
    first.aenv("node", "reopen", "--node", node.name)


def test_traffic_resumes_a_sandbox_elsewhere_when_its_node_takes_no_starts(cluster, template):
    first = cluster.gateways[0]
    sandbox = marked(first, template, "woken", lifecycle={"on_timeout": "pause", "auto_resume": True})
    node = cluster.node_of(sandbox)
    sandbox.pause()
    first.call("POST", f"/node/drain?node={node.name}", 200, {"waitFor": "disk"})
    assert side_by_side(lambda _: sandbox.files.read("/dev/shm/mark"), range(4)) == ["woken\n"] * 4
    assert cluster.node_of(sandbox) is not node
    node.call("DELETE", "/node/drain", 204)


@pytest.mark.full
def test_a_gateway_that_dies_in_a_wide_fork_leaves_no_capture(cluster, template):
    first, second = cluster.gateways
    parent = marked(node := cluster.nodes[0], template, "parent")
    others = [one.relay.hanging("/records/forks/") for one in cluster.nodes if one is not node]
    with others[0], others[1]:
        connection = first.begin("POST", f"/sandboxes/{parent.sandbox_id}/fork", {"count": 6})
        wait_until(lambda: cluster.records("forks") != [])
        first.process.kill()
        connection.close()
        wait_until(lambda: cluster.records("forks") == [])
    assert second.call("GET", "/snapshots", 200) == []
    first.start()
