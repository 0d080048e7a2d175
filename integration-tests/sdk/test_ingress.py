"""How clients reach a node and its sandboxes: TLS, HTTP/2, host names and traffic tokens."""

import json
import os
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from raw import request
from serving import route, serve

pytestmark = pytest.mark.machine_only

OVER_TLS = """
import asyncio, sys
from e2b import AsyncSandbox

async def main(count):
    sandbox = await AsyncSandbox.create(timeout=1800, request_timeout=600)
    try:
        await sandbox.files.write("large", data := "0123456789" * 500_000)
        assert await sandbox.files.read("large") == data
        # None ends before all have begun.
        run = lambda n: sandbox.commands.run(f"read -r x; echo $x {n}", background=True, stdin=True, timeout=0, request_timeout=600)
        handles = await asyncio.gather(*map(run, range(count)))
        await asyncio.gather(*(sandbox.commands.send_stdin(one.pid, "go\\n", request_timeout=600) for one in handles))
        assert [(await one.wait()).stdout for one in handles] == [f"go {n}\\n" for n in range(count)]
    finally:
        await sandbox.kill()

asyncio.run(main(int(sys.argv[1])))
"""


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "ca.pem"
    path.write_bytes(request("GET", "/ca.pem", headers={}).body)
    return path


@pytest.mark.parametrize("commands", [8, pytest.param(500, marks=pytest.mark.full)])
def test_the_domain_and_the_authority_are_all_that_an_sdk_needs(authority, commands):
    domain = f"sbx.localhost:{urlsplit(os.environ['E2B_API_URL']).port}"
    variables = {"E2B_DOMAIN": domain, "E2B_API_KEY": os.environ["E2B_API_KEY"], "SSL_CERT_FILE": authority}
    subprocess.run([sys.executable, "-c", OVER_TLS, str(commands)], env=variables, check=True)


def test_get_host_works_over_http_2(sbx, authority):
    serve(sbx, "127.0.0.1", 8080)
    host = sbx.get_host(8080)
    curl = ["curl", "-sf", "--cacert", authority, "-w", "\n%{http_version}", "-H", "Cookie: a=1", "-H", "Cookie: b=2"]
    body, version = subprocess.check_output([*curl, f"https://{host}/"], text=True).splitlines()
    headers = json.loads(body)["headers"]
    assert (version, headers["host"], headers["cookie"]) == ("2", host, "a=1; b=2")


def test_the_network_settings_that_a_sandbox_reports_can_be_sent_back(tracker):
    created = request("POST", "/sandboxes", {"templateID": "base", "timeout": 600, "metadata": tracker.metadata})
    path = f"/sandboxes/{created.json()['sandboxID']}"
    network = request("GET", path).json()["network"] | {"allowPublicTraffic": True, "denyOut": ["0.0.0.0/0"]}
    assert request("PUT", f"{path}/network", network).status == 204
    assert request("GET", path).json()["network"]["denyOut"] == ["0.0.0.0/0"]


def test_a_sandbox_that_is_not_public_wants_its_token(tracker):
    network = {"allow_public_traffic": False, "mask_request_host": "app:${PORT}", "expose_localhost_ports": False}
    sandbox = tracker.create(network=network, lifecycle={"on_timeout": "pause", "auto_resume": True})
    serve(sandbox, "0.0.0.0", 8080)
    serve(sandbox, "127.0.0.1", 8081)

    def get(port, token):
        return request(
            "GET", "/", headers={**route(sandbox, port), **({"E2B-Traffic-Access-Token": token} if token else {})}
        )

    sandbox.pause()
    assert [get(port, token).status for port, token in [(8080, None), (8080, "wrong"), (49999, None)]] == [403] * 3
    assert get(49983, None).status == 401 and sandbox.get_info().state == "paused"
    seen = get(8080, sandbox.traffic_access_token).json()
    assert seen["headers"]["host"] == "app:8080" and "e2b-traffic-access-token" not in seen["headers"]
    assert "Host" in seen["names"]
    assert get(8081, sandbox.traffic_access_token).status == 502
    assert request("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", {"allowPublicTraffic": True}).status == 400
    (child,) = tracker.fork(sandbox)
    assert child.traffic_access_token not in (None, sandbox.traffic_access_token)


def test_an_https_port_is_spoken_to_in_tls(tracker):
    sandbox = tracker.create(network={"https_ports": [8443]})
    key = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own -keyout k -out c"
    server = sandbox.commands.run(
        f"{key} 2>/dev/null; openssl s_server -www -accept 8443 -key k -cert c", background=True
    )
    next(line for line, _, _ in server if line and "ACCEPT" in line)
    assert b"Ciphers supported" in request("GET", "/", headers=route(sandbox, 8443)).body
