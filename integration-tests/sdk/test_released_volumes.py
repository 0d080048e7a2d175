"""Guests that the last release has stored go on with NFS. `release.sh` runs this."""

from typing import Any

import pytest
from building import lines
from released import ReleasedNode
from waiting import wait_until

pytestmark = [pytest.mark.full, pytest.mark.machine_only, pytest.mark.timeout(3600)]

LINKS = """
import itertools, os
open("/data/linked", "w").close()
for count in itertools.takewhile(lambda _: not os.path.exists("/tmp/stop"), itertools.count()):
    os.link("/data/linked", f"/data/{count}"), os.unlink(f"/data/{count}")
print("fine")
"""


def test_a_released_guest_keeps_its_volume_and_the_node_keeps_it_read_only() -> None:
    with ReleasedNode() as node:
        node.call("POST", "/volumes", 201, {"name": "data"})
        sandbox = node.sdk.Sandbox.create(timeout=3600, volume_mounts={"/data": "data"})
        lines(sandbox, "echo before >/data/log")
        snapshot = sandbox.create_snapshot().snapshot_id
        sandbox.files.write("/tmp/links.py", LINKS)
        lines(sandbox, "python3 /tmp/links.py >/tmp/printed 2>&1 &", "until [ -e /data/linked ]; do sleep 0.1; done")

        node.upgrade()

        for _ in range(20):
            sandbox.pause()
            sandbox.connect(timeout=3600)
        sandbox.files.write("/tmp/stop", "")
        wait_until(lambda: sandbox.files.read("/tmp/printed"))
        assert lines(sandbox, "cat /tmp/printed; echo after >>/data/log; stat -fc %T /data") == ["fine", "nfs"]

        def create(status: int, *mounts: tuple[str, bool]) -> Any:
            wanted = [{"name": "data", "path": path, "readOnly": read_only} for path, read_only in mounts]
            return node.call(
                "POST", "/sandboxes", status, {"templateID": snapshot, "timeout": 600, "volumeMounts": wanted}
            )

        reader = node.sdk.Sandbox.connect(create(201, ("/data", True))["sandboxID"])
        changes = (
            "for change in 'touch new' 'truncate -s0 log' 'rm -f log' 'chmod 0 log'; do ! $change || echo done; done"
        )
        assert lines(reader, "cd /data", changes, "cat log", user="root") == ["before", "after"]
        assert "readOnly" in create(400, ("/data", True), ("/other", False))["message"]

        sandbox.pause()
        node.call("POST", f"/sandboxes/{sandbox.sandbox_id}/resume", 201, {"timeout": 600, "memory": False})
        assert lines(sandbox, "grep -c fuse.aenv /proc/mounts; cat /data/log") == ["1", "before", "after"]
