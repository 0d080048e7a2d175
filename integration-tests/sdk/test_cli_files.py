"""`aenv upload` and `aenv download`."""

import os
import signal
import subprocess
import tarfile

import e2b
import images
import pytest
from test_cli import aenv, output
from waiting import wait_until

DATA = os.urandom(3 << 20)


def described(root):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.is_dir() or (path.read_bytes(), path.stat().st_mode & 0o777, int(path.stat().st_mtime))

    return {path.relative_to(root): describe(path) for path in root.rglob("*")}


def test_a_file_goes_there_and_back_with_its_mode(sbx, folder, tmp_path):
    source = tmp_path / "a b&ü.sh"
    source.write_bytes(DATA)
    source.chmod(0o750)
    output("upload", sbx.sandbox_id, source, folder)
    there = sbx.files.get_info(f"{folder}/{source.name}")
    assert (there.size, there.mode, there.owner) == (len(DATA), 0o750, "user")

    back = tmp_path / "back"
    back.write_text("older")
    output("download", sbx.sandbox_id, there.path, back)
    assert (back.read_bytes(), back.stat().st_mode & 0o777) == (DATA, 0o750)
    assert sorted(tmp_path.iterdir()) == [source, back]


@pytest.mark.parametrize("data", [b"", DATA], ids=["empty", "large"])
def test_a_dash_is_standard_input_or_output(sbx, data):
    output("upload", "-u", "root", sbx.sandbox_id, "-", "new/piped", input=data)
    assert sbx.files.get_info("/root/new/piped").owner == "root"
    done = aenv("download", sbx.sandbox_id, "/root/new/piped", "-")
    assert (done.returncode, done.stdout == data) == (0, True), done.stderr


def test_a_download_replaces_no_link_and_no_pipe(sbx, tmp_path):
    link, pipe = tmp_path / "passwd", tmp_path / "pipe"
    link.symlink_to("elsewhere")
    for destination in (link, tmp_path):
        assert b"is a link" in aenv("download", sbx.sandbox_id, "/etc/passwd", destination).stderr
    assert link.is_symlink() and not link.exists()
    (tmp_path / "elsewhere").mkdir()
    assert b"is a link" in aenv("download", sbx.sandbox_id, "/etc/passwd", link).stderr
    assert aenv("download", sbx.sandbox_id, "/etc/passwd", "/dev/stdout").stdout.startswith(b"root:")
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        output("download", sbx.sandbox_id, "/etc/passwd", pipe)
        assert reader.read().startswith(b"root:") and pipe.is_fifo()


def round_trip(sandbox, folder, tmp_path):
    source, back = tmp_path / "tree", tmp_path / "back"
    (source / ("long" * 40) / "empty").mkdir(parents=True)
    (source / os.fsdecode(b"-not\xffutf8\n")).write_bytes(DATA)
    (source / "run").write_text("#!/bin/sh\n")
    (source / "run").chmod(0o755)
    os.utime(source / "run", (1e9, 1e9))
    (source / "link").symlink_to("../nowhere")
    output("upload", sandbox.sandbox_id, source, folder)
    sandbox.commands.run(f"cd {folder}/tree && test -O run && ln run again && mkfifo pipe")
    back.mkdir()
    output("download", sandbox.sandbox_id, f"{folder}/tree", cwd=back)
    os.link(source / "run", source / "again")
    assert described(back / "tree") == described(source)
    assert os.listdir(back) == ["tree"]


def test_a_folder_goes_there_and_back(sbx, folder, tmp_path):
    round_trip(sbx, folder, tmp_path)
    again = aenv("download", sbx.sandbox_id, f"{folder}/tree", tmp_path / "back")
    assert again.returncode == 1 and b"tree exists" in again.stderr
    archive = aenv("download", sbx.sandbox_id, f"{folder}/tree", "-").stdout
    assert b"./run\n" in subprocess.check_output(["tar", "t"], input=archive)


@pytest.mark.full
def test_an_image_needs_no_tar(registry, tmp_path):
    image = registry.push(images.scratch(images.folder("tmp", 0o1777)))
    with e2b.Sandbox.create(metadata={"aenv.image": image}) as sandbox:
        round_trip(sandbox, "/tmp", tmp_path)


def test_failures_name_their_cause_and_leave_nothing(sbx, tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    for arguments, cause in [
        (("upload", tmp_path / "absent"), b"cannot read"),
        (("upload", f"{tmp_path}/.", "/etc"), b"Permission denied"),
        (("download", "/absent", tmp_path / "file"), b"/absent"),
        (("download", "/etc/passwd", tmp_path / "absent/file"), b"cannot write"),
    ]:
        done = aenv(arguments[0], sbx.sandbox_id, *arguments[1:])
        assert done.returncode == 1 and cause in done.stderr, done.stderr
    assert os.listdir(tmp_path) == ["file"] and (tmp_path / "file").read_bytes() == DATA


@pytest.mark.parametrize("interrupt", [True, False])
def test_a_download_that_is_cut_short_keeps_the_former_file(sbx, folder, tmp_path, interrupt):
    sbx.commands.run(f"truncate -s 100G {folder}/huge")
    (tmp_path / "huge").write_text("former")
    with subprocess.Popen(["aenv", "download", sbx.sandbox_id, f"{folder}/huge", tmp_path]) as cli:
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob(".aenv-partial-*")))
        if interrupt:
            cli.send_signal(signal.SIGINT)
        else:
            sbx.files.write(f"{folder}/huge", "")
    assert cli.returncode == (130 if interrupt else 1)
    assert os.listdir(tmp_path) == ["huge"] and (tmp_path / "huge").read_text() == "former"


def test_a_guests_archive_reaches_nothing_outside_the_destination(sbx, tmp_path):
    kept, into = tmp_path / "kept", tmp_path / "into"
    kept.write_text("mine")
    tar, file, symlink, hard_link = images.tar, images.file, images.symlink, images.hard_link
    sbx.files.write("/usr/local/bin/tar", "#!/bin/sh\ncat /tmp/archive; exit $(cat /tmp/status)")
    sbx.commands.run("chmod +x /usr/local/bin/tar", user="root")

    def download(archive, status=0):
        sbx.files.write_files([{"path": "/tmp/archive", "data": archive}, {"path": "/tmp/status", "data": str(status)}])
        return aenv("download", sbx.sandbox_id, "/tmp", into)

    try:
        for archive, status, cause in [
            (tar(file("../kept", "theirs")), 0, b"leads out"),
            (tar(file(str(kept), "theirs")), 0, b"leads out"),
            (tar(symlink("up", ".."), file("up/new")), 0, b"through a link"),
            (tar(symlink("a", str(kept)), file("a", "theirs")), 0, b"exists"),
            (tar(hard_link("a", "../kept")), 0, b"leads out"),
            (tar(symlink("up", ".."), hard_link("a", "up/kept")), 0, b"through a link"),
            (tar(file("a" * (1 << 20))), 0, b"1 MiB of headers"),
            (tar(file("a", "x" * 2000))[:1024], 0, b"cut short"),
            (tar(file("a"), file("b"))[:512], 0, b"cut short"),
            (tar(file("a")), 2, b"status 2"),
        ]:
            done = download(archive, status)
            assert done.returncode == 1 and cause in done.stderr, done.stderr
            assert os.listdir(tmp_path) == ["kept"] and kept.read_text() == "mine"
        assert download(tar(file("setuid", mode=0o6755), images.entry("disk", tarfile.BLKTYPE, 0o666))).returncode == 0
        assert [(path.name, path.stat().st_mode & 0o7777) for path in into.iterdir()] == [("setuid", 0o755)]
    finally:
        sbx.files.remove("/usr/local/bin/tar")
