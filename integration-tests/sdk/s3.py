"""SeaweedFS as S3 on loopback, and just enough of a client to look at what a node has stored, and to damage it."""

import hashlib
import hmac
import http.client
import json
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from nodes import Node, unused_port
from relay import Relay

BUCKET, REGION = "aenv", "us-east-1"
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"
PARTS = ("master", "volume", "filer", "s3")


@dataclass(frozen=True)
class Bucket:
    """The bucket as reached at a port: that of SeaweedFS, or of a relay in front of it."""

    port: int

    def settings(self, prefix: str) -> dict[str, str]:
        """Returns the settings of a node that uses this bucket as its store."""
        return {
            "AENV_STORE": f"s3://{BUCKET}/{prefix}",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_REGION": REGION,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        }

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)

    def send(
        self, connection: http.client.HTTPConnection, method: str, key: str, query: str = "", body: bytes | None = None
    ) -> http.client.HTTPResponse:
        """Signs with AWS's signature version 4, which wants `query` sorted."""
        path, now = quote(f"/{BUCKET}/{key}"), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        payload = hashlib.sha256(body or b"").hexdigest()
        headers = {"host": f"127.0.0.1:{self.port}", "x-amz-content-sha256": payload, "x-amz-date": now}
        names, lines = ";".join(headers), "".join(f"{name}:{value}\n" for name, value in headers.items())
        digest = hashlib.sha256(f"{method}\n{path}\n{query}\n{lines}\n{names}\n{payload}".encode()).hexdigest()
        scope = f"{now[:8]}/{REGION}/s3/aws4_request"
        signature = f"AWS4{SECRET_KEY}".encode()
        for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"):
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={ACCESS_KEY}/{scope}, SignedHeaders={names}, Signature={signature.hex()}"
        )
        connection.request(method, f"{path}?{query}" if query else path, body, headers)
        response = connection.getresponse()
        if response.status >= 300:
            raise OSError(f"{method} {path}: {response.status} {response.read()!r}")
        return response

    def call(self, method: str, key: str, query: str = "", body: bytes | None = None) -> bytes:
        with closing(self.connect()) as connection:
            return self.send(connection, method, key, query, body).read()

    def sizes(self, prefix: str) -> dict[str, int]:
        """Returns the sizes of the objects whose keys begin with `prefix`."""
        sizes: dict[str, int] = {}
        query = {"list-type": "2", "prefix": prefix}
        while True:
            page = ElementTree.fromstring(self.call("GET", "", urlencode(sorted(query.items()), quote_via=quote)))
            for entry in page.iterfind("{*}Contents"):
                sizes[entry.findtext("{*}Key", "")] = int(entry.findtext("{*}Size", ""))
            if page.findtext("{*}IsTruncated") != "true":
                return sizes
            query["continuation-token"] = page.findtext("{*}NextContinuationToken", "")


class S3Node(Node):
    """A node that reaches its store through a relay of its own."""

    def __init__(self, bucket: Bucket, prefix: str, delay_seconds: float = 0, **settings: str) -> None:
        super().__init__(**settings)
        self.relay = Relay(bucket.port, delay_seconds)
        self._prefix = prefix

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._settings.update(Bucket(stack.enter_context(self.relay).port).settings(self._prefix))
            super().__enter__()
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            super().__exit__()
        finally:
            self.relay.__exit__()


@contextmanager
def seaweedfs(folder: Path) -> Iterator[Bucket]:
    """Serves the bucket that is in `folder`, or a new one."""
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "node", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {f"{part}.port{kind}": unused_port() for part in PARTS for kind in ("", ".grpc")}
    options = {
        **ports,
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 4096,
        "volume.max": 64,
        "volume.preStopSeconds": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = ["setpriv", "--pdeathsig=KILL", os.environ["AENV_WEED"], "-logtostderr", "server"]
    command += [f"-{name}={value}" for name, value in options.items()]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, cwd=folder, env={"PATH": os.environ["PATH"]}, stdout=log, stderr=log) as server,
    ):
        try:
            bucket, deadline = Bucket(ports["s3.port"]), time.monotonic() + 180
            while not _takes_writes(bucket):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-4000:]
                time.sleep(0.1)
            yield bucket
        finally:
            server.kill()
            # SeaweedFS has no option to change these.
            for part in PARTS:
                Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)


def _takes_writes(bucket: Bucket) -> bool:
    # This fails for a bucket that is there already.
    with suppress(OSError):
        bucket.call("PUT", "")
    try:
        bucket.call("PUT", "probe", body=bytes(1 << 16))
    except OSError:
        return False
    return True
