"""What a command's timeout ends, and what it spares."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import PtySize, Sandbox, TimeoutException
from states import Tracker
from waiting import wait_until

pytestmark = pytest.mark.machine_only
SERVE = """import socket, subprocess, sys
listener = socket.create_server(("", int(sys.argv[1])))
subprocess.Popen(["sleep", sys.argv[1]])
while peer := listener.accept()[0]:
    print("served", flush=True)
    peer.sendall(b"hello")
    peer.close()
"""
# Each `sleep` from 7000 on must end, and each from 8000 on must live. All must have started before the timeout.
SHELLS = [
    "cd /tmp && sleep 7001 | cat",
    "sleep 8001 & sleep 7002",
    "sleep 8002 & true; sleep 7003",
    "nohup sleep 8003 >/dev/null 2>&1 & setsid sleep 8004 & wait",
    "(sleep 8005) & f() { sleep 8006; true; }; f & timeout 9999 sleep 8007 & sleep 7015",
    "timeout 9999 sleep 8014 & wait",
    "sleep 8015 & cat <(sleep 7016); true",
    "sleep 8008 | cat & sleep 7004 </dev/null | cat",
    "(sleep 8009 &); timeout 9999 sleep 7005; true",
    "sleep 8010 & echo the shell exits, and the job holds its output",
    "trap '' INT QUIT TERM HUP; sleep 7006 | cat",
    "echo 'sleep 8011 & sleep 7007' >script; sh script; true",
    "sudo sh -c 'sleep 7008; true'; true",
    "setsid -w sleep 7009; true",
    "echo 8012 | xargs -n 1 sleep & wait $!",
    "echo 7010 | xargs -n 1 sleep; true",
    "echo $(sleep 7011)",
    "(sleep 7012; true) | (sleep 7013; true)",
    "sleep 8013 & perl -e 'system(qw(sleep 7014))'; true",
]
LISTENERS = [
    "cd; python3 -IS serve.py 8101 2>&1 | tee log; true",
    "sh -c 'python3 -IS serve.py 8102; sleep 7101'; true",
]


def sleeps(sandbox: Sandbox) -> set[str]:
    return set(re.findall(r"^sleep (\d+)$", sandbox.commands.run("ps -eo args=").stdout, re.MULTILINE))


def time_out(sandbox: Sandbox, scripts: list[str], started: set[str]) -> list[int]:
    """Begins again with a longer timeout if this machine was too slow to start them all within it."""
    for seconds in (8, 40, 200):
        with ThreadPoolExecutor(len(scripts)) as pool:
            start = lambda script, seconds=seconds: sandbox.commands.run(script, background=True, timeout=seconds)
            handles = list(pool.map(start, scripts))
        wait_until(lambda handles=handles: sleeps(sandbox) == started or not is_listed(sandbox, handles[0].pid))
        if sleeps(sandbox) == started:
            break
        sandbox.commands.run("kill -KILL -1", user="root")
    for handle in handles:
        with pytest.raises(TimeoutException):
            handle.wait()
    return [handle.pid for handle in handles]


def is_listed(sandbox: Sandbox, pid: int) -> bool:
    return pid in [process.pid for process in sandbox.commands.list()]


def test_only_jobs_and_listeners_outlive_a_timeout_and_they_can_be_listed_and_killed(tracker: Tracker) -> None:
    sandbox, scripts = tracker.create(), SHELLS + LISTENERS
    sandbox.files.write("serve.py", SERVE)
    started = set(re.findall(r"\b[78]\d{3}\b", " ".join(scripts))) - {"7101"}
    spared = {number for number in started if number >= "8000"}
    pids = time_out(sandbox, scripts, started)
    wait_until(lambda: not any(is_listed(sandbox, pid) for pid in pids) and sleeps(sandbox) <= spared)
    assert sleeps(sandbox) == spared

    # The first one's `tee` is gone, and it still can print.
    for port in (8101, 8101, 8102):
        assert sandbox.commands.run(f"cat </dev/tcp/127.0.0.1/{port}").stdout == "hello"
    listed = {" ".join([process.cmd, *process.args]): process.pid for process in sandbox.commands.list()}
    assert sandbox.commands.kill(listed["python3 -IS serve.py 8101"])
    assert sandbox.commands.kill(pids[1])
    assert sleeps(sandbox) == spared - {"8101", "8001"}
    for process in sandbox.commands.list():
        sandbox.commands.kill(process.pid)
    assert sandbox.commands.list() == []
    assert sandbox.commands.run("ps -eo comm=").stdout.split() == ["init", "ps"]


def test_a_kill_also_ends_work_that_has_a_group_or_a_session_of_its_own(tracker: Tracker) -> None:
    sandbox = tracker.create()
    script = "sleep 7001 & timeout 9999 sleep 7002 & setsid sleep 8001 & setsid -w timeout 9999 sleep 7003; true"
    handle = sandbox.commands.run(script, background=True, timeout=0)
    terminal = sandbox.pty.create(PtySize(24, 80), timeout=0)
    sandbox.pty.send_stdin(terminal.pid, b"nohup sleep 8002 &\nnohup sleep 7004\n")
    wait_until(lambda: len(sleeps(sandbox)) == 6)
    assert handle.kill() and terminal.kill()
    wait_until(lambda: sleeps(sandbox) <= {"8001", "8002"})
    assert sleeps(sandbox) == {"8001", "8002"}


# Keeps each of the given processes from exiting until all of them are about to.
HOLD_EXITS = """import ctypes, os, sys
SEIZE, STOP_AT_EXIT, EXIT_EVENT = 0x4206, 0x40, 6
held = {int(pid) for pid in sys.argv[1:]}
assert all(ctypes.CDLL(None).ptrace(SEIZE, pid, 0, STOP_AT_EXIT) == 0 for pid in held)
print("holding", flush=True)
while held:
    pid, status = os.waitpid(-1, 0)
    if status >> 16 == EXIT_EVENT:
        held.remove(pid)
"""


def test_a_kill_signals_all_jobs_before_it_waits_for_any(tracker: Tracker) -> None:
    sandbox = tracker.create()
    handle = sandbox.commands.run("for n in {7001..7020}; do sleep $n & done; wait", background=True, timeout=0)
    wait_until(lambda: len(sleeps(sandbox)) == 20)
    sandbox.files.write("/tmp/hold.py", HOLD_EXITS)
    tracer = sandbox.commands.run("python3 -IS /tmp/hold.py $(pgrep -x sleep)", user="root", background=True, timeout=0)
    assert next(iter(tracer))[0].startswith("holding")
    # A wait for each job in turn would take longer than the SDK allows.
    assert handle.kill()
    assert tracer.wait().exit_code == 0 and not sleeps(sandbox)
