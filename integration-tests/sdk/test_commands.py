"""Commands: output, exit status, environment, input, signals and reconnection."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from building import lines
from e2b import (
    AuthenticationException,
    CommandExitException,
    CommandHandle,
    InvalidArgumentException,
    RateLimitException,
    Sandbox,
    TimeoutException,
)
from raw import request
from states import Tracker, call, detail
from waiting import PATIENCE_SECONDS, wait_until

MAY_BE_MISSING = "aenv: earlier output went to another stream and is not repeated, so some may be missing\n"


def is_alive(sbx: Sandbox, pid: int) -> bool:
    return sbx.commands.run(f"test -e /proc/{pid} && echo yes || echo no").stdout == "yes\n"


def test_streams_and_exit_code_are_kept_apart(sbx: Sandbox) -> None:
    with pytest.raises(CommandExitException) as failed:
        sbx.commands.run("echo out; echo err > /dev/stderr; exit 3")
    result = failed.value
    assert (result.stdout, result.stderr, result.exit_code, result.error) == ("out\n", "err\n", 3, "exit status 3")


@pytest.mark.machine_only
def test_a_crash_is_not_a_success(sbx: Sandbox) -> None:
    with pytest.raises(CommandExitException) as failed:
        sbx.commands.run("kill -SEGV $$")
    assert (failed.value.exit_code, failed.value.error) == (-1, "signal: segmentation fault")


@pytest.mark.machine_only
def test_characters_survive_chunk_boundaries(sbx: Sandbox) -> None:
    assert sbx.commands.run("yes 'é😀' | head -n 50000").stdout == "é😀\n" * 50000


@pytest.mark.machine_only
def test_a_late_reader_loses_nothing(sbx: Sandbox) -> None:
    handle = sbx.commands.run("seq 2000000", background=True, timeout=0)
    time.sleep(2)
    assert handle.wait().stdout.split() == [str(number) for number in range(1, 2000001)]


@pytest.mark.machine_only
def test_the_end_waits_for_a_descendants_output(sbx: Sandbox) -> None:
    assert sbx.commands.run("(sleep 1; echo late) & echo early").stdout == "early\nlate\n"


def test_concurrent_commands_keep_their_own_output(sbx: Sandbox) -> None:
    with ThreadPoolExecutor(8) as pool:
        outputs = pool.map(lambda number: sbx.commands.run(f"echo {number}", timeout=0).stdout, range(16))
    assert list(outputs) == [f"{number}\n" for number in range(16)]


@pytest.mark.machine_only
def test_users_homes_and_variables(sbx: Sandbox) -> None:
    show = 'echo "$(id -un) $HOME $PWD $E2B_SANDBOX $X"'
    assert sbx.commands.run(show, envs={"X": "a b"}).stdout == "user /home/user /home/user true a b\n"
    assert sbx.commands.run(show, user="root", cwd="/tmp").stdout == "root /root /tmp true \n"
    assert sbx.commands.run("id -u", user="4321").stdout == "4321\n"


@pytest.mark.machine_only
def test_user_has_sudo_without_complaints(sbx: Sandbox) -> None:
    result = sbx.commands.run("sudo id -u")
    assert (result.stdout, result.stderr) == ("0\n", "")


@pytest.mark.machine_only
def test_commands_inherit_nothing_from_the_agent(sbx: Sandbox) -> None:
    script = "cat /proc/self/oom_score_adj; umask; ls /proc/self/fd | xargs; echo $(($(ps -o sid= $$) - $$)); trap -p"
    assert sbx.commands.run(script).stdout.splitlines() == ["0", "0022", "0 1 2 3", "0"]


@pytest.mark.machine_only
def test_unknown_users_and_folders_are_refused(sbx: Sandbox) -> None:
    with pytest.raises(AuthenticationException, match="nobody-here"):
        sbx.commands.run("true", user="nobody-here")
    with pytest.raises(InvalidArgumentException, match="/no/such/folder"):
        sbx.commands.run("true", cwd="/no/such/folder")


@pytest.mark.machine_only
def test_stdin_is_empty_unless_asked_for(sbx: Sandbox) -> None:
    assert sbx.commands.run("wc -c").stdout == "0\n"


def test_sent_and_streamed_input_arrives_in_order(sbx: Sandbox) -> None:
    pieces = [bytes([number]) * 100_000 for number in range(12)]
    handle = sbx.commands.run("sha256sum", background=True, stdin=True, timeout=0)
    handle.send_stdin(pieces[0])
    sbx.commands.stream_input(handle.pid, iter(pieces[1:]), timeout=PATIENCE_SECONDS)
    handle.close_stdin()
    assert handle.wait().stdout.split()[0] == hashlib.sha256(b"".join(pieces)).hexdigest()


@pytest.mark.machine_only
def test_list_and_kill(sbx: Sandbox) -> None:
    handle = sbx.commands.run("sleep 1000; echo never", background=True, envs={"A": "b"}, timeout=0)
    [listed] = [process for process in sbx.commands.list() if process.pid == handle.pid]
    assert (listed.args[-1], listed.envs) == ("sleep 1000; echo never", {"A": "b"})

    assert handle.kill()
    assert not is_alive(sbx, handle.pid)
    assert not handle.kill()
    assert handle.pid not in [process.pid for process in sbx.commands.list()]
    with pytest.raises(CommandExitException) as killed:
        handle.wait()
    assert (killed.value.exit_code, killed.value.error) == (-1, "signal: killed")


def test_a_timeout_kills_the_command(sbx: Sandbox) -> None:
    handle = sbx.commands.run("exec sleep 1000", background=True, timeout=10)
    with pytest.raises(TimeoutException):
        handle.wait()
    wait_until(lambda: not is_alive(sbx, handle.pid))


@pytest.mark.machine_only
def test_a_command_outlives_its_stream_and_takes_several_readers(sbx: Sandbox, folder: str) -> None:
    script = f"head -c 20000000 /dev/zero; touch {folder}/done; read -r line; echo $line"
    handle = sbx.commands.run(script, background=True, stdin=True, timeout=0)
    handle.disconnect()
    wait_until(lambda: sbx.files.exists(f"{folder}/done"))

    readers = [sbx.commands.connect(handle.pid, timeout=0) for _ in range(2)]
    sbx.commands.send_stdin(handle.pid, "hello\n")
    assert [reader.wait().stdout.lstrip("\0") for reader in readers] == ["hello\n"] * 2


@pytest.mark.machine_only
def test_connecting_just_after_the_end_gives_the_exit_code(sbx: Sandbox) -> None:
    handle = sbx.commands.run("exit 7", background=True)
    for attach in (lambda: handle, lambda: sbx.commands.connect(handle.pid)):
        with pytest.raises(CommandExitException) as failed:
            attach().wait()
        assert failed.value.exit_code == 7


def numbers(first: int, last: int) -> str:
    return "".join(f"{number}\n" for number in range(first, last + 1))


def test_a_new_stream_has_what_the_lost_one_missed(sbx: Sandbox, folder: str) -> None:
    script = f"echo seen; read -r _; seq 200000; echo also >&2; touch {folder}/done; exit 5"
    handle = sbx.commands.run(script, background=True, stdin=True, timeout=0)
    assert next(iter(handle))[0] == "seen\n"
    # This cuts every stream, and the guest notices only after it has resumed.
    sbx.pause()
    sbx.connect(timeout=1800)
    sbx.commands.send_stdin(handle.pid, "\n")
    wait_until(lambda: sbx.files.exists(f"{folder}/done"))
    with pytest.raises(CommandExitException) as failed:
        sbx.commands.connect(handle.pid, timeout=0).wait()
    assert (failed.value.exit_code, failed.value.stderr, failed.value.stdout) == (
        5,
        MAY_BE_MISSING + "also\n",
        numbers(1, 200_000),
    )


@pytest.mark.machine_only
def test_a_reader_that_stands_still_holds_up_nobody_and_loses_nothing(sbx: Sandbox) -> None:
    size = 40 << 20
    script = f"read -r _; head -c {size} /dev/zero; echo end"
    stuck = sbx.commands.run(script, background=True, stdin=True, timeout=0)
    other = sbx.commands.connect(stuck.pid, timeout=0)
    stuck.send_stdin("\n")
    for reader in (other, stuck):
        output = reader.wait().stdout
        assert (len(output), output[-4:]) == (size + 4, "end\n")


@pytest.mark.machine_only
def test_output_that_finds_no_room_is_reported_as_lost(tracker: Tracker) -> None:
    sandbox = tracker.create()
    sandbox.commands.run("fallocate -l $(($(df -B1 --output=avail / | tail -1) - 20000000)) filler")
    stuck = sandbox.commands.run("head -c 60M /dev/zero; echo end; touch done", background=True, timeout=0)
    wait_until(lambda: sandbox.files.exists("done"))
    with pytest.raises(RateLimitException, match="output is lost"):
        stuck.wait()
    rest = sandbox.commands.connect(stuck.pid, timeout=0).wait()
    assert rest.stdout.endswith("\0end\n") and "bytes of output are lost" in rest.stderr


@pytest.mark.machine_only
def test_a_kill_ends_the_group_and_a_timeout_spares_a_job(sbx: Sandbox) -> None:
    def start(rest: str, timeout: int) -> tuple[CommandHandle, int]:
        handle = sbx.commands.run(f"sleep 1000 & echo $!; {rest}", background=True, timeout=timeout)
        return handle, int(next(iter(handle))[0])

    (timed, survivor), *killed = start("wait", 10), start("wait", 0), start("exit", 0)
    for handle, child in killed:
        assert handle.kill()
        wait_until(lambda child=child: not is_alive(sbx, child))
    wait_until(lambda: not is_alive(sbx, timed.pid))
    assert is_alive(sbx, survivor)


@pytest.mark.machine_only
def test_a_command_that_exhausts_the_memory_is_told_so(tracker: Tracker) -> None:
    sandbox = tracker.create(memory_mb=256, request_timeout=PATIENCE_SECONDS)
    for script, code in [("tail /dev/zero", -1), ("tail /dev/zero; exit $?", 137)]:
        with pytest.raises(CommandExitException) as failed:
            sandbox.commands.run(script, timeout=0)
        assert failed.value.exit_code == code
        assert "out of memory" in failed.value.error and "(tail)" in failed.value.error
    with pytest.raises(CommandExitException) as failed:
        sandbox.commands.run("kill -KILL $$")
    assert failed.value.error == "signal: killed"


def warnings_of(sandbox: Sandbox) -> list[str]:
    return [
        entry["message"] for entry in call("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs?level=warn", 200)["logs"]
    ]


@pytest.mark.machine_only
def test_only_the_command_that_lost_a_process_is_blamed_and_the_log_has_it_at_once(tracker: Tracker) -> None:
    sandbox = tracker.create(memory_mb=256, request_timeout=PATIENCE_SECONDS)
    bystanders = [
        sandbox.commands.run(f"read -r; exit {code}", background=True, stdin=True, timeout=0) for code in (3, 137)
    ]
    hungry = sandbox.commands.run("tail /dev/zero | cat; read -r", background=True, stdin=True, timeout=0)
    wait_until(lambda: len(warnings_of(sandbox)) == 2)
    of_guest, of_node = sorted(warnings_of(sandbox), reverse=True)
    assert of_guest.startswith("out of memory") and "(tail)" in of_guest and of_node == "Sandbox ran out of memory"
    for handle, error in zip(
        [*bystanders, hungry], ["exit status 3", "exit status 137", f"exit status 1; {of_guest}"], strict=True
    ):
        handle.close_stdin()
        with pytest.raises(CommandExitException) as failed:
            handle.wait()
        assert failed.value.error == error
    with pytest.raises(CommandExitException) as failed:
        sandbox.commands.run("setsid -w sh -c 'tail /dev/zero; true'; exit 4", timeout=0)
    assert failed.value.error.startswith("exit status 4; out of memory")


@pytest.mark.machine_only
def test_the_log_says_when_the_inodes_have_run_out(tracker: Tracker, busybox_image: str) -> None:
    sandbox = tracker.create(
        metadata={"aenv.image": busybox_image, "aenv.diskSizeMB": "64"}, request_timeout=PATIENCE_SECONDS
    )
    lines(sandbox, "mkdir /many; cd /many; seq $(($(stat -fc %d /) + 1)) | xargs touch || true")
    [warning] = warnings_of(sandbox)
    assert warning.startswith("out of inodes") and "diskSizeMB" in warning


@pytest.mark.machine_only
def test_a_profile_sets_variables_and_changes_no_result(tracker: Tracker) -> None:
    sandbox = tracker.create()
    sandbox.files.write(
        "/etc/profile.d/own.sh", "export GIVEN=yes; echo welcome; cd /usr; set -eu; umask 077", user="root"
    )
    sandbox.files.write(".bash_logout", "echo bye; exit 9")
    script = 'false; echo "$GIVEN $PWD $id $exit $nothing"; umask; set -e; exit 0'
    result = sandbox.commands.run(script, cwd="/tmp", envs={"id": "1", "exit": "2"})
    assert (result.stdout, result.stderr) == ("yes /tmp 1 2 \n0022\n", "")


@pytest.mark.machine_only
def test_a_small_guest_has_the_kernel_limits_of_a_large_host(sbx: Sandbox) -> None:
    limits = lines(sbx, "cd /proc/sys; cat fs/file-max fs/{inotify,epoll}/max_user_watches kernel/pid_max")
    assert min(map(int, limits)) >= 1 << 20


@pytest.mark.machine_only
def test_the_guest_refuses_by_name_what_it_would_ignore(sbx: Sandbox) -> None:
    headers = {
        "E2b-Sandbox-Id": sbx.sandbox_id,
        "X-Access-Token": detail(sbx)["envdAccessToken"],
        "Content-Type": "application/json",
    }
    for name, method, path, body, port in [
        ("dryRun", "POST", "/filesystem.Filesystem/Remove", {"path": "/etc/hosts", "dryRun": True}, "49983"),
        ("offset", "GET", "/files?path=/etc/hosts&offset=5", None, "49983"),
        ("user", "POST", "/execute", {"code": "id", "language": "bash", "user": "nobody"}, "49999"),
    ]:
        answer = request(method, path, body, {**headers, "E2b-Sandbox-Port": port})
        assert answer.status == 400 and f"{name} is not supported".encode() in answer.body
    assert request("POST", "/filesystem.Filesystem/Stat", {"path": "/etc/hosts", "later": None}, headers).status == 200
