"""What a guest reaches, against mock servers."""

import shlex
import subprocess
import uuid

import pytest
from e2b import CommandExitException, Sandbox, SandboxException, Secret, Template
from internet import ECHO, HOST, LINK_LOCAL, OPENED, OTHER, PRIVATE, PUBLIC, TRAINER, internet
from node_host import SERVER
from states import call, detail
from teams import Team, admitted
from waiting import wait_until

pytestmark = pytest.mark.machine_only
ALL = "0.0.0.0/0"
# What curl exits with. A dropped packet would give 28, for its time limit.
NO_NAME, REFUSED, CUT = "exit 6", "exit 7", ("exit 35", "exit 52", "exit 55", "exit 56")


@pytest.fixture(scope="module", autouse=True)
def net(tmp_path_factory):
    with internet(tmp_path_factory.mktemp("internet")) as net:
        yield net


@pytest.fixture(autouse=True)
def afresh(sbx, net):
    sbx.update_network({})
    net.requests.clear()
    net.queries.clear()


def get(sandbox, *requests):
    """Returns, for each request, the address that answered or how curl failed."""
    script = "; ".join(f'curl -s -m 100 {request} || printf "exit $?"; echo' for request in requests)
    return [line for line in sandbox.commands.run(script, timeout=0).stdout.splitlines() if line]


def python(sandbox, code):
    return sandbox.commands.run(f"python3 -Sc {shlex.quote(code)}", timeout=0).stdout.strip()


def hold(sandbox, address):
    """Starts a process that waits on a connection, and ends when that does."""
    script = (
        f"exec 3<>/dev/tcp/{address}/{ECHO}; echo x >&3; read -r <&3; : >/tmp/held; cat <&3 2>/tmp/how; rm /tmp/held"
    )
    sandbox.commands.run(script, background=True, timeout=0).disconnect()
    wait_until(lambda: sandbox.files.exists("/tmp/held"))


def assert_was_reset(sandbox):
    wait_until(lambda: not sandbox.files.exists("/tmp/held"))
    assert "onnection" in sandbox.files.read("/tmp/how")


def test_public_addresses_and_names_are_reached(sbx):
    assert get(sbx, OTHER, "api.example.test:8080", "-k https://api.example.test") == [OTHER, PUBLIC, PUBLIC]
    assert get(sbx, f"{PUBLIC}:9", "unknown.test") == [REFUSED, NO_NAME]
    assert get(sbx, f"-o /dev/null {PUBLIC}/cut") == ["exit 56"]


def test_much_data_passes_whole_in_both_directions(sbx):
    code = f"""
import os, socket, threading
data, peer = os.urandom(8 << 20), socket.create_connection(("{PUBLIC}", {ECHO}))
threading.Thread(target=lambda: (peer.sendall(data), peer.shutdown(socket.SHUT_WR))).start()
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.settimeout(100)
print(peer.makefile("rb").read() == data)
for size in (1400, 20000):
    udp.sendto(data[:size], ("{PUBLIC}", {ECHO}))
    print(udp.recv(65000) == data[:size] * 3)"""
    assert python(sbx, code).split() == ["True"] * 3


def test_the_host_and_private_ranges_are_closed_even_if_allowed(sbx, net):
    sbx.update_network({"allow_out": [ALL, PRIVATE, HOST]})
    closed = [PRIVATE, LINK_LOCAL, f"{HOST}:{TRAINER}", f"10.9.0.1:{TRAINER}", f"{OPENED}:8080"]
    assert get(sbx, *closed) == [REFUSED] * len(closed)
    assert get(sbx, "inside.example.test", f"host.example.test:{TRAINER}") == [NO_NAME] * 2
    assert net.requests == []


def test_an_opened_service_is_reached_on_its_port_unless_the_sandbox_denies_it(sbx):
    trainer = f"trainer.internal:{TRAINER}"
    assert get(sbx, trainer, OPENED, f"trainer.internal:{TRAINER + 1}") == ["127.0.0.1", OPENED, REFUSED]
    sbx.update_network({"deny_out": [ALL], "allow_out": ["trainer.internal"]})
    assert get(sbx, trainer, PUBLIC + ":8080") == ["127.0.0.1", REFUSED]
    sbx.update_network({"allow_internet_access": False})
    assert get(sbx, trainer, OPENED) == [NO_NAME, REFUSED]


def test_without_internet_access_not_even_a_name_gets_out(tracker, net):
    sandbox = tracker.create(allow_internet_access=False)
    assert detail(sandbox)["allowInternetAccess"] is False
    (child,) = tracker.fork(sandbox)
    child.pause()
    child.connect()
    assert get(child, PUBLIC, "api.example.test") == [REFUSED, NO_NAME]
    with pytest.raises(CommandExitException, match="ConnectionRefusedError"):
        python(child, f"import socket as s; u = s.socket(type=2); u.connect(('{PUBLIC}', 53)); u.send(b'x'); u.recv(9)")
    assert (net.requests, net.queries) == ([], [])


def test_a_forged_address_gains_nothing(tracker, net):
    sandbox = tracker.create(network={"deny_out": [PUBLIC]})
    sandbox.commands.run(f"ip address add {OTHER}/32 dev lo; ip address add {HOST}/32 dev lo", user="root")
    forged = [f"-m 2 --interface {source} {target}" for source in (OTHER, HOST) for target in (PUBLIC, PRIVATE)]
    assert all(outcome.startswith("exit") for outcome in get(sandbox, *forged))
    assert get(sandbox, OPENED) == [OPENED] and len(net.requests) == 1


def test_a_guest_gets_the_secret_of_its_own_team(net):
    red, blue = Team(), Team()
    with admitted(red, blue):
        for team in (red, blue):
            placeholder = team.call("POST", "/secrets", 201, {"name": "same", "value": team.name})["placeholder"]
        rules = {"api.example.test": [{"transform": {"headers": {"X-Team": placeholder}}}]}
        for team in (red, blue):
            assert get(team.sdk.Sandbox.create(network={"rules": rules}), "https://api.example.test") == [PUBLIC]
    assert [request["x-team"] for request in net.requests] == [red.name, blue.name]


def test_allow_beats_deny(sbx):
    sbx.update_network({"deny_out": ["203.0.113.0/24"], "allow_out": [OTHER]})
    assert get(sbx, PUBLIC, "api.example.test", OTHER) == [REFUSED, REFUSED, OTHER]
    assert sbx.get_info().network["allow_out"] == [OTHER]


def test_an_allowed_domain_opens_nothing_else(sbx, net):
    sbx.update_network({"deny_out": [ALL], "allow_out": ["api.example.test"]})
    assert get(sbx, "api.example.test", "-k https://api.example.test") == [PUBLIC] * 2
    assert get(sbx, "api.example.test:8080", "-o /dev/null api.example.test/cut") == [REFUSED, "exit 56"]
    # The second request uses the connection of the first.
    assert "alone" in get(sbx, "api.example.test --next -s -H 'Host: cdn.example.test' api.example.test")[0]
    assert get(sbx, "secret-data.example.test") == [NO_NAME]
    # The name on another address leads to its own, and another name on its address to none.
    assert get(sbx, f"--resolve api.example.test:80:{OTHER} api.example.test") == [PUBLIC]
    beside = get(
        sbx, f"-k --resolve cdn.example.test:443:{PUBLIC} https://cdn.example.test", f"-H 'Host: a.b' {PUBLIC}"
    )
    assert len(beside) == 2 and all(outcome in CUT for outcome in beside), beside
    sbx.commands.run(f"echo nameserver {PUBLIC} > /tmp/r; mount --bind /tmp/r /etc/resolv.conf", user="root")
    direct = get(sbx, "more-data.example.test")
    sbx.commands.run("umount /etc/resolv.conf", user="root")
    assert (direct, set(net.queries)) == ([NO_NAME], {"api.example.test"})


def test_denied_domains_and_blocks_hold_against_names(sbx):
    sbx.update_network({"deny_out": ["*.example.test", OTHER], "allow_out": ["api.example.test", "other.example.test"]})
    assert get(sbx, "api.example.test", "cdn.example.test", "other.example.test:8080") == [PUBLIC, NO_NAME, REFUSED]
    for request in (f"--resolve cdn.example.test:80:{PUBLIC} cdn.example.test", "other.example.test"):
        assert get(sbx, request)[0] in CUT


def test_a_change_ends_the_connections_that_it_forbids(sbx):
    hold(sbx, PUBLIC)
    # The server's own connection, which stands in for the guest's.
    assert "keepalive" in subprocess.check_output(["ss", "-Hton", "dst", f"{PUBLIC}:{ECHO}"], text=True)
    sbx.update_network({"deny_out": [OTHER]})
    assert get(sbx, PUBLIC) == [PUBLIC] and sbx.files.exists("/tmp/held")
    sbx.update_network({"deny_out": [PUBLIC]})
    assert_was_reset(sbx)


def test_a_resumed_guest_learns_that_its_connections_are_gone(sbx):
    hold(sbx, PUBLIC)
    sbx.pause()
    sbx.connect(timeout=1800)
    assert_was_reset(sbx)
    assert get(sbx, "api.example.test") == [PUBLIC]


def test_the_lists_and_the_way_out_outlive_the_server(sbx, restart):
    sbx.update_network({"deny_out": [OTHER]})
    hold(sbx, PUBLIC)
    restart(SERVER)
    assert_was_reset(sbx)
    assert get(sbx, "api.example.test", OTHER) == [PUBLIC, REFUSED]


def rules(host, **headers):
    return {"rules": {host: [{"transform": {"headers": headers}}]}}


def test_a_secret_reaches_its_host_and_not_the_guest(tracker, net):
    secret = Secret.create(f"key-{uuid.uuid4().hex}", "first value")
    network = rules("api.example.test", Authorization=f"Bearer {Secret.fill(secret)}")
    sandbox = tracker.create(network=network)
    assert get(sandbox, "-H 'Authorization: own' https://api.example.test") == [PUBLIC]
    Secret.update(secret.name, "second value")
    assert get(sandbox, f"--resolve api.example.test:443:{OTHER} https://api.example.test") == [PUBLIC]
    assert [request["authorization"] for request in net.requests] == ["Bearer first value", "Bearer second value"]
    assert "value" not in str(detail(sandbox)) + str(call("GET", "/secrets", 200))

    net.requests.clear()
    status = "-o /dev/null -w %{http_code}"
    tricks = [
        "-X TRACE https://api.example.test",
        "-H 'Host: cdn.example.test' https://api.example.test",
        "-H 'Host: cdn.example.test:x@api.example.test' https://api.example.test",
        "api.example.test",
    ]
    assert get(sandbox, *(f"{status} {trick}" for trick in tricks)) == ["405", "421", "421", "403"]
    # Other hosts are not intercepted, so the guest sees a certificate that it does not trust.
    assert get(sandbox, "https://cdn.example.test") == ["exit 60"]
    assert Secret.destroy(secret.name)
    assert get(sandbox, f"{status} https://api.example.test") == ["502"]
    assert net.requests == []
    with pytest.raises(SandboxException, match="stands for no secret"):
        tracker.create(network=network)


def test_an_upstream_that_is_not_trusted_or_is_denied_gets_no_header(sbx, net):
    sbx.update_network(rules("*.test", **{"X-Key": "k"}))
    assert "certificate" in get(sbx, "https://impostor.test")[0]
    code = "import urllib.request as r; print(r.urlopen('https://api.example.test').read().decode())"
    assert python(sbx, code) == PUBLIC
    sbx.update_network({**rules("*.test", **{"X-Key": "k"}), "deny_out": [OTHER]})
    assert get(sbx, f"--resolve other.example.test:443:{PUBLIC} https://other.example.test")[0] in CUT
    assert [(request["host"], request["x-key"]) for request in net.requests] == [("api.example.test", "k")]


def test_a_rule_applies_on_the_port_of_an_opened_service(sbx, net):
    sbx.update_network(rules("trainer.internal", **{"X-Key": "k"}))
    assert get(sbx, f"trainer.internal:{TRAINER}") == ["127.0.0.1"]
    assert [request["x-key"] for request in net.requests] == ["k"]


def test_a_build_step_has_the_network(tracker):
    name = f"fetching-{uuid.uuid4().hex}"
    Template.build(Template().from_template("base").run_cmd("curl -fs api.example.test >/tmp/got"), name)
    try:
        assert tracker.create(name).files.read("/tmp/got") == PUBLIC
    finally:
        call("DELETE", f"/templates/{name}", 204)


@pytest.mark.parametrize(
    ("network", "words"),
    [
        ({"denyout": [ALL]}, "denyout is not supported"),
        ({"denyOut": ["10.0.0/8"]}, "not an IPv4 address"),
        ({"allowOut": ["example.test"]}, "denyOut is empty"),
        ({"egressProxy": {"address": "proxy.test:1080"}}, "egressProxy is not supported"),
        (rules("a.test", Host="b.test"), "belongs to the connection"),
        (rules("a.test", A="b\r\nC: d"), "control character"),
        (rules("a.test", A="${e2b.identity.tokens.aws}"), "not supported"),
    ],
)
def test_a_bad_network_changes_nothing(sbx: Sandbox, network, words):
    sbx.update_network({"deny_out": [OTHER]})
    assert words in call("PUT", f"/sandboxes/{sbx.sandbox_id}/network", 400, network)["message"]
    assert words in call("POST", "/v2/sandboxes", 400, {"templateID": "base", "network": network})["message"]
    assert detail(sbx)["network"]["denyOut"] == [OTHER]
