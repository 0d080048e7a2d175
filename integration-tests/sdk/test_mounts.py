"""Volumes as guests have them."""

import hashlib

import pytest
from building import lines
from e2b import Sandbox, SandboxException, Volume
from node_host import SERVER
from states import Owner, call, roll_back


def test_guests_and_the_api_see_one_tree(volume: Volume, owner: Owner) -> None:
    volume.write_file("/given", "from the API\n")
    first, second = (owner.create(volume_mounts={path: volume}) for path in ("/mnt/data", "/home/user/data"))
    assert first.get_info().volume_mounts == [{"name": volume.name, "path": "/mnt/data"}]
    made = "cd /mnt/data; mkdir made; head -c 3M /dev/urandom >made/big; ln -s made/big link; sha256sum <link"
    given, digest = lines(first, "cat /mnt/data/given", made)
    assert given == "from the API"
    assert lines(second, "sha256sum <data/link; rm data/given") == [digest]
    assert hashlib.sha256(volume.read_file("/made/big", format="bytes")).hexdigest() == digest.split()[0]
    assert not volume.exists("/given")
    assert "kill that first" in call("DELETE", f"/volumes/{volume.volume_id}", 409)["message"]


@pytest.mark.machine_only
def test_a_mount_follows_its_sandbox_and_no_snapshot(volume: Volume, owner: Owner, restart) -> None:
    def append(sandbox: Sandbox, word: str) -> None:
        lines(sandbox, f"echo {word} >>/data/log")

    sandbox = owner.create(volume_mounts={"/data": volume})
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.pause()
    append(sandbox.connect(), "resumed")
    append(owner.fork(sandbox)[0], "forked")
    roll_back(sandbox, snapshot)
    append(sandbox, "back")
    restart(SERVER)
    append(sandbox, "restarted")
    assert volume.read_file("/log").split() == ["resumed", "forked", "back", "restarted"]

    stranger = owner.create(snapshot)
    options = "vers=3,proto=tcp,nolock,port=2049,mountport=2049,mountproto=tcp,addr=198.19.255.49"
    mount = f"mount -i -t nfs -o {options} 198.19.255.49:/{volume.volume_id} /data 2>/dev/null || echo refused"
    assert lines(stranger, "ls /data", mount, user="root") == ["refused"]


@pytest.mark.machine_only
def test_a_bad_mount_is_refused(volume: Volume, owner: Owner) -> None:
    for path, name, words in [
        ("/data", "unknown", "was not found"),
        ("data", volume.name, "must be absolute"),
        ("/tmp/..", volume.name, "must be absolute"),
        ("/etc/passwd", volume.name, "cannot mount"),
    ]:
        with pytest.raises(SandboxException, match=f"400.*{words}"):
            owner.create(volume_mounts={path: name})
    assert not owner.listed()
