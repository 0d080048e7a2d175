"""One API in front of several nodes."""

import json
import os
import socket
import subprocess
import urllib.request

import e2b
import pytest
from teams import new_key
from waiting import wait_until

from cluster.harness import DOMAIN
from cluster.steps import TIMEOUT, grpcurl, side_by_side

pytestmark = pytest.mark.machine_only


def test_three_cold_nodes_read_the_store_about_once(cluster, template):
    logs = [node.relay.log for node in cluster.nodes]
    side_by_side(lambda node: template.check(node.create(template.name)), cluster.nodes)
    fetched = sum(exchange.fetched for log in logs for exchange in log if "/pieces/" in exchange.target)
    read = max(node.call("GET", "/node", 200)["cache"]["usedBytes"] for node in cluster.nodes)
    # Without sharing, the nodes would read three times as much. The limit is loose, because a node skips a peer that is
    # slow for a moment. The benchmark has the exact figure.
    assert template.size < fetched < 2 * read


def test_the_accounts_may_only_follow_pods(cluster):
    def may(account, *what):
        return cluster.kubernetes.kubectl(
            "auth", "can-i", f"--as=system:serviceaccount:aenv:{account}", *what, check=False
        )

    assert may("aenv-gateway", "watch", "pods") == "yes\n"
    for what in [("get", "secrets"), ("delete", "pods"), ("list", "pods", "-n", "default"), ("list", "nodes")]:
        assert may("aenv-gateway", *what) == "no\n"
    assert may("aenv-node", "list", "pods") == "no\n"


def test_only_members_use_the_cluster_port(cluster):
    with pytest.raises(OSError):
        urllib.request.urlopen(f"http://{cluster.nodes[0].host.address}:8001/health")
    unknown = subprocess.run(["curl", "-ks", f"https://{cluster.nodes[0].host.address}:8001/health"], check=False)
    assert unknown.returncode != 0
    cluster.gateways[0].call("POST", "/aenv.cluster.Node/ListLiveNodes", 404, **{"aenv-cluster-call": "1"})


def test_what_one_gateway_made_the_other_serves_at_once(cluster, template):
    first, second = cluster.gateways
    sandbox = second.sdk.Sandbox.connect(first.sdk.Sandbox.create(template.name, timeout=TIMEOUT).sandbox_id)
    data = os.urandom(3 << 20)
    sandbox.files.write("data", data)
    assert sandbox.files.read("data", format="bytes") == data
    signed = sandbox.download_url("data", use_signature_expiration=60).partition("/files")[2]
    assert urllib.request.urlopen(f"{first.url}/files{signed}").read() == data

    answer = "HTTP/1.1 101 Switching Protocols\\r\\nConnection: upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n"
    sandbox.files.write(
        "/tmp/echo", f"while read -r line && [ ${{#line}} -gt 1 ]; do :; done; printf '{answer}'; exec cat"
    )
    sandbox.commands.run("nc -ll -p 3000 -e sh /tmp/echo", background=True)
    wait_until(lambda: ":0BB8" in sandbox.commands.run("cat /proc/net/tcp*").stdout)
    with (
        socket.create_connection((first.host.address, 8000), timeout=60) as connection,
        connection.makefile("rb") as lines,
    ):
        host = f"3000-{sandbox.sandbox_id}.{DOMAIN}"
        connection.sendall(
            f"GET / HTTP/1.1\r\nHost: {host}\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n".encode()
        )
        assert b" 101 " in b"".join(iter(lines.readline, b"\r\n")), lines.read1()
        connection.sendall(b"there and back\n")
        assert lines.readline() == b"there and back\n"

    assert sandbox.kill() and not sandbox.is_running()
    first.call("GET", f"/sandboxes/{sandbox.sandbox_id}", 404)


def test_grpc_creates_runs_and_watches(cluster, template):
    first, second = cluster.gateways
    with subprocess.Popen(grpcurl(cluster, second, "WatchEvents", {}), stdout=subprocess.PIPE, text=True) as watch:
        try:
            assert any("KIND_WATCHING" in line for line in watch.stdout)
            made = json.loads(subprocess.check_output(grpcurl(cluster, first, "Create", {"template": template.name})))
            assert any(made["sandboxId"] in line for line in watch.stdout)
        finally:
            watch.kill()
    command = {"sandbox_id": made["sandboxId"], "argv": ["echo", "hi"]}
    for method, message in [("Run", command), ("Exec", {"start": command})]:
        assert '"stdout": "aGkK"' in subprocess.check_output(grpcurl(cluster, second, method, message), text=True)
    missing = subprocess.run(
        grpcurl(cluster, first, "Run", {**command, "sandbox_id": "x"}), capture_output=True, text=True, check=False
    )
    assert "NotFound" in missing.stderr


def test_a_burst_fills_the_cluster_and_is_listed_in_pages(cluster, template):
    body = {"templateID": template.name, "timeout": TIMEOUT}
    answers = side_by_side(
        lambda number: cluster.gateways[number % 2].request("POST", "/v2/sandboxes", body), range(13)
    )
    assert sorted(status for status, _ in answers) == [201] * 12 + [429]
    assert all(
        "maximum number of concurrent sandboxes" in answer["message"] for status, answer in answers if status == 429
    )
    ids = {answer["sandboxID"] for status, answer in answers if status == 201}
    cluster.gateways[0].call("POST", f"/sandboxes/{min(ids)}/pause", 204, {"waitFor": "store"})
    for node in cluster.nodes:
        node.call("GET", f"/sandboxes/{min(ids)}", 200)

    pages, listed = cluster.gateways[1].sdk.Sandbox.list(limit=5), []
    while pages.has_next:
        listed += pages.next_items()
    assert sorted(one.sandbox_id for one in listed) == sorted(ids)
    assert [one.started_at for one in listed] == sorted((one.started_at for one in listed), reverse=True)
    assert (
        len(cluster.gateways[0].call("GET", "/sandboxes", 200))
        == len(cluster.gateways[0].call("GET", "/node/load", 200)["running"])
        == 11
    )
    cluster.gateways[0].call("DELETE", f"/sandboxes/{min(ids)}", 204)
    assert cluster.gateways[1].call("GET", "/v2/sandboxes?state=paused", 200) == []


def test_a_quota_and_an_idempotency_key_hold_across_gateways(cluster, template, image):
    key = new_key()
    (cluster.folder / "teams.toml").write_text(f"[red]\nkeys = ['{key}']\nquota.memory_mb = 800\n")
    servers = [*cluster.gateways, *cluster.nodes]
    wait_until(lambda: all(one.request("GET", "/volumes", **{"X-API-Key": key})[0] == 200 for one in servers))
    body = {"templateID": template.name, "timeout": TIMEOUT}
    same = side_by_side(
        lambda one: one.call("POST", "/v2/sandboxes", 201, body, **{"Idempotency-Key": "k"}), cluster.gateways * 2
    )
    assert len({answer["sandboxID"] for answer in same}) == 1

    red = cluster.gateways[0].sdk_with(key)
    red.Template.build(e2b.Template().from_image(image), "own")
    body["templateID"] = "own"
    answers = side_by_side(
        lambda one: one.request("POST", "/v2/sandboxes", body, **{"X-API-Key": key}), cluster.gateways * 4
    )
    assert sorted(status for status, _ in answers) == [201] * 3 + [429] * 5
    made = next(answer["sandboxID"] for status, answer in answers if status == 201)
    assert len(red.Sandbox.list().next_items()) == 3
    cluster.gateways[1].call("DELETE", f"/sandboxes/{made}", 204, **{"X-API-Key": key})
    parent = red.Sandbox.list().next_items()[0].sandbox_id
    children = cluster.gateways[0].call(
        "POST", f"/sandboxes/{parent}/fork", 201, {"count": 2, "timeout": TIMEOUT}, **{"X-API-Key": key}
    )
    assert ["sandbox" in child for child in children] == [True, False]


def test_nodes_that_need_the_same_step_run_it_once(cluster, template, tmp_path):
    (tmp_path / "note").write_text("copied")
    recipe = e2b.Template(file_context_path=tmp_path).from_template(template.name).copy("note", "/note")
    recipe = recipe.run_cmd("head -c 16 /dev/urandom | md5sum >/drawn", user="root")
    builders = [cluster.gateways[0], *cluster.nodes[:2]]
    side_by_side(lambda pair: pair[1].sdk.Template.build(recipe, f"once-{pair[0]}"), enumerate(builders))
    sandboxes = [cluster.gateways[1].sdk.Sandbox.create(f"once-{number}") for number in range(3)]
    [content] = {sandbox.commands.run("cat /note /drawn").stdout for sandbox in sandboxes}
    assert content.startswith("copied")


def test_a_large_fork_and_a_fresh_snapshot_spill_over(cluster, template):
    first, second = cluster.gateways
    parent = first.sdk.Sandbox.create(template.name, timeout=TIMEOUT, envs={"GIVEN": "yes"})
    drawn = parent.commands.run("head -c 16 /dev/urandom | md5sum | tee /dev/shm/drawn").stdout
    children = parent.fork(count=6, timeout=TIMEOUT)
    assert {child.commands.run("cat /dev/shm/drawn; echo $GIVEN").stdout for child in children} == {f"{drawn}yes\n"}
    assert len({cluster.node_of(child).name for child in children}) > 1
    wait_until(lambda: second.call("GET", "/snapshots", 200) == [])

    snapshot = parent.create_snapshot().snapshot_id
    copies = side_by_side(lambda _: second.sdk.Sandbox.create(snapshot), range(4))
    assert {copy.commands.run("cat /dev/shm/drawn").stdout for copy in copies} == {drawn}
    second.call("DELETE", f"/templates/{snapshot}", 204)


def test_a_sandbox_goes_to_its_volume(cluster, template):
    first, second = cluster.gateways
    volume = first.call("POST", "/volumes", 201, {"name": "shared"})
    body = {"templateID": template.name, "volumeMounts": [{"name": "shared", "path": "/mnt/v"}], "timeout": TIMEOUT}
    sandbox = second.sdk.Sandbox.connect(second.call("POST", "/v2/sandboxes", 201, body)["sandboxID"])
    sandbox.commands.run("echo 7 >/mnt/v/n; sync", user="root")
    token = {"Authorization": f"Bearer {volume['token']}"}
    assert first.call("GET", f"/volumecontent/{volume['volumeID']}/file?path=/n", 200, **token) == 7
    sandbox.kill()
    second.call("DELETE", f"/volumes/{volume['volumeID']}", 204)


def test_a_name_that_has_moved_means_the_new_state_on_every_node_at_once(cluster, template):
    first, second = cluster.gateways
    source = first.sdk.Sandbox.create(template.name, timeout=TIMEOUT)
    for turn in "ab":
        source.files.write("/dev/shm/turn", turn)
        source.create_snapshot(name="latest")
        # This is more than two nodes can hold.
        copies = side_by_side(lambda _: second.sdk.Sandbox.create("latest"), range(9))
        assert {copy.files.read("/dev/shm/turn") for copy in copies} == {turn}
        side_by_side(lambda copy: copy.kill(), copies)
        for node in cluster.nodes:
            node.call("GET", "/snapshots/latest", 200)
    for snapshot in first.call("GET", "/snapshots", 200):
        first.call("DELETE", f"/templates/{snapshot['snapshotID']}", 204)
