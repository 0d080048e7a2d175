"""After a cut, a client gets each byte of a command's output once, or is told that some may be missing."""

import hashlib
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from e2b import Sandbox
from node_host import SERVER
from states import TIMEOUT, Tracker, roll_back
from test_commands import MAY_BE_MISSING, is_alive, numbers
from test_grpc import Call, Failed, joined, needs_grpcurl, stream  # noqa: F401
from waiting import wait_until

pytestmark = pytest.mark.machine_only


@pytest.mark.parametrize("rest", ["exit", "sleep 2; echo later"])
def test_an_sdk_that_left_output_unread_is_told_when_it_connects_again(sbx: Sandbox, folder: str, rest: str) -> None:
    handle = sbx.commands.run(f"seq 60000; touch {folder}/printed; {rest}", background=True, timeout=0)
    next(iter(handle))
    wait_until(lambda: sbx.files.exists(f"{folder}/printed"))
    handle.disconnect()
    assert sbx.commands.connect(handle.pid, timeout=0).wait().stderr == MAY_BE_MISSING


@contextmanager
def aenv_exec(sandbox: Sandbox, script: str) -> Iterator[subprocess.Popen[bytes]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(["aenv", "exec", sandbox.sandbox_id, "bash", "-c", script], **pipes) as cli:
        try:
            yield cli
        finally:
            cli.kill()


def test_exec_passes_each_byte_once_through_a_pause_and_a_restart(
    tracker: Tracker, restart: Callable[[str], None]
) -> None:
    sandbox, data = tracker.create(), numbers(1, 3_000_000).encode()

    def pause() -> None:
        sandbox.pause()
        sandbox.connect(timeout=TIMEOUT)

    with ThreadPoolExecutor() as pool, aenv_exec(sandbox, "cat; kill -TERM $$") as cli:
        pool.submit(lambda: (cli.stdin.write(data), cli.stdin.close()))
        received = b""
        # Each cut finds megabytes on their way in both directions.
        for cut in (pause, lambda: restart(SERVER), pause):
            received += cli.stdout.read(len(data) // 5)
            cut()
        received += cli.stdout.read()
        assert (cli.wait(), cli.stderr.read()) == (143, b"")
    assert (len(received), hashlib.sha256(received).digest()) == (len(data), hashlib.sha256(data).digest())


def test_exec_does_not_join_two_histories(tracker: Tracker) -> None:
    sandbox = tracker.create()
    with aenv_exec(sandbox, "echo started; sleep 1000") as cli:
        assert cli.stdout.readline() == b"started\n"
        roll_back(sandbox, sandbox.create_snapshot().snapshot_id)
        assert cli.wait() == 1 and b"rollback" in cli.stderr.read()


def test_grpc_goes_on_from_an_offset_after_a_hang_up_and_a_pause(tracker: Tracker) -> None:
    sandbox, script = tracker.create(), "seq 200000; until [ -e go ]; do sleep 0.1; done; echo end; exit 3"
    target = {"sandbox_id": sandbox.sandbox_id}
    with Call("Run", {**target, "shell": script, "resumable": True}) as call:
        target["pid"] = next(call.half_close())["pid"]
        received = joined([next(call)], "stdout")[:1000]
    with Call("Attach", {**target, "offset": len(received)}) as call:
        received += joined([next(call.half_close()), next(call)], "stdout")
        sandbox.pause()
        with pytest.raises(Failed, match="Aborted"):
            for answer in call:
                received += joined([answer], "stdout")
    sandbox.connect(timeout=TIMEOUT)
    sandbox.files.write("go", "")
    rest = stream("Attach", {**target, "offset": len(received)})
    assert (received + joined(rest, "stdout")).decode() == numbers(1, 200_000) + "end\n"
    assert rest[-1]["exit"]["code"] == 3 and joined(rest, "stderr") == b""
    with pytest.raises(Failed, match="DataLoss"):
        stream("Attach", {**target, "offset": 1 << 40})


def test_grpc_ends_the_whole_group_at_a_timeout(sbx: Sandbox) -> None:
    command = {"sandbox_id": sbx.sandbox_id, "shell": "sleep 1000 & echo $!; sleep 1001 | cat", "timeout_seconds": 6}
    with Call("Run", command) as call:
        job = int(joined([next(call.half_close()), next(call)], "stdout"))
        with pytest.raises(Failed, match="DeadlineExceeded"):
            next(call)
    wait_until(lambda: not is_alive(sbx, job) and not sbx.commands.run("pgrep -x sleep || true").stdout)
