"""Further nodes beside the test node, with its programs and guest files but none of its data. Needs root."""

import functools
import http.client
import itertools
import json
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import e2b

MIB = 1 << 20
PATIENCE_SECONDS = 1800
INHERITED = (
    "PATH",
    "AENV_NODE_SCRIPT",
    "AENV_USER",
    "AENV_VMM",
    "AENV_DISKS",
    "AENV_ALLOW_EMULATION",
    "AENV_CONSOLE_DIR",
)

# Ranges of 65,536 ids above the default one. Another run on this machine most likely begins elsewhere.
_first_uids = itertools.count(0x7000_0000 + 0x1_0000 * (1 + secrets.randbelow(3000)), 0x1_0000)
# Below the ports that the kernel gives to clients, so none is taken while its server restarts.
_ports = itertools.count(20000 + secrets.randbelow(10000))


def unused_port() -> int:
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


@functools.cache
def _test_node() -> dict[str, str]:
    printed = subprocess.run([os.environ["AENV_ON_NODE"], "env", "-0"], check=True, capture_output=True).stdout
    return dict(os.fsdecode(entry).split("=", 1) for entry in printed.split(b"\0") if entry)


class Node:
    """Runs for the length of a `with`. `settings` are variables, such as AENV_STORE, and `data` is a tar of a home."""

    # The command prefix through which the node's services are started.
    launcher: tuple[str, ...] = ()

    def __init__(self, data: Path | None = None, **settings: str) -> None:
        self._data = data
        self._address = settings.get("AENV_LISTEN", f"127.0.0.1:{unused_port()}")
        self._settings = settings
        self._first_uid = next(_first_uids)

    def __enter__(self) -> Self:
        self.home = Path(tempfile.mkdtemp(prefix="aenv-node.", dir="/var/tmp"))
        self._environment = {
            **{name: value for name, value in _test_node().items() if name in INHERITED},
            "AENV_HOME": str(self.home),
            "AENV_RUN_DIR": str(self.home / "run"),
            "AENV_IMAGES_DIR": str(self.home / "images"),
            "AENV_LISTEN": self._address,
            "AENV_FIRST_UID": str(self._first_uid),
            "AENV_MEMORY_MB": "256",
            **self._settings,
        }
        # The cleanup process acts when its input ends, so the node is removed even if this process is killed.
        self._janitor = subprocess.Popen(
            ["sh", "-c", 'read -r _; "$AENV_NODE_SCRIPT" kill && rm -rf --one-file-system "$AENV_HOME"'],
            env=self._environment,
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            self.home.chmod(0o755)
            (self.home / "images").mkdir(0o755)
            for name in ("bin", "guest"):
                (self.home / name).symlink_to(Path(_test_node()["AENV_HOME"], name))
            if self._data:
                subprocess.run(["tar", "-C", self.home, "-xf", self._data], check=True)
                subprocess.run(["chown", "-R", self._environment["AENV_USER"], self.home / "server"], check=True)
            self.start()
            self._key = Path(self._settings.get("AENV_KEY_FILE", self.home / "server/api-key")).read_text().strip()
        except BaseException:
            self.__exit__()
            raise
        url = f"http://{self._address}"
        self.sdk = e2b.E2B(api_url=url, sandbox_url=url, api_key=self._key, request_timeout=PATIENCE_SECONDS, retries=0)
        return self

    def __exit__(self, *_: object) -> None:
        self._janitor.communicate()
        assert self._janitor.returncode == 0, f"the node in {self.home} did not stop"

    def start(self) -> None:
        """Starts whichever service is missing."""
        self._script("start")

    def stop(self) -> None:
        self._script("stop")

    def die(self) -> None:
        """Kills the node with all its guests, as if it had lost power."""
        self.kill("aenv-server")
        self._script("kill")

    def _script(self, action: str) -> None:
        script = self._environment["AENV_NODE_SCRIPT"]
        done = subprocess.run(
            [*self.launcher, script, action], env=self._environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr

    def kill(self, service: str) -> None:
        process = os.pidfd_open(int((self.home / f"run/{service}.pid").read_text()))
        try:
            signal.pidfd_send_signal(process, signal.SIGKILL)
            select.select([process], [], [])
        finally:
            os.close(process)

    def vmm_count(self) -> int:
        listed = subprocess.run(["ps", "-eo", "uid:10=,stat="], check=True, capture_output=True, text=True).stdout
        rows = (line.split() for line in listed.splitlines())
        return sum(0 <= int(uid) - self._first_uid < 0x1_0000 and not state.startswith("Z") for uid, state in rows)

    def print_logs(self) -> None:
        for log in sorted(self.home.glob("log/*")):
            print(f"==> {log} <==", *log.read_text(errors="replace").splitlines()[-30:], sep="\n", file=sys.stderr)

    def request(self, method: str, path: str, body: object = None, **headers: str) -> tuple[int, Any]:
        connection = http.client.HTTPConnection(self._address, timeout=PATIENCE_SECONDS)
        try:
            connection.request(
                method, path, None if body is None else json.dumps(body), {"X-API-Key": self._key, **headers}
            )
            response = connection.getresponse()
            return response.status, json.loads(response.read() or "null")
        finally:
            connection.close()

    def call(self, method: str, path: str, status: int, body: object = None) -> Any:
        got, answer = self.request(method, path, body)
        assert got == status, f"{method} {path}: {got} {answer}"
        return answer

    def create(self, template: str) -> e2b.Sandbox:
        return self.sdk.Sandbox.create(template, timeout=PATIENCE_SECONDS)

    def build(self, name: str, image: str) -> None:
        """Makes a template of an image, and returns when it is in the store."""
        build = self.sdk.Template.build(e2b.Template().from_image(image), name)
        status = self.call("GET", f"/templates/{build.template_id}/builds/{build.build_id}/status", 200)
        assert status["durability"] == "store", status

    def cache_bytes(self) -> int:
        """What `du` says of the cache."""
        blocks = 0
        for path in (self.home / "daemon/cache").rglob("*"):
            with suppress(FileNotFoundError):
                blocks += path.lstat().st_blocks
        return blocks * 512

    @contextmanager
    def cache_sizes(self) -> Iterator[list[int]]:
        """Samples `cache_bytes` for the length of a `with`."""
        sizes, over = [self.cache_bytes()], threading.Event()

        def sample() -> None:
            while not over.wait(0.02):
                sizes.append(self.cache_bytes())

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            yield sizes
        finally:
            over.set()
            sampler.join()
        sizes.append(self.cache_bytes())
