"""A node starts on the data of every earlier format, and has all of it.

A sample never changes. For a new format, add one: `machine.sh python test_samples.py samples/home-N.tar.zst`. It has only
disks of an image without programs, as a guest's memory would bring its kernel along.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from e2b import Sandbox
from images import file, scratch
from nodes import MIB, Node
from servers import Registry
from waiting import wait_until

pytestmark = pytest.mark.machine_only
SAMPLES = Path(__file__).with_name("samples")
RULES = {"example.test": [{"transform": {"headers": {"Token": "${e2b.secrets.token}"}}}]}


@pytest.mark.parametrize("name", ["home-1.tar.zst"])
def test_a_home_opens_whole(name: str) -> None:
    with Node(SAMPLES / name) as node:
        assert node.call("POST", "/node/fsck", 200, {"readStore": True})["problems"] == []
        [paused] = node.call("GET", "/v2/sandboxes", 200)
        assert (paused["state"], paused["metadata"]["note"]) == ("paused", "kept")
        assert node.call("GET", f"/sandboxes/{paused['sandboxID']}", 200)["network"]["rules"] == RULES
        [failed] = node.call("GET", "/sandboxes/failed", 200)
        assert "sysrq triggered crash" in failed["cause"]
        assert [secret["name"] for secret in node.call("GET", "/secrets", 200)] == ["token"]
        for snapshot in ("stored", "local"):
            assert node.create(snapshot).files.read("/note") == snapshot
        sandbox = node.sdk.Sandbox.connect(paused["sandboxID"])
        script = 'echo "$(</from-image) $(</note) $(</volume/file) $VARIABLE"'
        assert sandbox.commands.run(script, timeout=0).stdout == "image paused volume kept\n"


def make(sample: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, Registry(Path(folder)) as registry, Node() as node:
        node.call("POST", "/secrets", 201, {"name": "token", "value": "no secret"})
        node.call("POST", "/volumes", 201, {"name": "data"})
        image = {"aenv.image": registry.push(scratch(file("from-image", "image"))), "aenv.diskSizeMB": "64"}
        failing = node.sdk.Sandbox.create(metadata=image)
        failing.commands.run("read -t 1 _; echo c >/proc/sysrq-trigger", background=True, stdin=True).disconnect()
        wait_until(lambda: node.call("GET", "/sandboxes/failed", 200))
        sandbox = node.sdk.Sandbox.create(
            metadata={**image, "note": "kept"},
            envs={"VARIABLE": "kept"},
            network={"rules": RULES},
            volume_mounts={"/volume": "data"},
            timeout=3600,
        )
        sandbox.files.write("/volume/file", "volume")

        def capture(sandbox: Sandbox, note: str, action: str, status: int, **body: str) -> None:
            sandbox.files.write("/note", note)
            node.call("POST", f"/sandboxes/{sandbox.sandbox_id}/{action}", status, {"memory": False, **body})

        capture(sandbox, "stored", "snapshots", 201, name="stored", waitFor="store")
        capture(sandbox, "paused", "pause", 204, waitFor="store")

        def has_no_memory_left() -> bool:
            node.call("POST", "/store/gc", 200, {"minAgeSeconds": 0, "keepCacheSeconds": 0})
            return sum(piece.stat().st_size for piece in node.home.glob("server/store/v1/pieces/*/*")) < MIB

        wait_until(has_no_memory_left)
        node.stop()
        shutil.rmtree(node.home / "daemon/cache")
        node.start()
        # The node stops before this one is uploaded.
        capture(local := node.create("stored"), "local", "snapshots", 201, name="local", waitFor="disk")
        local.kill()
        assert node.call("GET", "/snapshots/local", 200)["durability"] == "disk"
        node.stop()
        packing = ["--sparse", "--numeric-owner", "--exclude=api-key", "-I", "zstd -19"]
        subprocess.run(["tar", "-C", node.home, *packing, "-cf", sample.resolve(), "daemon", "server"], check=True)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
