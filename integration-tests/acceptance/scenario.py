"""What the scenarios share: their counts, and the node that they run against."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from node_host import on_node

FULL = os.environ.get("AENV_ACCEPT_FORM") == "full"
# A time limit in seconds that no operation should reach, even under emulation.
AMPLE = 1800
# The test node opens this port of its loopback to guests, as trainer.internal.
TRAINER_PORT = 18001


def count(name: str, quick: int, full: int) -> int:
    """AENV_ACCEPT_<name> overrides both."""
    return int(os.environ.get(f"AENV_ACCEPT_{name}", full if FULL else quick))


def restart_node(*settings: str) -> None:
    """Restarts both services, which pauses all guests. `settings` are NAME=VALUE, and last until the next restart."""
    on_node("node.sh", "stop")
    on_node("env", *settings, "node.sh", "start")


@contextmanager
def stub(port: int, answer: Callable[[str, bytes], str]) -> Iterator[int]:
    """Serves on loopback what `answer` makes of a request's path and body, and yields the port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            body = answer(self.path, self.rfile.read(int(self.headers["Content-Length"] or 0))).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
