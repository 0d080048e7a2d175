"""Returning a sandbox, with its id and token, to an earlier state."""

import uuid
from datetime import UTC, datetime, timedelta

import e2b
import pytest
from states import (
    Tracker,
    assert_echoes,
    delete_snapshot,
    detail,
    first_command,
    mark,
    mark_after_boot,
    mark_of,
    post,
    roll_back,
    spoil_clock,
    start_echo,
    traffic,
)


def test_a_rollback_restores_the_state_and_keeps_the_identity(tracker: Tracker) -> None:
    sbx = tracker.create()
    spoil_clock(sbx)
    echo = start_echo(sbx)
    mark(sbx, "early")
    early = sbx.create_snapshot().snapshot_id
    echo.kill()
    undone = start_echo(sbx)
    mark(sbx, "late")
    sbx.files.write("only-late", "")
    late = sbx.create_snapshot().snapshot_id
    before = detail(sbx)

    answer = roll_back(sbx, early)
    assert (answer["sandboxID"], answer["envdAccessToken"]) == (sbx.sandbox_id, before["envdAccessToken"])
    drawn = first_command(sbx)
    with pytest.raises(e2b.SandboxException):
        undone.wait()
    assert mark_of(sbx) == "early" and not sbx.files.exists("only-late")
    assert [process.pid for process in sbx.commands.list()] == [echo.pid]
    assert detail(sbx) == {**before, "parentID": early}

    roll_back(sbx, late)
    assert mark_of(sbx) == "late"
    roll_back(sbx, early)
    assert first_command(sbx) != drawn
    assert_echoes(sbx, echo.pid)


@pytest.mark.machine_only
def test_another_sandboxs_snapshot_brings_its_state_and_nothing_else(tracker: Tracker) -> None:
    other, name = tracker.create(envs={"WHOSE": "theirs", "ONLY": "theirs"}, metadata={"n": "1"}), uuid.uuid4().hex
    mark(other, "theirs")
    other.create_snapshot(name)
    sbx = tracker.create(envs={"WHOSE": "ours"})
    roll_back(sbx, name)
    assert traffic(sbx.sandbox_id, detail(other)["envdAccessToken"]).status == 401
    other.kill()
    assert delete_snapshot(name) == 204

    first_command(sbx)
    assert (mark_of(sbx), detail(sbx)["metadata"]) == ("theirs", tracker.metadata)
    assert sbx.commands.run('echo "$WHOSE ${ONLY-unset}"').stdout == "ours unset\n"


@pytest.mark.machine_only
def test_a_paused_sandbox_runs_after_a_rollback(tracker: Tracker) -> None:
    sbx = tracker.create()
    mark(sbx, "early")
    snapshot = sbx.create_snapshot().snapshot_id
    mark(sbx, "late")
    sbx.pause()
    roll_back(sbx, snapshot.removesuffix(":default"), timeout=500)
    info = sbx.get_info()
    assert (info.state, mark_of(sbx)) == ("running", "early")
    assert timedelta(seconds=440) < info.end_at - datetime.now(UTC) < timedelta(seconds=505)


@pytest.mark.machine_only
def test_a_rollback_to_a_disk_only_snapshot_boots(tracker: Tracker) -> None:
    sbx = tracker.create()
    mark(sbx, "early")
    snapshot = sbx.create_snapshot(mode="filesystem").snapshot_id
    mark(sbx, "late")
    roll_back(sbx, snapshot)
    first_command(sbx)
    assert mark_after_boot(sbx) == "early"


@pytest.mark.machine_only
def test_a_refused_rollback_leaves_the_sandbox_as_it_was(tracker: Tracker) -> None:
    sbx = tracker.create()
    kept, deleted = (sbx.create_snapshot().snapshot_id for _ in range(2))
    delete_snapshot(deleted)
    echo = start_echo(sbx)
    before = detail(sbx)
    for status, body, words in [
        (404, {"snapshotID": deleted}, deleted.removesuffix(":default")),
        (404, {"snapshotID": "nothing"}, "nothing"),
        (400, {}, "snapshotID"),
        (400, {"snapshotID": 7}, "snapshotID"),
        (400, {"snapshotID": kept, "timeout": -1}, "timeout"),
    ]:
        assert words in post(sbx, "rollback", status, **body)["message"]
    assert detail(sbx) == before
    echo.send_stdin("same stream\n")
    assert echo.wait().stdout == "same stream\n"

    sbx.pause()
    post(sbx, "rollback", 404, snapshotID=deleted)
    assert detail(sbx)["state"] == "paused"
