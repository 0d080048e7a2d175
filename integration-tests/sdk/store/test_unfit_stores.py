"""A node refuses to start on a store that it could not share safely, and says why."""

import http.server
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest
from nodes import Node
from s3 import Bucket

pytestmark = pytest.mark.machine_only


class OverwritingBucket(http.server.BaseHTTPRequestHandler):
    """Just enough of S3 for a node to start. It overwrites an object whatever If-None-Match says."""

    def answer(self, status: int, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(body)

    def body(self) -> bytes:
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_PUT(self) -> None:
        self.server.objects[self.path] = self.body()
        self.answer(200)

    def do_GET(self) -> None:
        found = self.server.objects.get(self.path)
        self.answer(404 if found is None else 200, found or b"")

    def do_POST(self) -> None:
        self.body()
        self.answer(200, b"<DeleteResult><Deleted><Key>any</Key></Deleted></DeleteResult>")

    def log_message(self, *_: object) -> None:
        pass


@pytest.fixture
def overwriting_bucket() -> Iterator[Bucket]:
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), OverwritingBucket) as server:
        server.objects = {}
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield Bucket(server.server_port)
        server.shutdown()


def test_a_store_that_ignores_conditions_is_refused_outside_a_cluster_too(overwriting_bucket: Bucket) -> None:
    with pytest.raises(AssertionError, match="If-None-Match"), Node(**overwriting_bucket.settings("careless")):
        pass


@pytest.mark.parametrize("closed", ["", "v1"])
def test_a_folder_of_another_uid_is_refused_with_that_uid(closed: str) -> None:
    folder = Path(tempfile.mkdtemp(prefix="aenv-store.", dir="/var/tmp"))
    try:
        (folder / "v1").mkdir()
        folder.chmod(0o755)
        (folder / closed).chmod(0o700)
        shutil.chown(folder / closed, 4321)
        with pytest.raises(AssertionError, match="belong to uid 4321"), Node(AENV_STORE=str(folder)):
            pass
    finally:
        shutil.rmtree(folder)
