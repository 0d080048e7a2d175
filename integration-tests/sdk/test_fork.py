"""Forks: what children share with their parent, and what is their own."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import e2b_code_interpreter
import pytest
from e2b import Sandbox
from states import (
    TIMEOUT,
    Tracker,
    assert_echoes,
    call,
    detail,
    first_command,
    mark,
    mark_of,
    post,
    roll_back,
    spoil_clock,
    start_echo,
    traffic,
    value,
)

DRAW = "[random.random(), numpy.random.random()]"
DRAWN_FROM_SEED_1 = [0.13436424411240122, 0.417022004702574]


def test_children_start_as_the_parent_and_are_then_their_own(tracker: Tracker) -> None:
    parent = tracker.create()
    spoil_clock(parent)
    echo = start_echo(parent)
    mark(parent, "shared")
    before = detail(parent)
    children = tracker.fork(parent, 2)

    drawn = {first_command(child) for child in children}
    assert len({*drawn, parent.files.read("/proc/sys/kernel/random/uuid").strip()}) == 3
    family = [parent, *children]
    tokens = [detail(member)["envdAccessToken"] for member in family]
    assert [traffic(children[0].sandbox_id, token).status for token in tokens] == [401, 200, 401]
    assert (tokens[0], detail(parent)["endAt"]) == (before["envdAccessToken"], before["endAt"])

    for member in family:
        assert mark_of(member) == "shared"
        mark(member, member.sandbox_id)
    assert [mark_of(member) for member in family] == [member.sandbox_id for member in family]
    echo.send_stdin("same stream\n")
    assert echo.wait().stdout == "same stream\n"
    for child in children:
        assert_echoes(child, echo.pid)


def test_forks_of_forks_outlive_their_ancestors_running_or_paused(tracker: Tracker) -> None:
    parent = tracker.create()
    for generation, state in enumerate(["running", "paused", "running"]):
        parent.files.write(f"generation-{generation}", state)
        mark(parent, str(generation))
        if state == "paused":
            parent.pause()
        [child] = tracker.fork(parent)
        assert detail(parent)["state"] == state
        parent.kill()
        assert mark_of(child) == str(generation)
        parent = child
    read_from_disk = "sync; echo 3 > /proc/sys/vm/drop_caches; cat /home/user/generation-*"
    assert parent.commands.run(read_from_disk, user="root", timeout=600).stdout == "runningpausedrunning"


@pytest.mark.machine_only
def test_a_paused_parent_resumes_unharmed_by_its_children(tracker: Tracker) -> None:
    parent = tracker.create()
    mark(parent, "parent")
    parent.pause()
    for _ in range(2):
        [child] = tracker.fork(parent)
        assert mark_of(child) == "parent"
        mark(child, "child")
        child.kill()
    assert mark_of(parent.connect()) == "parent"


@pytest.mark.machine_only
def test_every_child_of_a_wide_fork_works(tracker: Tracker) -> None:
    def examine(entry: dict) -> str:
        child = Sandbox.connect(entry["sandbox"]["sandboxID"])
        assert mark_of(child) == "shared"
        return first_command(child)

    count = int(os.environ.get("AENV_FORK_COUNT", "6"))
    parent = tracker.create()
    mark(parent, "shared")
    entries = post(parent, "fork", 201, count=count, timeout=TIMEOUT)
    assert [entry for entry in entries if "sandbox" not in entry] == []
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(examine, entries))) == count
    ids = [parent.sandbox_id, *(entry["sandbox"]["sandboxID"] for entry in entries)]
    assert len({call("GET", f"/sandboxes/{one}", 200)["parentID"] for one in ids}) == 1
    assert tracker.listed() == set(ids)


def test_interpreters_keep_their_state_and_draw_their_own_numbers(tracker: Tracker) -> None:
    parent = tracker.create(sdk=e2b_code_interpreter.Sandbox)
    value(parent, "import numpy, os, random; kept = [7]; kept")
    family = [parent, *tracker.fork(parent)]
    seen = [value(member, f"[*kept, os.environ['E2B_SANDBOX_ID'], *{DRAW}]") for member in family]
    assert [one[:2] for one in seen] == [[7, member.sandbox_id] for member in family]
    assert set(seen[0][2:]).isdisjoint(seen[1][2:])


@pytest.mark.machine_only
def test_generators_that_a_cell_seeded_are_kept_until_it_hands_them_back(tracker: Tracker) -> None:
    def agreement(cell: str) -> list[bool]:
        value(parent, f"{cell}; [0]")
        [child] = tracker.fork(parent)
        ours, theirs = value(parent, DRAW), value(child, DRAW)
        child.kill()
        return [one == other for one, other in zip(ours, theirs, strict=True)]

    parent = tracker.create(sdk=e2b_code_interpreter.Sandbox)
    assert agreement("import numpy, random; random.seed(0)") == [True, False]
    assert agreement("random.seed(); numpy.random.seed(seed=0)") == [False, True]
    assert agreement("random.setstate(random.getstate()); numpy.random.seed(None)") == [True, False]
    assert agreement("random.seed(a=None); numpy.random.set_state(numpy.random.get_state())") == [False, True]

    value(parent, "import pickle; pickle.loads(pickle.dumps(random.seed))(1); numpy.random.seed(1); [0]")
    snapshot = parent.create_snapshot().snapshot_id
    assert value(parent, DRAW) == DRAWN_FROM_SEED_1
    roll_back(parent, snapshot)
    assert value(parent, DRAW) == DRAWN_FROM_SEED_1


@pytest.mark.machine_only
def test_every_context_of_a_child_catches_up(tracker: Tracker) -> None:
    parent = tracker.create(sdk=e2b_code_interpreter.Sandbox)
    context = parent.create_code_context(request_timeout=600)
    value(parent, "import os, random; os.environ['OWN'] = 'kept'; [0]", context=context)
    [child] = tracker.fork(parent)
    code = "[os.environ['OWN'], os.environ['E2B_SANDBOX_ID'], random.random()]"
    ours, theirs = (value(member, code, context=context) for member in (parent, child))
    assert (ours[:2], theirs[:2]) == (["kept", parent.sandbox_id], ["kept", child.sandbox_id])
    assert ours[2] != theirs[2]


@pytest.mark.machine_only
def test_a_child_inherits_settings_and_has_its_own_deadline(tracker: Tracker) -> None:
    lifecycle = {"on_timeout": "pause", "auto_resume": True, "paused_retention": 7200}
    parent = tracker.create(metadata={"task": "π"}, envs={"GIVEN": "kept"}, lifecycle=lifecycle)
    before = datetime.now(UTC)
    [entry] = call("POST", f"/sandboxes/{parent.sandbox_id}/fork", 201)
    child = entry["sandbox"]
    info = Sandbox.get_info(child["sandboxID"])
    assert (info.metadata, info.lifecycle) == ({**tracker.metadata, "task": "π"}, lifecycle)
    assert before < info.end_at - timedelta(seconds=15) < datetime.now(UTC) + timedelta(seconds=3)
    assert traffic(child["sandboxID"], child["envdAccessToken"]).json()["GIVEN"] == "kept"


@pytest.mark.machine_only
def test_a_bad_request_makes_no_child(tracker: Tracker) -> None:
    parent = tracker.create()
    for field, bad in [("count", 0), ("count", 257), ("count", -1), ("count", 1.5), ("count", "2"), ("timeout", -1)]:
        assert field in post(parent, "fork", 400, **{field: bad})["message"]
    assert tracker.listed() == {parent.sandbox_id}
