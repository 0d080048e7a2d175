"""What the last release has stored, memory and agent included, works on today's node. `release.sh` runs these."""

import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import e2b
import pytest
from released import ReleasedNode
from states import mark, mark_of
from waiting import wait_until

pytestmark = [pytest.mark.full, pytest.mark.machine_only, pytest.mark.timeout(3600)]


def has_todays_agent(sandbox: e2b.Sandbox) -> bool:
    return sandbox.commands.run("echo $PPID").stdout == "0\n"


class EchoToken(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{self.headers['Token']}".encode())


@pytest.fixture
def service() -> Iterator[int]:
    """Returns the port of a server that answers with the header `Token` of each request."""
    with ThreadingHTTPServer(("127.0.0.1", 0), EchoToken) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_an_upgrade_keeps_every_state_and_renews_the_templates(service: int) -> None:
    with ReleasedNode(AENV_OPEN=f"trainer.internal=127.0.0.1:{service}") as node:
        node.sdk.Template.build(e2b.Template().from_template("base").run_cmd("echo $SRANDOM >~/built"), "own")
        node.call("POST", "/volumes", 201, {"name": "data"})
        node.call("POST", "/secrets", 201, {"name": "token", "value": "stored by the release"})
        rules = {"trainer.internal": [{"transform": {"headers": {"Token": "${e2b.secrets.token}"}}}]}
        options = {"timeout": 3600, "volume_mounts": {"/data": "data"}, "network": {"rules": rules}}
        running, paused = (node.sdk.Sandbox.create("own", **options) for _ in "ab")
        built, echoes = running.files.read("built"), {}
        for sandbox in (running, paused):
            assert not has_todays_agent(sandbox)
            mark(sandbox, sandbox.sandbox_id)
            sandbox.commands.run(f"echo {sandbox.sandbox_id} >>/data/log")
            echoes[sandbox.sandbox_id] = sandbox.commands.run("head -n 1", background=True, stdin=True, timeout=0).pid
        snapshot = running.create_snapshot().snapshot_id
        paused.pause()

        node.upgrade()

        assert mark_of(running) == running.sandbox_id
        paused.connect(timeout=3600)
        [child] = paused.fork(timeout=3600)
        restored = node.create(snapshot)
        node.call("POST", f"/sandboxes/{running.sandbox_id}/rollback", 200, {"snapshotID": snapshot})
        for sandbox, origin in [(running, running), (restored, running), (paused, paused), (child, paused)]:
            assert mark_of(sandbox) == origin.sandbox_id and not has_todays_agent(sandbox)
            handle = sandbox.commands.connect(echoes[origin.sandbox_id], timeout=0)
            sandbox.commands.send_stdin(handle.pid, "alive\n")
            assert handle.wait().stdout == "alive\n"
            if sandbox is not restored:
                assert sandbox.files.read("/data/log").split() == [running.sandbox_id, paused.sandbox_id]
                sent = sandbox.commands.run(f"curl -sS http://trainer.internal:{service}/").stdout
                assert sent == "stored by the release"

            # The node refuses what this agent would let pass.
            route = {"E2b-Sandbox-Id": sandbox.sandbox_id}
            assert node.request("POST", "/execute", {"code": "1"}, **route, **{"E2b-Sandbox-Port": "49999"})[0] == 401
            status, refusal = node.request("POST", "/process.Process/Connect", {}, **route, **{"Aenv-Offset": "5"})
            assert status == 501 and "aenv-offset" in refusal["message"]

        def starts_with_todays_agent(template: str) -> bool:
            sandbox = node.create(template)
            try:
                assert template == "base" or sandbox.files.read("built") == built
                return has_todays_agent(sandbox)
            finally:
                sandbox.kill()

        wait_until(lambda: starts_with_todays_agent("base") and starts_with_todays_agent("own"))
