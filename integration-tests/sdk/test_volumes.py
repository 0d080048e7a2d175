"""Volumes through the API alone."""

import asyncio
import hashlib
import http.client
import io
import os
import random
import re
import socket
import uuid
from pathlib import Path

import e2b
import pytest
import raw
from e2b.exceptions import NotFoundException, VolumeException
from node_host import SERVER
from nodes import MIB, Node

pytestmark = pytest.mark.machine_only


def content(volume: e2b.Volume, method: str, rest: str, body: object = None, **headers: str) -> raw.Answer:
    headers = {"Authorization": f"Bearer {volume.token}", **headers}
    return raw.request(method, f"/volumecontent/{volume.volume_id}/{rest}", body, headers)


def test_a_volume_is_made_found_and_deleted(volume: e2b.Volume) -> None:
    info = e2b.Volume.get_info(volume.volume_id)
    assert (info.name, info.token) == (volume.name, volume.token)
    assert info.domain
    assert (volume.volume_id, volume.name) in [(each.volume_id, each.name) for each in e2b.Volume.list()]
    volume.write_file("/file", "text")
    assert e2b.Volume.connect(volume.volume_id).read_file("file") == "text"
    assert raw.request("POST", "/volumes", {"name": volume.name}).status == 409
    for name in ("", "../up", "a b", "x" * 129, 7):
        assert raw.request("POST", "/volumes", {"name": name}).status == 400

    assert e2b.Volume.destroy(volume.volume_id)
    assert not e2b.Volume.destroy(volume.volume_id)
    with pytest.raises(NotFoundException):
        e2b.Volume.connect(volume.volume_id)
    assert content(volume, "GET", "path?path=/file").status == 401


def test_the_key_and_each_token_open_only_their_own(volume: e2b.Volume) -> None:
    other = e2b.Volume.create(uuid.uuid4().hex)
    try:
        for token in ("", other.token, os.environ["E2B_API_KEY"]):
            answer = content(volume, "PUT", "file?path=/file", b"x", Authorization=f"Bearer {token}")
            assert (answer.status, answer.json()["code"]) == (401, "401")
    finally:
        e2b.Volume.destroy(other.volume_id)
    assert volume.list("/") == []
    for path in ("/volumes", f"/volumes/{volume.volume_id}"):
        assert raw.request("GET", path, headers={"Authorization": f"Bearer {volume.token}"}).status == 401


def test_files_keep_their_bytes_and_owners(volume: e2b.Volume) -> None:
    name, data = "/näme & ?#%+ \n.bin", random.randbytes(3 * MIB + 1)
    made = volume.write_file(name, io.BytesIO(data), uid=4_000_000_000, gid=0, mode=0o4750)
    assert (made.path, made.name, made.size, made.type.value) == (name, name[1:], len(data), "file")
    assert b"".join(volume.read_file(name, format="stream")) == data
    with pytest.raises(VolumeException, match="force"):
        volume.write_file(name, data)
    again = volume.write_file(name, "", force=True)
    assert (again.size, again.uid, again.gid, again.mode) == (0, 4_000_000_000, 0, 0o4750)
    assert volume.read_file(name) == ""
    changed = volume.update_metadata(name, gid=7, mode=0o600)
    assert (changed.uid, changed.gid, changed.mode) == (4_000_000_000, 7, 0o600)
    assert volume.get_info(name) == changed

    async def round_trip() -> str:
        same = await e2b.AsyncVolume.connect(volume.volume_id)
        await same.write_file("/async", "text")
        return await same.read_file("/async")

    assert asyncio.run(round_trip()) == "text"


def test_directories_are_made_listed_and_removed(volume: e2b.Volume) -> None:
    for missing in (volume.make_dir, volume.list, volume.read_file, volume.remove, lambda p: volume.write_file(p, "")):
        with pytest.raises(NotFoundException):
            missing("/a/b")
    made = volume.make_dir("/a/b", uid=5, mode=0o700, force=True)
    assert (made.type.value, made.uid, made.gid, made.mode) == ("directory", 5, 1000, 0o700)
    assert volume.make_dir("/a/b", force=True) == made
    volume.write_file("/a/b/c/file", "text", force=True)
    assert [entry.path for entry in volume.list("/")] == ["/a"]
    assert [entry.path for entry in volume.list("/a/./b/..", depth=2)] == ["/a/b", "/a/b/c"]
    assert not volume.exists("/a/b/c/file/below")
    volume.remove("/a")
    assert volume.list("/", depth=9) == []


def test_bad_requests_are_refused_and_change_nothing(volume: e2b.Volume) -> None:
    volume.write_file("/dir/file", "text", force=True)
    before = volume.list("/", depth=9)
    for method, rest, status in [
        ("GET", "path", 400),
        ("GET", "path?path=", 400),
        ("GET", "file?path=/../volume.json", 400),
        ("GET", "file?path=/dir", 409),
        ("GET", "dir?path=/&depth=0", 400),
        ("PUT", "file?path=/a%00b", 400),
        ("PUT", "file?path=/" + "x" * 256, 400),
        ("PUT", "file?path=/new&mode=65535", 400),
        ("PUT", "file?path=/new&uid=-1", 400),
        ("PUT", "file?path=/dir&force=true", 409),
        ("PUT", "file?path=/dir/file/below&force=true", 409),
        ("POST", "dir?path=/dir", 409),
        ("POST", "dir?path=/dir/file&force=true", 409),
        ("POST", "file?path=/new", 405),
        ("DELETE", "path?path=/", 400),
    ]:
        answer = content(volume, method, rest)
        assert (answer.status, answer.json()["code"]) == (status, str(status)), (method, rest, answer.body)
    assert volume.list("/", depth=9) == before


def test_an_upload_that_breaks_off_leaves_the_former_file(volume: e2b.Volume) -> None:
    volume.write_file("/file", "former")
    connection = raw.connect()
    headers = {"Authorization": f"Bearer {volume.token}", "Content-Length": str(4 * MIB)}
    connection.request("PUT", f"/volumecontent/{volume.volume_id}/file?path=/file&force=true", bytes(2 * MIB), headers)
    assert volume.read_file("/file") == "former"
    connection.sock.shutdown(socket.SHUT_WR)
    try:
        assert connection.getresponse().status == 400
    except http.client.RemoteDisconnected:
        pass
    connection.close()
    assert volume.read_file("/file") == "former"


def test_content_streams_is_limited_and_survives_the_server(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    with Node(AENV_VOLUME_MB="129") as node:
        monkeypatch.setenv("E2B_VOLUME_API_URL", f"http://{node._address}")
        pid = (node.home / f"run/{SERVER}.pid").read_text().strip()

        def peak_bytes() -> int:
            return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10

        volume, big = node.sdk.Volume.create("big"), tmp_path / "big"
        big.write_bytes(random.randbytes(MIB) * 128)
        before, digest = peak_bytes(), hashlib.sha256()
        with big.open("rb") as file:
            volume.write_file("/big", file)
        for piece in volume.read_file("/big", format="stream"):
            digest.update(piece)
        assert digest.digest() == hashlib.sha256(big.read_bytes()).digest()
        assert peak_bytes() - before < 32 * MIB

        node.kill(SERVER)
        node.start()
        assert node.sdk.Volume.connect(volume.volume_id).get_info("/big").size == 128 * MIB
        with pytest.raises(VolumeException, match=r"507.*limit"):
            volume.write_file("/more", bytes(2 * MIB))
        volume.remove("/big")
        assert volume.write_file("/more", bytes(2 * MIB)).size == 2 * MIB
