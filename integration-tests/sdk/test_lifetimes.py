"""A pause stops a sandbox's countdown, and a look at a paused sandbox leaves it as it was."""

import subprocess
from collections.abc import Callable
from pathlib import Path

import e2b
import pytest
from node_host import DAEMON, SERVER, on_node
from states import TIMEOUT, Tracker, call, detail, post, roll_back
from test_cli import output
from test_pause import seconds_left
from waiting import wait_until

pytestmark = pytest.mark.machine_only
LONG = 30_000


def has_its_life(sandbox: e2b.Sandbox) -> bool:
    return LONG - 1000 < seconds_left(sandbox) < LONG + 5


def test_every_way_out_of_a_pause_keeps_the_time_that_was_left(
    tracker: Tracker, restart: Callable[[str], None]
) -> None:
    sandbox = tracker.create(timeout=LONG)
    snapshot = sandbox.create_snapshot().snapshot_id
    for resume in (
        lambda: (restart(SERVER), sandbox.connect()),
        lambda: post(sandbox, "connect", 201, timeout=10),
        lambda: post(sandbox, "resume", 201),
        lambda: output("resume", sandbox.sandbox_id),
        lambda: roll_back(sandbox, snapshot),
    ):
        sandbox.pause()
        resume()
        assert has_its_life(sandbox)
    sandbox.pause()
    assert seconds_left(sandbox.connect(timeout=2 * LONG)) > LONG + 5


def test_what_the_cli_wakes_is_paused_again_with_its_life(tracker: Tracker, tmp_path: Path) -> None:
    sandbox = tracker.create(timeout=LONG)
    it = sandbox.sandbox_id
    sandbox.pause()
    for arguments in [
        ("exec", it, "true"),
        ("connect", it),
        ("upload", it, "-", "note"),
        ("download", it, "note", str(tmp_path)),
    ]:
        output(*arguments)
        assert detail(sandbox)["state"] == "paused", arguments

    # The last of several pauses it, even if that one fails.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["aenv", "exec", it, "sh", "-c", "echo; read a; exit 3"], **pipes) as longer:
        longer.stdout.readline()
        output("exec", it, "true")
        assert detail(sandbox)["state"] == "running"
        longer.communicate(b"\n")
    assert (longer.returncode, detail(sandbox)["state"]) == (3, "paused")
    assert has_its_life(sandbox.connect())


def test_a_session_that_runs_out_pauses_its_sandbox_unless_that_was_resumed_for_good(tracker: Tracker) -> None:
    sandbox = tracker.create(timeout=LONG)
    sessions = f"/sandboxes/{sandbox.sandbox_id}/sessions"
    assert "sessionID" not in post(sandbox, "connect", 200, timeout=1, session=True)
    sandbox.pause()
    post(sandbox, "connect", 201, timeout=1, session=True)
    wait_until(lambda: detail(sandbox)["state"] == "paused")

    session = post(sandbox, "connect", 201, timeout=TIMEOUT, session=True)["sessionID"]
    call("PUT", f"{sessions}/{session}", 204, {"timeout": TIMEOUT})
    sandbox.connect()
    call("PUT", f"{sessions}/{session}", 409, {"timeout": 0})
    call("DELETE", f"{sessions}/{session}", 204)
    assert detail(sandbox)["state"] == "running" and has_its_life(sandbox)


def test_a_capture_names_the_vmm_that_took_it(tracker: Tracker, restart: Callable[[str], None]) -> None:
    sandbox = tracker.create()
    # As if the VMM had been upgraded since this guest started.
    record = f'"$AENV_RUN_DIR"/private/machines/{sandbox.sandbox_id}/record-v2.json'
    on_node("sh", "-c", f"""sed -i 's/"fingerprint":"/&former /' {record}""")
    restart(DAEMON)
    snapshot = sandbox.create_snapshot().snapshot_id
    assert "VMM" in call("POST", "/v2/sandboxes", 409, {"templateID": snapshot})["message"]
