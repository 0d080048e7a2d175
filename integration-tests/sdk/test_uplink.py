"""The workload's own network settings bind the workload, and never cut the node off from the agent."""

import pytest
from building import lines
from e2b import Sandbox, Volume
from raw import request
from serving import route, serve
from states import TIMEOUT, Tracker, post
from test_commands import warnings_of
from test_connections import bring_nft
from waiting import wait_until

pytestmark = pytest.mark.machine_only
DROP_ALL = "".join(
    f"chain {hook} {{ type filter hook {hook} priority 0; policy drop; }}; " for hook in ("input", "output")
)


def test_the_agent_is_reached_whatever_the_workload_does_to_its_network(volume: Volume, tracker: Tracker) -> None:
    def assert_works(sandbox: Sandbox, word: str) -> None:
        sandbox.files.write("/tmp/word", word)
        assert lines(sandbox, "tee /data/word </tmp/word") == [word]
        assert volume.read_file("/word") == word
        assert request("GET", "/health", headers=route(sandbox, 49999)).status == 200

    sandbox = tracker.create(volume_mounts={"/data": volume})
    nft = bring_nft(sandbox)
    for word, change in {
        "firewall": f"{nft} 'table inet wall {{ {DROP_ALL} }}'",
        "routes": "ip route flush table main; ip rule add prohibit",
        "addresses": "ip address flush dev eth0",
        "down": "ip link set eth0 down; ip link set lo down",
        "deleted": "ip link delete eth0",
    }.items():
        lines(sandbox, change, user="root")
        assert_works(sandbox, word)
    sandbox.pause()
    assert_works(sandbox.connect(timeout=TIMEOUT), "resumed")
    assert_works(tracker.fork(sandbox)[0], "forked")
    post(sandbox, "reclaim", 204)
    assert_works(sandbox, "moved")
    lines(sandbox, "tail /dev/zero || true")
    wait_until(lambda: "Sandbox ran out of memory" in warnings_of(sandbox))


def test_the_workloads_firewall_and_links_govern_its_own_ports(tracker: Tracker) -> None:
    def status() -> int:
        return request("GET", "/", headers={**route(sandbox, 8080), "Connection": "close"}).status

    sandbox = tracker.create()
    nft = bring_nft(sandbox)
    serve(sandbox, "0.0.0.0", 8080)
    refuse = "chain input { type filter hook input priority 0; tcp dport 8080 reject with tcp reset; }"
    lines(sandbox, f"{nft} 'table ip wall {{ {refuse}; }}'", user="root")
    assert status() == 502
    bounce = "ip link set eth0 down", "ip link set eth0 up", "ip route add default via 198.19.255.1"
    lines(sandbox, f"{nft} flush ruleset", *bounce, "ip link set lo down", user="root")
    assert status() == 200
