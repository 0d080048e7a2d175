"""Volumes as guests have them."""

import hashlib
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from building import lines
from e2b import Sandbox, SandboxException, Volume
from node_host import SERVER, share_port
from raw import request
from states import Tracker, call, detail, roll_back
from waiting import PATIENCE_SECONDS, wait_until

NFS_OPTIONS = "vers=3,proto=tcp,nolock,port=2049,mountport=2049,mountproto=tcp,addr=198.19.255.49"


def test_guests_and_the_api_see_one_tree(volume: Volume, tracker: Tracker) -> None:
    volume.write_file("/given", "from the API\n")
    first, second = (tracker.create(volume_mounts={path: volume}) for path in ("/mnt/data", "/home/user/data"))
    assert first.get_info().volume_mounts == [{"name": volume.name, "path": "/mnt/data"}]
    made = "cd /mnt/data; mkdir made; head -c 3M /dev/urandom >made/big; ln -s made/big link; sha256sum <link"
    given, digest = lines(first, "cat /mnt/data/given", made)
    assert given == "from the API"
    assert lines(second, "sha256sum <data/link; rm data/given") == [digest]
    assert hashlib.sha256(volume.read_file("/made/big", format="bytes")).hexdigest() == digest.split()[0]
    assert not volume.exists("/given")
    second.files.write("data/made/uploaded", "by the agent")
    assert [entry.name for entry in first.files.list("/mnt/data/made")] == ["big", "uploaded"]
    assert first.files.read("/mnt/data/made/uploaded") == "by the agent"
    assert "kill that first" in call("DELETE", f"/volumes/{volume.volume_id}", 409)["message"]


@pytest.mark.machine_only
def test_a_mount_follows_its_sandbox_and_no_snapshot(volume: Volume, tracker: Tracker, restart) -> None:
    def append(sandbox: Sandbox, word: str) -> None:
        lines(sandbox, f"echo {word} >>/data/log")

    sandbox = tracker.create(volume_mounts={"/data": volume})
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.pause()
    append(sandbox.connect(), "resumed")
    append(tracker.fork(sandbox)[0], "forked")
    roll_back(sandbox, snapshot)
    append(sandbox, "back")
    restart(SERVER)
    append(sandbox, "restarted")
    assert volume.read_file("/log").split() == ["resumed", "forked", "back", "restarted"]

    stranger = tracker.create(snapshot)
    mount = f"mount -i -t nfs -o {NFS_OPTIONS} 198.19.255.49:/{volume.volume_id} /data 2>/dev/null || echo refused"
    assert lines(stranger, "ls /data", mount, user="root") == ["refused"]


@pytest.mark.machine_only
def test_the_node_keeps_a_read_only_mount_unchanged(volume: Volume, tracker: Tracker) -> None:
    volume.write_file("/given", "text")
    mounts = [{"name": volume.name, "path": "/data", "readOnly": True}]
    body = {"templateID": "base", "timeout": 600, "metadata": tracker.metadata, "volumeMounts": mounts}
    sandbox = Sandbox.connect(call("POST", "/sandboxes", 201, body)["sandboxID"])
    assert detail(sandbox)["volumeMounts"] == mounts
    changes = "for change in 'touch new' 'truncate -s0 given' 'rm given' 'chmod 0 given'; do $change 2>&1 || :; done"
    # Root can make the guest's own mount writable, and can mount the volume as a released agent would.
    as_nfs = f"mount -i -t nfs -o {NFS_OPTIONS} 198.19.255.49:/{volume.volume_id} /mnt; cd /mnt"
    steps = ["cd /data", changes, "mount -i -o remount,rw none /data", changes, as_nfs, changes, "cat given"]
    *errors, text = lines(sandbox, *steps, user="root")
    reasons = [error.rpartition(": ")[2] for error in errors]
    assert reasons[:8] == ["Read-only file system"] * 8 and len(reasons) == 12 and text == "text"
    assert [(entry.name, entry.mode) for entry in volume.list("/")] == [("given", 0o644)]


@pytest.mark.machine_only
def test_a_volume_cannot_be_deleted_under_a_create() -> None:
    volume = call("POST", "/volumes", 201, {"name": uuid.uuid4().hex})
    path, mounts = f"/volumes/{volume['volumeID']}", [{"name": volume["name"], "path": "/data"}]
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as pool:
        share_port(silent.getsockname()[1])
        # The create waits for this registry.
        body = {"image": f"127.0.0.1:{silent.getsockname()[1]}/image", "volumeMounts": mounts}
        create = pool.submit(request, "POST", "/sandboxes", body)
        silent.settimeout(PATIENCE_SECONDS)
        with silent, silent.accept()[0]:
            assert "is starting" in call("DELETE", path, 409)["message"]
        assert create.result().status >= 400
    call("DELETE", path, 204)


@pytest.mark.machine_only
def test_a_bad_mount_is_refused(volume: Volume, tracker: Tracker) -> None:
    for path, name, words in [
        ("/data", "unknown", "was not found"),
        ("data", volume.name, "must be absolute"),
        ("/tmp/..", volume.name, "must be absolute"),
        ("/etc/passwd", volume.name, "cannot mount"),
    ]:
        with pytest.raises(SandboxException, match=f"400.*{words}"):
            tracker.create(volume_mounts={path: name})
    assert not tracker.listed()


@pytest.mark.machine_only
def test_a_create_from_a_snapshot_rearranges_nested_mounts(volume: Volume, tracker: Tracker) -> None:
    volume.write_file("/file", "text\n")
    parent = tracker.create(volume_mounts={"/a": volume, "/a/inner": volume, "/b": volume, "/c": volume})
    busy = "(cd /a/inner; exec 9>lock; flock 9; while cat file; do :; done; touch /tmp/refused) >/dev/null 2>&1 &"
    lines(parent, busy, "until ! flock -n /b/lock true; do sleep 0.1; done", "umount /c", user="root")
    child = tracker.create(parent.create_snapshot().snapshot_id, volume_mounts={"/a/inner": volume, "/c": volume})
    wait_until(lambda: child.files.exists("/tmp/refused"))
    mounted = "awk '/fuse.aenv/ { print $2 }' /proc/mounts"
    assert lines(child, mounted, "cat /a/inner/file /c/file") == ["/a/inner", "/c", "text", "text"]
