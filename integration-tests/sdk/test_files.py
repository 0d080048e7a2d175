"""Reading, writing and arranging files."""

import hashlib
import io
import json
import random
import urllib.error
import urllib.request

import pytest
from e2b import FileNotFoundException, FileType, InvalidArgumentException, NotEnoughSpaceException, Sandbox


def fetch(request: urllib.request.Request | str) -> tuple[int, bytes]:
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def test_relative_paths_start_at_the_users_home(sbx: Sandbox) -> None:
    assert sbx.files.write("notes/a b+c.txt", "héllo\r\n").path == "/home/user/notes/a b+c.txt"
    assert sbx.files.read("~/notes/../notes/a b+c.txt") == "héllo\r\n"
    assert sbx.files.write("mine", "", user="root").path == "/root/mine"
    assert sbx.files.get_info("/root/mine").owner == "root"


@pytest.mark.parametrize(
    "how", ["stream", *(pytest.param(how, marks=pytest.mark.machine_only) for how in ("multipart", "gzip"))]
)
def test_a_large_file_round_trips(sbx: Sandbox, folder: str, how: str) -> None:
    content = random.Random(1).randbytes(10_000_001)
    data = content if how == "multipart" else io.BytesIO(content)
    sbx.files.write(f"{folder}/big", data, gzip=how == "gzip", request_timeout=600)
    assert sbx.commands.run(f"sha256sum {folder}/big").stdout.split()[0] == hashlib.sha256(content).hexdigest()
    assert b"".join(sbx.files.read(f"{folder}/big", format="stream", request_timeout=600)) == content


@pytest.mark.machine_only
def test_several_files_keep_their_whole_names(sbx: Sandbox, folder: str) -> None:
    paths = [f"{folder}/{name}" for name in ("deep/er/ü.txt", 'say "hi"; ok', "back\\slash", "$(id) *")]
    written = sbx.files.write_files([{"path": path, "data": path} for path in paths])
    assert [info.path for info in written] == paths
    assert [sbx.files.read(path) for path in paths] == paths


@pytest.mark.machine_only
def test_overwriting_keeps_the_inode_and_mode(sbx: Sandbox, folder: str) -> None:
    sbx.commands.run("echo a long first version > a; chmod 750 a; ln a b", cwd=folder)
    sbx.files.write(f"{folder}/a", "short")
    assert sbx.files.read(f"{folder}/b") == "short"
    assert sbx.files.get_info(f"{folder}/a").mode == 0o750


@pytest.mark.machine_only
def test_new_files_and_their_parents_belong_to_the_user(sbx: Sandbox, folder: str) -> None:
    sbx.files.write(f"{folder}/d/f", "12345")
    file, parent = sbx.files.get_info(f"{folder}/d/f"), sbx.files.get_info(f"{folder}/d")
    assert (file.name, file.type, file.size, file.permissions) == ("f", FileType.FILE, 5, "-rw-r--r--")
    assert (parent.type, parent.mode, parent.permissions) == (FileType.DIR, 0o755, "drwxr-xr-x")
    assert {file.owner, file.group, parent.owner, parent.group} == {"user"}
    assert int(file.modified_time.timestamp()) == int(sbx.commands.run(f"stat -c %Y {folder}/d/f").stdout)


@pytest.mark.machine_only
def test_files_that_misstate_their_size_are_read_whole(sbx: Sandbox) -> None:
    for path in ("/proc/version", "/sys/class/net/lo/mtu"):
        assert sbx.files.read(path) == sbx.commands.run(f"cat {path}").stdout != ""


@pytest.mark.machine_only
def test_what_is_not_a_file_is_refused(sbx: Sandbox, folder: str) -> None:
    sbx.commands.run("mkfifo pipe", cwd=folder)
    with pytest.raises(FileNotFoundException):
        sbx.files.read(f"{folder}/missing")
    for path in (folder, f"{folder}/pipe"):
        with pytest.raises(InvalidArgumentException):
            sbx.files.read(path)
        with pytest.raises(InvalidArgumentException):
            sbx.files.write(path, bytes(3_000_000))


@pytest.mark.machine_only
def test_a_full_disk_fails_the_write(sbx: Sandbox, folder: str) -> None:
    sbx.commands.run(f"mount -t tmpfs -o size=64k tmpfs {folder}", user="root")
    with pytest.raises(NotEnoughSpaceException):
        sbx.files.write(f"{folder}/big", bytes(100_000))


@pytest.mark.machine_only
def test_listing_is_depth_first_and_follows_no_inner_link(sbx: Sandbox, folder: str) -> None:
    sbx.commands.run("mkdir -p top/a/b && touch top/a/b/c top/a.txt && ln -s a top/link && ln -s top via", cwd=folder)
    for depth, names in [(1, ["a", "a.txt", "link"]), (3, ["a", "a/b", "a/b/c", "a.txt", "link"])]:
        listed = sbx.files.list(f"{folder}/via", depth=depth)
        assert [entry.path for entry in listed] == [f"{folder}/via/{name}" for name in names]
    assert sbx.files.get_info(f"{folder}/via/link").symlink_target == f"{folder}/top/a"


def test_make_rename_and_remove(sbx: Sandbox, folder: str) -> None:
    assert sbx.files.make_dir(f"{folder}/a/b")
    assert not sbx.files.make_dir(f"{folder}/a/b")
    sbx.files.write(f"{folder}/a/b/f", "x")
    with pytest.raises(InvalidArgumentException):
        sbx.files.make_dir(f"{folder}/a/b/f")

    assert sbx.files.rename(f"{folder}/a", f"{folder}/new/place").path == f"{folder}/new/place"
    assert sbx.files.read(f"{folder}/new/place/b/f") == "x"
    with pytest.raises(FileNotFoundException):
        sbx.files.rename(f"{folder}/a", f"{folder}/other/place")

    sbx.files.remove(f"{folder}/new")
    sbx.files.remove(f"{folder}/new")
    assert not sbx.files.exists(f"{folder}/new")
    assert sbx.files.list(folder) == []


@pytest.mark.machine_only
def test_removing_a_link_spares_its_target(sbx: Sandbox, folder: str) -> None:
    sbx.commands.run("mkdir real && touch real/f && ln -s real link", cwd=folder)
    sbx.files.remove(f"{folder}/link/")
    assert [entry.name for entry in sbx.files.list(folder, depth=2)] == ["real", "f"]


@pytest.mark.machine_only
def test_an_upload_replaces_all_metadata(sbx: Sandbox, folder: str) -> None:
    path = f"{folder}/f"
    assert sbx.files.write(path, "1", metadata={"Run": "7", "step": "a"}).metadata == {"run": "7", "step": "a"}
    sbx.files.write(path, "2", metadata={"step": "b" * 300})
    assert sbx.files.get_info(path).metadata == {"step": "b" * 300}


@pytest.mark.machine_only
def test_signed_urls(sbx: Sandbox, folder: str) -> None:
    path = f"{folder}/signed"
    upload = urllib.request.Request(sbx.upload_url(path), b"0123456789", {"Content-Type": "application/octet-stream"})
    assert fetch(upload)[0] == 200
    assert fetch(sbx.download_url(path, use_signature_expiration=3600)) == (200, b"0123456789")
    assert fetch(urllib.request.Request(sbx.download_url(path), headers={"Range": "bytes=2-4"})) == (206, b"234")


@pytest.mark.machine_only
def test_an_expired_signature_is_refused(sbx: Sandbox) -> None:
    status, body = fetch(sbx.download_url("/etc/passwd", use_signature_expiration=-3600))
    assert (status, json.loads(body)) == (401, {"code": 401, "message": "signature is already expired"})


@pytest.mark.machine_only
def test_a_listing_has_every_entry_that_ls_shows(sbx: Sandbox, folder: str) -> None:
    script = (
        "ln -s missing dead; ln -s loop loop; ln -s /dev/null null; mkfifo pipe; sudo mknod device c 1 3; touch .dot"
    )
    shown = sbx.commands.run(f"{script}; ls -A", cwd=folder).stdout.split()
    assert [entry.name for entry in sbx.files.list(folder)] == shown and len(shown) == 6


@pytest.mark.machine_only
def test_files_of_proc_are_those_that_commands_see(sbx: Sandbox) -> None:
    assert sbx.files.read("/proc/1/comm") == "init\n"
    assert sbx.files.read("/proc/mounts") == sbx.commands.run("cat /proc/mounts").stdout
