"""Dockerfiles whose results are compared with what Docker makes of them. `record.py` records Docker's."""

import bz2
import contextlib
import functools
import gzip
import hashlib
import json
import lzma
import os
import threading
from collections.abc import Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import images

HERE = Path(__file__).parent
CASES = sorted(path.stem for path in HERE.glob("*.Dockerfile"))
RECORDED = HERE / "docker.json"
SECRET = "the-secret-4f1c"
OPTIONS = ("--target", "result", "--secret", "id=token,src=token")
# The test node opens this port to its guests, as trainer.internal.
PORT = 18001
DATA = images.scratch(images.file("data/outside", "outside\n", 0o640, uid=7, gid=8))
# Prints the settings that a command gets, and the type, mode, owner, links and content of all that is in /out.
REPORT = r"""
id -u; pwd; env | grep ^SHOWN_ | sort
find /out | sort | while read -r path; do
    echo "$(stat -c '%N %F %a %u:%g' "$path")$([ ! -f "$path" ] || [ -L "$path" ] ||
        echo " $(stat -c %h "$path") $(head -c 200 "$path" 2>/dev/null | tr '\n' '|')")"
done
"""


def write_context(folder: Path, case: str, base: str, data: str) -> None:
    """The folder also gets the secret, and the files that `serving` offers."""
    archive = images.tar(images.folder("in", 0o750, uid=5, gid=6), images.file("in/packed", "packed\n", uid=5, gid=6))
    files = {
        "a.txt": b"a\n",
        "b.txt": b"b\n",
        "src/deep/c": b"c\n",
        "src/skipped": b"",
        ".dockerignore": b"**/skipped\ntoken\n",
        "token": SECRET.encode(),
        "plain.tar": archive,
        "packed.gz": gzip.compress(archive, mtime=0),
        "packed.xz": lzma.compress(archive),
        "packed.bz2": bz2.compress(archive),
        "packed.zst": images.zstd(archive),
        "served/a file.txt": b"served\n",
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(0o755, parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o644)
    (folder / "link").symlink_to("src/deep")
    os.symlink("./deep//c", folder / "src/relative")
    checksum = hashlib.sha256(b"served\n").hexdigest()
    text = (HERE / f"{case}.Dockerfile").read_text()
    for name, value in {"BASE": base, "DATA": data, "CHECKSUM": checksum}.items():
        text = text.replace(f"%{name}%", value)
    (folder / "Dockerfile").write_text(text)


class Files(SimpleHTTPRequestHandler):
    def do_GET(self) -> None:
        if not self.path.startswith("/redirect?"):
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", self.path.partition("?")[2])
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[None]:
    """`/redirect?URL` redirects to that URL."""
    with ThreadingHTTPServer(("127.0.0.1", PORT), functools.partial(Files, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def recorded() -> dict[str, list[str]]:
    return json.loads(RECORDED.read_text())["results"]
