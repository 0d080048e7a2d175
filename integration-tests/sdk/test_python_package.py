"""`aenv_sdk`: E2B's sandboxes with aenv's own calls."""

import asyncio
import io
import os
import tarfile
import uuid

import aenv_sdk
import e2b
import images
import pytest
from aenv_sdk import AsyncSandbox, Dockerfile, Drive, Sandbox, _transfer
from aenv_sdk._context import Context
from building import lines
from e2b.exceptions import BuildException, InvalidArgumentException, NotFoundException, SandboxException
from servers import PASSWORD, USERNAME
from states import TIMEOUT

pytestmark = pytest.mark.machine_only


def test_a_shell_keeps_its_state_through_timeouts_forks_and_rollbacks(tracker):
    sandbox = tracker.create("base", sdk=Sandbox)
    assert isinstance(sandbox, e2b.Sandbox)
    shell = sandbox.shell()
    assert shell.run("whoami; pwd; cd /tmp; kept=1; sleep 999 &").stdout == "user\n/home/user\n"
    step = shell.run("echo $ONCE\u2028; echo wrong >/dev/stderr; exit 3", envs={"ONCE": "a"})
    assert (step.stdout, step.stderr, step.exit_code, step.timed_out) == ("a\u2028\n", "wrong\n", 3, False)
    step = shell.run("echo so far; sleep 999; echo never", timeout=3)
    assert (step.stdout, step.stderr, step.exit_code, step.timed_out) == ("so far\n", "", None, True)
    step = shell.run("seq 1000", max_output=4)
    assert (step.stdout, step.truncated) == ("1\n2\n", True)

    snapshot = sandbox.create_snapshot()
    [child] = sandbox.fork(count=1, timeout=TIMEOUT)
    state = "echo $PWD $((++kept)) $(pgrep -c sleep)"
    assert [child.shell(id=shell.id).run(state).stdout, shell.run(state).stdout] == ["/tmp 2 1\n"] * 2
    assert [entry.kind for entry in child.lineage()] == ["template", "snapshot", "fork", "sandbox"]
    sandbox.rollback(snapshot)
    assert shell.run(state).stdout == "/tmp 2 1\n"
    assert sandbox.lineage()[-1].parent_id == snapshot.snapshot_id

    step = shell.run("kill -KILL $$")
    assert (step.exit_code, step.timed_out) == (None, False) and "no state" in step.stderr
    shell.close()
    with pytest.raises(NotFoundException):
        shell.run("true")
    with pytest.raises(InvalidArgumentException, match="nobody-here"):
        sandbox.shell(user="nobody-here")
    with pytest.raises(NotFoundException):
        sandbox.rollback("no-such-snapshot")


def test_an_async_sandbox_takes_a_private_image_with_drives(tracker, registry, private_registry):
    image = private_registry.push(images.busybox().plus(WorkingDir="/etc"))
    drive = Drive(registry.push(images.scratch(images.file("word", "mounted"))), "/data")
    login = {"type": "registry", "username": USERNAME, "password": PASSWORD}

    async def episode():
        sandbox = await AsyncSandbox.create(
            metadata=tracker.metadata, image=image, registry=login, drives=[drive], memory_mb=512, timeout=TIMEOUT
        )
        info = await sandbox.get_info()
        assert info.memory_mb == 512 and PASSWORD not in str(info.metadata)
        assert sandbox.connection_config.request_timeout == e2b.ConnectionConfig().request_timeout
        # The image has no bash.
        async with await sandbox.shell() as shell:
            snapshot = await sandbox.create_snapshot()
            assert (await shell.run("echo $PWD $(id -u) $(cat /data/word); touch /later")).stdout == "/etc 0 mounted\n"
            cut = asyncio.create_task(shell.run("touch /began; sleep 999", timeout=None))
            while not await sandbox.files.exists("/began"):
                await asyncio.sleep(0.1)
            await sandbox.rollback(snapshot.snapshot_id)
            with pytest.raises(SandboxException, match="rolled back"):
                await cut
            assert (await shell.run("test -e /later")).exit_code == 1

    asyncio.run(episode())


def test_the_adapters_copy_as_docker_does(tracker, busybox_image, tmp_path):
    (tmp_path / "folder").mkdir()
    (tool := tmp_path / "folder/a tool").write_text("text")
    tool.chmod(0o750)
    (tmp_path / "folder/link").symlink_to("/etc/passwd")

    async def copy():
        sandbox = await AsyncSandbox.create(image=busybox_image, metadata=tracker.metadata, timeout=TIMEOUT)
        await _transfer.upload_folder(sandbox, tmp_path / "folder", "/new/-folder")
        await _transfer.upload_file(sandbox, tool, "/new")
        await _transfer.upload_file(sandbox, tool, "/new/-folder/link")
        with pytest.raises(SandboxException, match="/etc/passwd"):
            await _transfer.upload_folder(sandbox, tmp_path / "folder", "/etc/passwd")
        with pytest.raises(SandboxException, match="/absent"):
            await _transfer.download_archive(sandbox, "/absent", io.BytesIO())
        report = "find /new /.aenv-* -type f | sort | while read -r f; do stat -c '%n %a %u %s' \"$f\"; done"
        return (await sandbox.commands.run(f"{report}; head -c 4 /etc/passwd")).stdout.splitlines()

    files = [f"/new/{name} 750 0 4" for name in ("-folder/a tool", "-folder/link", "a tool")]
    assert asyncio.run(copy()) == [*files, "root"]


def test_a_build_sends_the_dockerfile_to_the_node(builder, tracker, busybox_image, tmp_path):
    text = f"""FROM {busybox_image} AS first
        ARG WORD
        COPY . /context
        RUN --mount=type=secret,id=key echo "$WORD $(wc -c </run/secrets/key)" $(ls /context) >/made # {uuid.uuid4()}
        FROM first
        RUN echo the reason; false"""
    (tmp_path / "Dockerfile").write_text("\ufeff" + text.replace("\n", "\r\n"))
    (tmp_path / ".dockerignore").write_text("Dockerfile\n")
    (tmp_path / "file").touch()
    log, options = [], {"build_args": {"WORD": "built"}, "secrets": {"key": "12345"}}
    aenv_sdk.build(Dockerfile(tmp_path, target="first", **options), name := builder.name(), on_log=log.append)
    assert lines(tracker.create(name), "cat /made") == ["built 5 file"] and any("COPY" in line for line in log)
    with pytest.raises(BuildException, match="the reason"):
        aenv_sdk.build(Dockerfile(tmp_path, **options), builder.name())
    (tmp_path / "Dockerfile").write_text("FROM a\nTYPO")
    with pytest.raises(BuildException, match="line 2"):
        aenv_sdk.build(Dockerfile(tmp_path), builder.name())


def test_ignored_files_stay_here_and_do_not_change_the_fingerprint(tmp_path):
    (folder := tmp_path / "context").mkdir()
    for name in ("Dockerfile", ".env", "logs/old", "logs/keep/new", "src/a.pyc", "src/a.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / ".dockerignore").write_text("\ufeff/.*\r\n# a remark\r\n\r\nlogs\r\n! /logs/keep\r\n**/*.pyc\r\n")
    os.mkfifo(folder / "pipe")
    with (tmp_path / "packed").open("wb") as file:
        Context(folder, folder / "Dockerfile").pack(file)
    with tarfile.open(tmp_path / "packed") as archive:
        assert archive.getnames() == ["Dockerfile", "logs", "logs/keep", "logs/keep/new", "src", "src/a.py"]

    before = Dockerfile(folder).fingerprint()
    (folder / ".env").write_text("changed")
    os.utime(folder / "src/a.py", (0, 0))
    assert Dockerfile(folder).fingerprint() == before
    (folder / "src/a.py").chmod(0o755)
    assert Dockerfile(folder).fingerprint() != before
