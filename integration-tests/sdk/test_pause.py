"""Pausing and resuming: by request, on timeout and on traffic, and how long a paused sandbox is kept."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import e2b
import e2b_code_interpreter
import pytest
from e2b import PtySize
from serving import serve, websocket
from states import (
    TIMEOUT,
    Tracker,
    assert_echoes,
    call,
    detail,
    first_command,
    is_gone,
    mark,
    mark_after_boot,
    mark_of,
    post,
    spoil_clock,
    start_echo,
    traffic,
    value,
)
from waiting import wait_until
from websockets.exceptions import ConnectionClosedError

AUTO_RESUME = {"on_timeout": "pause", "auto_resume": True}


def seconds_left(sandbox: e2b.Sandbox) -> float:
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_a_resume_keeps_processes_terminals_watches_and_unsynced_writes(tracker: Tracker) -> None:
    sbx = tracker.create()
    token = detail(sbx)["envdAccessToken"]
    spoil_clock(sbx)
    # By the wall clock, the resume will put this process far beyond its timeout.
    echo = start_echo(sbx, timeout=TIMEOUT)
    terminal = sbx.pty.create(PtySize(rows=24, cols=80), timeout=0)
    sbx.pty.send_stdin(terminal.pid, b"kept=41; : > ready\n")
    wait_until(lambda: sbx.files.exists("ready"))
    watch = sbx.files.watch_dir("/dev/shm")
    mark(sbx, "unsynced")

    assert sbx.pause(strict=True)
    with pytest.raises(e2b.SandboxException):
        echo.wait()
    sbx.connect(timeout=TIMEOUT)

    first_command(sbx)
    assert detail(sbx)["envdAccessToken"] == token
    assert mark_of(sbx) == "unsynced"
    assert_echoes(sbx, echo.pid)
    sbx.files.remove("/dev/shm/mark")
    assert [event.type.name for event in watch.get_new_events()] == ["CREATE", "CHMOD", "WRITE", "REMOVE"]
    shown: list[bytes] = []
    terminal = sbx.pty.connect(terminal.pid, timeout=0)
    sbx.pty.send_stdin(terminal.pid, b'echo "<$((kept + 1))>"; exit 0\n')
    terminal.wait(on_pty=shown.append)
    assert b"<42>" in b"".join(shown)


@pytest.mark.machine_only
def test_a_resume_keeps_the_interpreters_state_and_interrupts_its_cell(tracker: Tracker) -> None:
    sbx = tracker.create(sdk=e2b_code_interpreter.Sandbox)
    generators = "[hash(random.getstate()[1]), hash(numpy.random.get_state()[1].tobytes())]"
    before = value(sbx, f"import numpy, random, time; {generators}")
    with ThreadPoolExecutor(1) as pool:
        cell = pool.submit(sbx.run_code, "step = 1; open('/tmp/began', 'w'); time.sleep(10000); step = 2", timeout=600)
        wait_until(lambda: sbx.files.exists("/tmp/began"))
        sbx.pause()
        assert cell.exception() is not None
    sbx.connect(timeout=TIMEOUT)
    assert value(sbx, f"[step, *{generators}]") == [1, *before]


@pytest.mark.machine_only
def test_resumes_leave_no_dead_connection_in_the_guest(tracker: Tracker) -> None:
    def sockets() -> int:
        """The TCP sockets of all network namespaces, as the agent's are listed in none that the workload sees."""
        words = sbx.files.read("/proc/net/sockstat").split()
        return int(words[words.index("alloc") + 1])

    sbx = tracker.create()
    serve(sbx, "127.0.0.1", 8081)
    pid = start_echo(sbx).pid
    sbx.pause()
    sbx.connect(timeout=TIMEOUT)
    at_rest = sockets()
    for _ in range(5):
        reader = sbx.commands.connect(pid, timeout=0)
        with websocket(sbx, 8081) as tunnelled:
            assert sockets() >= at_rest + 3
            sbx.pause()
            with pytest.raises(ConnectionClosedError):
                tunnelled.recv()
        reader.disconnect()
        sbx.connect(timeout=TIMEOUT)
        wait_until(lambda: sockets() <= at_rest)
    assert_echoes(sbx, pid)


@pytest.mark.machine_only
def test_a_paused_sandbox_is_listed_described_and_killed_but_takes_no_traffic(tracker: Tracker) -> None:
    sbx, running = tracker.create(), tracker.create()
    token = detail(sbx)["envdAccessToken"]
    post(sbx, "pause", 204, waitFor="disk")

    info = detail(sbx)
    assert (info["state"], info["pauseMode"]) == ("paused", "full")
    assert info["durability"] in ("disk", "store")
    assert (info["pausedRetentionSeconds"], info["expiresAt"]) == (None, None)
    assert info["lifecycle"] == {"onTimeout": "kill", "autoResume": False}
    assert tracker.listed() == {sbx.sandbox_id, running.sandbox_id}
    assert tracker.listed(state=[e2b.SandboxState.PAUSED]) == {sbx.sandbox_id}
    assert tracker.listed(state=[e2b.SandboxState.RUNNING]) == {running.sandbox_id}
    [listed] = call("GET", f"/sandboxes?metadata=owner%3D{tracker.metadata['owner']}", 200)
    assert listed["sandboxID"] == running.sandbox_id

    assert not sbx.pause()
    post(sbx, "timeout", 409, timeout=60)
    refused = traffic(sbx.sandbox_id, token)
    assert refused.status == 502
    assert "was not found" in refused.json()["message"] and "paused" in refused.json()["message"]
    assert not sbx.is_running()

    assert sbx.kill()
    with pytest.raises(e2b.SandboxNotFoundException):
        sbx.connect()


@pytest.mark.machine_only
def test_each_route_that_resumes_sets_a_new_deadline(tracker: Tracker) -> None:
    sbx = tracker.create(timeout=200)
    path = f"/sandboxes/{sbx.sandbox_id}"
    for route, body, seconds, when_running in [
        (f"/v2{path}/connect", None, 300, 200),
        (f"{path}/connect", {"timeout": 900}, 900, 200),
        (f"{path}/resume", {"timeout": 600, "autoPause": True}, 600, 409),
    ]:
        sbx.pause()
        assert call("POST", route, 201, body)["sandboxID"] == sbx.sandbox_id
        assert seconds - 60 < seconds_left(sbx) < seconds + 5
        call("POST", route, when_running, body)
    assert sbx.get_info().lifecycle["on_timeout"] == "pause"
    assert detail(sbx).get("pauseMode") is None


@pytest.mark.machine_only
def test_a_paused_sandbox_outlives_its_deadline(tracker: Tracker) -> None:
    sbx = tracker.create()
    mark(sbx, "kept")
    sbx.set_timeout(3)
    sbx.pause()
    time.sleep(3.5)
    assert mark_of(sbx.connect(timeout=TIMEOUT)) == "kept"


@pytest.mark.machine_only
def test_a_disk_only_pause_on_timeout_syncs_and_then_boots(tracker: Tracker) -> None:
    sbx = tracker.create(envs={"GIVEN": "kept"}, lifecycle={"on_timeout": {"action": "pause", "mode": "filesystem"}})
    start_echo(sbx).disconnect()
    mark(sbx, "unsynced")
    sbx.set_timeout(1)
    wait_until(lambda: detail(sbx)["state"] == "paused")
    assert detail(sbx)["pauseMode"] == "filesystem"

    sbx.connect(timeout=TIMEOUT)
    first_command(sbx)
    assert (mark_after_boot(sbx), sbx.commands.list()) == ("unsynced", [])
    assert sbx.commands.run("echo $GIVEN $LANG $USER").stdout == "kept C.UTF-8 user\n"


@pytest.mark.machine_only
def test_a_resume_may_leave_the_memory_behind(tracker: Tracker) -> None:
    sbx = tracker.create()
    mark(sbx, "synced")
    sbx.commands.run("sync")
    sbx.pause()
    assert mark_after_boot(sbx.connect(timeout=TIMEOUT, on_resume="reboot")) == "synced"


@pytest.mark.machine_only
def test_a_timeout_pauses_and_traffic_resumes(tracker: Tracker) -> None:
    sbx = tracker.create(lifecycle=AUTO_RESUME)
    assert sbx.get_info().lifecycle == {**AUTO_RESUME, "paused_retention": None}
    mark(sbx, "kept")
    sbx.set_timeout(1)
    wait_until(lambda: detail(sbx)["state"] == "paused")
    assert mark_of(sbx) == "kept"
    assert 240 < seconds_left(sbx) < 305

    sbx.set_timeout(1000)
    sbx.pause()
    first_command(sbx)
    assert 940 < seconds_left(sbx) < 1005


@pytest.mark.machine_only
def test_traffic_does_not_boot_a_sandbox_that_kept_no_memory(tracker: Tracker) -> None:
    sbx = tracker.create(lifecycle=AUTO_RESUME)
    sbx.pause(mode="filesystem")
    assert not sbx.is_running()
    assert detail(sbx)["state"] == "paused"


@pytest.mark.machine_only
def test_retention_counts_from_the_pause_and_can_be_changed(tracker: Tracker) -> None:
    sbx = tracker.create(lifecycle={"paused_retention": 7200})
    assert sbx.get_info().paused_expires_at is None
    before = datetime.now(UTC)
    sbx.pause()
    paused_at = sbx.get_info().paused_expires_at - timedelta(seconds=7200)
    assert before - timedelta(seconds=5) < paused_at < datetime.now(UTC) + timedelta(seconds=5)

    sbx.set_paused_retention(9000)
    assert sbx.get_info().paused_expires_at == paused_at + timedelta(seconds=9000)
    for refused in (0, -1, 101 * 365 * 86400, "1"):
        call("PUT", f"/sandboxes/{sbx.sandbox_id}/paused-retention", 400, {"pausedRetentionSeconds": refused})
    sbx.set_paused_retention(None)
    assert (sbx.get_info().paused_expires_at, detail(sbx)["pausedRetentionSeconds"]) == (None, None)

    sbx.set_paused_retention(1)
    wait_until(lambda: is_gone(sbx))


@pytest.mark.machine_only
def test_retention_spares_a_sandbox_that_runs(tracker: Tracker) -> None:
    resumed, left = (tracker.create(lifecycle={"paused_retention": 3}) for _ in range(2))
    resumed.pause()
    resumed.connect(timeout=TIMEOUT)
    left.pause()
    wait_until(lambda: is_gone(left))
    assert resumed.is_running()


@pytest.mark.machine_only
def test_a_bad_request_changes_nothing(tracker: Tracker) -> None:
    sbx = tracker.create()
    for field, bad in [("memory", "no"), ("waitFor", "ever"), ("requireHealthyGuest", 1)]:
        assert field in post(sbx, "pause", 400, **{field: bad})["message"]
    assert detail(sbx)["state"] == "running"
    sbx.pause()
    for action in ("connect", "resume"):
        assert "timeout" in post(sbx, action, 400, timeout=-1)["message"]
    assert detail(sbx)["state"] == "paused"
