"""A guest's outgoing connections carry the same bytes, and end in the same way, as on a plain network."""

import hashlib
import json
import re
import subprocess
from pathlib import Path

import images
import pytest
from e2b import Sandbox
from internet import ECHO, NO_WEB, PUBLIC, RAW_ANSWERS, internet
from node_host import SERVER
from waiting import wait_until

pytestmark = pytest.mark.machine_only
NAME = "api.example.test"
POLICIES = {
    "none": {},
    "domain": {"deny_out": ["denied.test"]},
    "rule": {"rules": {NAME: [{"transform": {"headers": {"X-Key": "k"}}}]}},
}


@pytest.fixture(scope="module", autouse=True)
def net(tmp_path_factory):
    with internet(tmp_path_factory.mktemp("internet")) as net:
        yield net


def gives(data: bytes, end: str) -> list[str]:
    return [hashlib.sha256(data).hexdigest(), end]


def on_a_plain_network() -> dict[str, list[str]]:
    expected = {}
    for path, answer in RAW_ANSWERS.items():
        data = answer + (b"NO REQUEST\n" if path == "/upgrade" else b"")
        expected[f"80{path}"] = gives(data, "ConnectionResetError" if path.startswith("/cut") else "orderly")
        # Python's TLS neither closes one direction, nor tells a reset from a FIN in every version.
        if path not in ("/after-end", "/too-large", "/cut", "/cut-late"):
            expected[f"443{path}"] = gives(data, "orderly" if path == "/unsized-notify" else "unannounced")
    return expected


@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_changes_neither_the_bytes_nor_the_end(sbx: Sandbox, net, policy: str) -> None:
    expected = on_a_plain_network()
    sbx.update_network(POLICIES[policy])
    sbx.files.write("/tmp/client.py", Path(__file__).with_name("guest_client.py").read_text())
    net.requests.clear()
    got = sbx.commands.run(f"python3 -S /tmp/client.py {NAME} {NO_WEB} {' '.join(expected)}", timeout=0).stdout
    assert json.loads(got) == {**expected, "closed port": "refused", "server first": gives(b"hello", "orderly")}
    assert [request.get("x-key") for request in net.requests] == ["k" if policy == "rule" else None] * len(expected)


def bring_nft(sandbox: Sandbox) -> str:
    """Copies this machine's nft, which `base` lacks, with its libraries. Returns the command."""
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/usr/sbin/nft"], text=True))
    files = (images.file(Path(path).name, Path(path).read_bytes(), 0o755) for path in ["/usr/sbin/nft", *libraries])
    sandbox.files.write("/tmp/nft.tar", images.tar(*files))
    sandbox.commands.run("mkdir /tmp/nft && tar -C /tmp/nft -xf /tmp/nft.tar", timeout=0)
    return "/tmp/nft/ld-linux-x86-64.so.2 --library-path /tmp/nft /tmp/nft/nft"


def test_connections_from_containers_are_reset_like_the_guests_own(sbx: Sandbox, restart) -> None:
    sbx.update_network({})
    # `inner` is in `outer` as that is in the guest: behind a veth pair and masquerading.
    script = f"""set -e
nest() {{
    ip netns add $1
    $3 ip link add to-$1 type veth peer name up-$1 netns $1
    $3 sh -ec "ip address add $2.1/24 dev to-$1; ip link set to-$1 up; echo 1 >/proc/sys/net/ipv4/ip_forward"
    $3 {bring_nft(sbx)} "table ip nat {{ chain out {{ type nat hook postrouting priority 100; ip saddr $2.2 masquerade; }}; }}"
    printf '%s\\n' "address add $2.2/24 dev up-$1" "link set up-$1 up" "route add default via $2.1" | ip -n $1 -batch -
}}
nest outer 10.20.0 ""
nest inner 10.21.0 "nsenter --net=/run/netns/outer"
"""
    sbx.commands.run(script, user="root", timeout=0)

    def start(command: str) -> None:
        sbx.commands.run(command, user="root", background=True, timeout=0).disconnect()

    def hold(name: str, namespace: str, peer: str) -> None:
        reader = f"exec 3<>/dev/tcp/{peer}; echo x >&3; read -r <&3; : >/tmp/{name}; cat <&3 || rm /tmp/{name}"
        start(f"nsenter --net=/run/netns/{namespace} bash -c '{reader}'")
        wait_until(lambda: sbx.files.exists(f"/tmp/{name}"))

    start("/.aenv/busybox nc -l -p 7000 -e cat")
    wait_until(lambda: sbx.commands.run("ss -Hltn sport 7000", timeout=0).stdout)
    hold("local", "inner", "10.20.0.1/7000")
    for interrupt in (lambda: (sbx.pause(), sbx.connect(timeout=1800)), lambda: restart(SERVER)):
        for namespace in ("outer", "inner"):
            hold(namespace, namespace, f"{PUBLIC}/{ECHO}")
        interrupt()
        wait_until(lambda: not sbx.files.exists("/tmp/outer") and not sbx.files.exists("/tmp/inner"))
    assert sbx.commands.run("nsenter --net=/run/netns/inner ss -Htn state established", user="root").stdout
    assert sbx.files.exists("/tmp/local")
