"""Gateways and nodes that are drained, killed or cut off. No sandbox may run twice, and none may go unreported."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from waiting import wait_until

from cluster.steps import TIMEOUT, await_loss, mark_of, marked

pytestmark = pytest.mark.machine_only


def has_claimed(node, sandbox):
    claims = (one for one in node.relay.log if f"claims/{sandbox.sandbox_id}" in one.target)
    return any((one.method, one.status) == ("PUT", 200) for one in claims)


def test_a_gateway_that_is_killed_rebuilds_what_it_knew(cluster, template):
    first, second = cluster.gateways
    sandbox = marked(first, template, "kept")
    first.process.kill()
    assert mark_of(second, sandbox) == "kept"
    other = marked(second, template, "meanwhile")
    first.start()
    assert [mark_of(first, one) for one in (sandbox, other)] == ["kept", "meanwhile"]


def test_a_drain_moves_sandboxes_under_their_clients(cluster, template):
    first, second = cluster.gateways
    sandbox = marked(first, template, "moved")
    node = cluster.node_of(sandbox)
    paused = marked(node, template, "paused")
    paused.pause()
    assert second.aenv("node", "drain", "--node", node.name).split() == [sandbox.sandbox_id]
    assert sandbox.commands.run("cat /dev/shm/mark").stdout == "moved\n"
    assert cluster.node_of(sandbox) is not node and "draining" in first.aenv("node", "ls")
    node.stop()
    assert mark_of(first, paused) == "paused"
    node.start()
    assert node.vmm_count() == 0


@pytest.mark.parametrize("wait_for", ["captured", "store"])
def test_a_pause_resumes_elsewhere_and_once_when_its_node_is_full(cluster, template, wait_for):
    sandbox = marked(node := cluster.nodes[0], template, "once")
    node.call("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", 204, {"waitFor": wait_for})
    for _ in range(4):
        node.create(template.name)
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(lambda gateway: mark_of(gateway, sandbox), cluster.gateways * 2)) == {"once"}
    assert cluster.node_of(sandbox) is not node
    assert not has_claimed(node, sandbox)


def test_a_dead_node_loses_only_what_is_not_in_the_store(cluster, template):
    (first, second), node = cluster.gateways, cluster.nodes[1]
    lost, saved, paused = (marked(node, template, mark) for mark in ("lost", "saved", "paused"))
    node.call("POST", f"/sandboxes/{paused.sandbox_id}/pause", 204, {"waitFor": "store"})
    snapshot = node.call("POST", f"/sandboxes/{saved.sandbox_id}/snapshots", 201, {"waitFor": "store"})["snapshotID"]
    saved.commands.run("echo later >/dev/shm/mark")
    assert "not lost" in first.call("POST", f"/sandboxes/{saved.sandbox_id}/recover", 409)["message"]
    node.die()
    second.process.kill()
    second.start()
    for gateway in cluster.gateways:
        await_loss(gateway, lost)
    failed = {one["sandboxID"] for one in second.call("GET", "/sandboxes/failed", 200)}
    assert failed & {one.sandbox_id for one in (lost, saved, paused)} == {lost.sandbox_id, saved.sandbox_id}
    first.call("POST", f"/sandboxes/{lost.sandbox_id}/recover", 410)
    first.call("POST", f"/v2/sandboxes/{saved.sandbox_id}/connect", 404)

    with ThreadPoolExecutor() as pool:
        answers = list(
            pool.map(lambda one: one.request("POST", f"/sandboxes/{saved.sandbox_id}/recover"), cluster.gateways)
        )
    assert sorted(status for status, _ in answers) == [201, 409]
    assert min(answers, key=lambda answer: answer[0])[1]["recoveredFrom"]["snapshotID"] == snapshot
    wait_until(lambda: paused.sandbox_id in [one["sandboxID"] for one in first.call("GET", "/v2/sandboxes", 200)])
    assert [mark_of(first, one) for one in (saved, paused)] == ["saved", "paused"]
    node.start()
    cluster.await_ready()
    assert mark_of(second, saved) == "saved" and node.running() == set()
    first.call("DELETE", f"/templates/{snapshot}", 204)


def test_a_node_that_comes_back_empty_still_has_its_volumes_and_a_way_back(cluster, template):
    (first, second), node = cluster.gateways, cluster.nodes[0]
    volume = node.call("POST", "/volumes", 201, {"name": "kept"})["volumeID"]
    saved = marked(node, template, "saved")
    snapshot = node.call("POST", f"/sandboxes/{saved.sandbox_id}/snapshots", 201, {"waitFor": "store"})["snapshotID"]
    node.die()
    second.process.kill()
    second.start()
    second.call("GET", "/volumes", 503)
    await_loss(second, saved)
    for path in ("/volumes", f"/volumes/{volume}"):
        assert "which is down" in second.call("GET", path, 503)["message"]
    node.start()
    cluster.await_ready()
    second.call("DELETE", f"/volumes/{volume}", 204)
    wait_until(lambda: "VM is gone" in first.request("GET", f"/sandboxes/{saved.sandbox_id}")[1].get("message", ""))
    first.aenv("recover", saved.sandbox_id)
    assert mark_of(second, saved) == "saved"
    second.call("POST", f"/sandboxes/{saved.sandbox_id}/recover", 409)
    first.call("DELETE", f"/templates/{snapshot}", 204)


def test_a_node_that_is_cut_off_in_a_resume_gives_way(cluster, template):
    (first, _), (source, other, node) = cluster.gateways, cluster.nodes
    sandbox, running = marked(source, template, "once"), marked(node, template, "held")
    snapshot = node.call("POST", f"/sandboxes/{running.sandbox_id}/snapshots", 201, {"waitFor": "store"})["snapshotID"]
    source.call("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", 204, {"waitFor": "store"})
    with ThreadPoolExecutor() as pool, ExitStack() as starving:
        # With no piece from the store or a peer, it gets no further than its claim.
        starving.enter_context(node.relay.hanging("/pieces/"))
        starving.enter_context(node.host.partitioned(source.host.address, other.host.address))
        resuming = pool.submit(node.request, "POST", f"/v2/sandboxes/{sandbox.sandbox_id}/connect")
        wait_until(lambda: has_claimed(node, sandbox))
        with node.host.partitioned():
            starving.close()
            assert other.request("POST", f"/v2/sandboxes/{sandbox.sandbox_id}/connect")[0] == 404
            await_loss(first, sandbox)
            assert f"sandbox {running.sandbox_id} is stopped" in node.log()
            first.aenv("recover", sandbox.sandbox_id)
            assert mark_of(first, sandbox) == "once"
        resuming.result()
    cluster.await_ready()
    wait_until(lambda: node.running() == {running.sandbox_id} and node.vmm_count() == 1)
    assert cluster.node_of(sandbox) is not node and mark_of(first, running) == "held"
    first.call("DELETE", f"/templates/{snapshot}", 204)


def test_a_gateway_that_cannot_reach_a_living_node_says_so(cluster, template):
    (first, second), node = cluster.gateways, cluster.nodes[0]
    sandbox = marked(node, template, "there")
    with node.host.partitioned(first.host.address):
        wait_until(lambda: first.states()[node.name] == "unreachable")
        assert node.name in first.call("GET", f"/sandboxes/{sandbox.sandbox_id}", 503)["message"]
        assert mark_of(second, sandbox) == "there"
    cluster.await_ready()
    assert mark_of(first, sandbox) == "there"


def test_a_node_does_not_start_on_a_store_that_overwrites(cluster):
    def forget(exchange):
        rivals = [one for one in node.relay.log if one.target == exchange.target and one is not exchange]
        if exchange.method == "PUT" and "/race-" in exchange.target and all(one.status for one in rivals):
            cluster.bucket.call("DELETE", exchange.target.split("/", 2)[2])

    node = cluster.nodes[2]
    node.kill("aenv-server")
    with node.relay.preceded_by(forget), pytest.raises(AssertionError, match="If-None-Match"):
        node.start()
    node.start()


def test_a_node_with_another_cpu_gets_no_snapshot_and_is_drained_by_its_pod(cluster, template, tmp_path):
    (tmp_path / "cpuinfo").write_text("model name : another\n" + Path("/proc/cpuinfo").read_text())
    odd = cluster.add_node(tmp_path / "cpuinfo")
    gateway = cluster.add_gateway("--nodes", ",".join(f"{node.host.address}:8001" for node in cluster.nodes))
    cluster.await_ready()
    own = marked(odd, template, "own")
    snapshot = own.create_snapshot().snapshot_id
    own.kill()
    copies = [gateway.sdk.Sandbox.create(snapshot, timeout=TIMEOUT) for _ in range(4)]
    assert odd.running() == {copy.sandbox_id for copy in copies}
    gateway.call("POST", "/v2/sandboxes", 429, {"templateID": snapshot})
    for copy in copies[1:]:
        copy.kill()

    assert copies[0].sandbox_id in cluster.end_pod(odd)
    cluster.await_ready()
    assert "another VMM" in gateway.request("POST", f"/v2/sandboxes/{copies[0].sandbox_id}/connect")[1]["message"]
    assert gateway.call("GET", f"/sandboxes/{copies[0].sandbox_id}", 200)["state"] == "paused"
