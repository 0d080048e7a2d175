"""Real servers on loopback, for the node to talk to. The fixtures are in conftest.py."""

import base64
import http.client
import json
import re
import socket
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from images import INDEX, MANIFEST, Blob, Image, index
from node_host import share_port
from raw import Answer
from waiting import wait_until

USERNAME, PASSWORD = "tester", "secret"
# The registry takes only bcrypt, which Python's library lacks.
PASSWORD_HASH = "$2b$04$moCgaL247xSFMYkBmtdwgea8qWdHXynH0BtJXnWNr51gbj4Bp5FSO"
ACCESS_LINE = re.compile(r'^\S+ - \S+ \[.*?\] "(\w+) (\S+) HTTP/1\.\d" (\d+) (\d+) ".*?" "(.*)"$', re.MULTILINE)
OWN_AGENT = "aenv-tests"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass(frozen=True)
class Served:
    method: str
    path: str
    status: int
    bytes: int


class Registry:
    """Debian's docker-registry, which runs inside a `with`. A private one wants USERNAME and PASSWORD."""

    def __init__(self, folder: Path, port: int | None = None, private: bool = False) -> None:
        self.address = f"127.0.0.1:{port or free_port()}"
        self._folder, self._private = folder, private
        self._log = folder / "log"
        self._holders: dict[str, str] = {}
        config: dict[str, Any] = {
            "version": "0.1",
            "log": {"level": "error"},
            "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
            "http": {"addr": self.address, "secret": uuid.uuid4().hex},
        }
        folder.mkdir(parents=True, exist_ok=True)
        if private:
            (folder / "htpasswd").write_text(f"{USERNAME}:{PASSWORD_HASH}\n")
            config["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
        (folder / "config.yml").write_text(json.dumps(config))

    def start(self) -> None:
        with self._log.open("ab") as log:
            command = ["docker-registry", "serve", self._folder / "config.yml"]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        wait_until(self._answers)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> Self:
        self.start()
        share_port(int(self.address.rpartition(":")[2]))
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _answers(self) -> bool:
        assert self._process.poll() is None, self._log.read_text()
        try:
            return self.request("GET", "/v2/").status == 200
        except ConnectionError:
            return False

    def request(self, method: str, path: str, body: bytes | None = None, **headers: str) -> Answer:
        headers = {"User-Agent": OWN_AGENT, **{name.replace("_", "-"): value for name, value in headers.items()}}
        if self._private:
            headers["Authorization"] = "Basic " + base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
        connection = http.client.HTTPConnection(self.address, timeout=300)
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            connection.close()

    def reference(self, name: str | None = None) -> str:
        """`name` is `repository:tag`. The default is a new repository."""
        return f"{self.address}/{name or uuid.uuid4().hex + ':latest'}"

    def push(self, *images: Image, name: str | None = None) -> str:
        """Publishes one image, or an index of several, and returns the reference."""
        reference = self.reference(name)
        repository, tag = self._split(reference)
        for image in images:
            for blob in (*image.layers, image.config):
                self._put_blob(repository, blob)
            self._put_manifest(repository, image.manifest.digest, image.manifest)
        self._put_manifest(repository, tag, images[0].manifest if len(images) == 1 else index(*images))
        return reference

    def manifest(self, reference: str) -> Answer:
        repository, tag = self._split(reference)
        return self.request("GET", f"/v2/{repository}/manifests/{tag}", accept=f"{MANIFEST}, {INDEX}")

    def blob_file(self, digest: str) -> Path:
        """Where the registry keeps a blob. It serves that file unchecked."""
        hexadecimal = digest.removeprefix("sha256:")
        return self._folder / "data/docker/registry/v2/blobs/sha256" / hexadecimal[:2] / hexadecimal / "data"

    def served(self, reference: str | None = None) -> list[Served]:
        """Returns the requests of other clients so far, for the repository of `reference` or for all."""
        prefix = f"/v2/{self._split(reference)[0]}/" if reference else "/"
        return [
            Served(method, path, int(status), int(size))
            for method, path, status, size, agent in ACCESS_LINE.findall(self._log.read_text())
            if agent != OWN_AGENT and path.startswith(prefix)
        ]

    def downloads(self, digest: str) -> list[Served]:
        """The reads of a blob, whole (200) or in part (206)."""
        reads = (one for one in self.served() if one.method == "GET" and one.status in (200, 206))
        return [one for one in reads if one.path.endswith(f"/blobs/{digest}")]

    def _split(self, reference: str) -> tuple[str, str]:
        repository, _, tag = reference.removeprefix(f"{self.address}/").partition(":")
        return repository, tag or "latest"

    def _put_blob(self, repository: str, blob: Blob) -> None:
        holder = self._holders.get(blob.digest)
        mount = f"?mount={blob.digest}&from={holder}" if holder else ""
        answer = self.request("POST", f"/v2/{repository}/blobs/uploads/{mount}")
        if answer.status == 202:
            location = urlsplit(answer.headers["Location"])
            answer = self.request("PUT", f"{location.path}?{location.query}&digest={blob.digest}", blob.data)
        assert answer.status == 201, answer.body
        self._holders[blob.digest] = repository

    def _put_manifest(self, repository: str, tag: str, manifest: Blob) -> None:
        path = f"/v2/{repository}/manifests/{tag}"
        answer = self.request("PUT", path, manifest.data, content_type=manifest.media_type)
        assert answer.status == 201, answer.body
