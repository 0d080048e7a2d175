"""A server of the guest's own, and the ways to reach it through the node's port."""

import os
from pathlib import Path

from websockets.sync.client import connect


def serve(sandbox, address, port):
    sandbox.files.write("/tmp/server.py", Path(__file__).with_name("guest_server.py").read_text())
    server = sandbox.commands.run(f"exec python3 /tmp/server.py {address} {port}", background=True, timeout=0)
    assert next(iter(server))[0].startswith("listening")
    server.disconnect()


def route(sandbox, port):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}


def websocket(sandbox, port):
    url = os.environ["E2B_SANDBOX_URL"].replace("http", "ws", 1)
    return connect(url, additional_headers=route(sandbox, port), proxy=None, open_timeout=180, ping_interval=None)
