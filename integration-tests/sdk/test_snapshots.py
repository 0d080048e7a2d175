"""Snapshots: what they hold and cost, and how they are named, listed and deleted."""

import re
import time
import uuid
from urllib.parse import quote

import e2b
import e2b_code_interpreter
import pytest
from e2b import Sandbox
from states import (
    Tracker,
    assert_echoes,
    call,
    delete_snapshot,
    detail,
    first_command,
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

MIB = 1 << 20


def described(snapshot: str) -> dict:
    return call("GET", f"/snapshots/{quote(snapshot, safe='')}", 200)


def test_a_snapshot_is_a_template_and_its_sandbox_goes_on(tracker: Tracker) -> None:
    source = tracker.create(envs={"KEPT": "source", "REPLACED": "source"}, metadata={"only": "source"})
    spoil_clock(source)
    echo = start_echo(source)
    mark(source, "before")
    snapshot = source.create_snapshot().snapshot_id
    mark(source, "after")
    echo.send_stdin("same stream\n")
    assert echo.wait().stdout == "same stream\n"
    token = detail(source)["envdAccessToken"]
    source.kill()

    copy = tracker.create(snapshot, envs={"REPLACED": "copy"})
    assert Sandbox.delete_snapshot(snapshot)
    first_command(copy)
    assert mark_of(copy) == "before"
    assert_echoes(copy, echo.pid)
    info = detail(copy)
    variables = traffic(copy.sandbox_id, info["envdAccessToken"]).json()
    assert (variables["KEPT"], variables["REPLACED"]) == ("source", "copy")
    assert traffic(copy.sandbox_id, token).status == 401
    assert (info["templateID"], info["metadata"]) == (snapshot.removesuffix(":default"), tracker.metadata)


def test_each_snapshot_stores_only_its_own_step(tracker: Tracker) -> None:
    def added(command: str | None) -> int:
        if command:
            sbx.commands.run(command, timeout=600)
        return post(sbx, "snapshots", 201)["addedBytes"]

    sbx, step = tracker.create(), 8 * MIB
    added(f"head -c {step} /dev/urandom > /dev/shm/0")
    in_memory = [added(f"cp /dev/shm/0 /dev/shm/{n}") for n in range(1, 4)]
    on_disk = [added(f"dd if=/dev/shm/0 of={n} bs=256k oflag=direct") for n in range(3)]
    for steps in (in_memory, on_disk):
        assert min(steps) >= step and steps[-1] < steps[0] + step / 2, steps
    assert 0 < added(None) < step / 2


def test_the_clock_loses_nothing_over_many_snapshots(tracker: Tracker) -> None:
    def clock_ahead() -> tuple[float, float]:
        """Bounds on the guest's clock less this one, from when files were written."""
        bounds = []
        for _ in range(4):
            before = time.time()
            sbx.files.write("/dev/shm/now", "x")
            after = time.time()
            seen = sbx.files.get_info("/dev/shm/now").modified_time.timestamp()
            bounds.append((seen - after, seen - before))
        return max(low for low, _ in bounds), min(high for _, high in bounds)

    sbx = tracker.create()
    low, high = clock_ahead()
    started = time.monotonic()
    for _ in range(20):
        post(sbx, "snapshots", 201)
    # The guest stands still for much of each call, so an uncorrected clock is out by a large share of their time.
    margin = 0.05 + (time.monotonic() - started) / 10
    first_command(sbx)
    new_low, new_high = clock_ahead()
    assert new_high > low - margin and new_low < high + margin


def test_a_disk_only_snapshot_boots_and_that_guest_can_be_captured_whole(tracker: Tracker) -> None:
    source = tracker.create(envs={"GIVEN": "kept"})
    echo = start_echo(source)
    mark(source, "unsynced")
    snapshot = source.create_snapshot(mode="filesystem").snapshot_id
    assert described(snapshot)["memory"] is False
    echo.send_stdin("same stream\n")
    assert echo.wait().stdout == "same stream\n"
    source.kill()

    booted = tracker.create(snapshot, request_timeout=600)
    first_command(booted)
    assert (mark_after_boot(booted), booted.commands.list()) == ("unsynced", [])
    pid = start_echo(booted).pid
    mark(booted, "booted")
    whole = booted.create_snapshot(request_timeout=600).snapshot_id
    booted.kill()

    copy = tracker.create(whole)
    assert mark_of(copy) == "booted"
    assert_echoes(copy, pid)
    assert copy.commands.run("echo $GIVEN $LANG $USER").stdout == "kept C.UTF-8 user\n"


@pytest.mark.machine_only
def test_the_interpreter_starts_on_first_use_after_a_boot(tracker: Tracker) -> None:
    source = tracker.create(sdk=e2b_code_interpreter.Sandbox)
    value(source, "lost = [open('kept', 'w').write('abc')]; lost")
    booted = tracker.create(source.create_snapshot(mode="filesystem").snapshot_id, sdk=e2b_code_interpreter.Sandbox)
    source.kill()
    # This kernel has not been warmed up, so the cell that seeds NumPy is also the one that imports it.
    code = "import numpy; numpy.random.seed(1); ['lost' in dir(), open('kept').read()]"
    assert value(booted, code) == [False, "abc"]
    [child] = tracker.fork(booted)
    assert value(child, "[numpy.random.random()]") == [0.417022004702574]


@pytest.mark.machine_only
def test_a_paused_sandbox_gives_a_snapshot_and_stays_paused(tracker: Tracker) -> None:
    source = tracker.create()
    mark(source, "paused")
    source.pause()
    snapshot = source.create_snapshot().snapshot_id
    assert detail(source)["state"] == "paused"
    assert mark_of(tracker.create(snapshot)) == "paused"
    assert delete_snapshot(snapshot) == 204
    assert mark_of(source.connect()) == "paused"


@pytest.mark.machine_only
def test_a_snapshot_is_described_and_reaches_the_store(tracker: Tracker) -> None:
    sbx = tracker.create()
    first = post(sbx, "snapshots", 201, waitFor="store")
    assert re.fullmatch("[a-z0-9]{20}:default", first["snapshotID"])
    expected = {"names": [], "sandboxID": sbx.sandbox_id, "templateID": "base", "parentID": "base", "memory": True}
    assert first.items() >= {**expected, "durability": "store"}.items()
    assert described(first["snapshotID"]) == described(first["snapshotID"].removesuffix(":default")) == first

    second = post(tracker.create(first["snapshotID"].removesuffix(":default")), "snapshots", 201, waitFor="disk")
    assert second["durability"] in ("disk", "store")
    assert (second["templateID"], second["parentID"]) == ("base", first["snapshotID"])
    assert second["createdAt"] > first["createdAt"]
    wait_until(lambda: described(second["snapshotID"])["durability"] == "store")


@pytest.mark.machine_only
def test_a_name_moves_and_an_id_does_not(tracker: Tracker) -> None:
    sbx, name = tracker.create(), f"Team/{uuid.uuid4().hex}_v1.0-a"
    mark(sbx, "old")
    old = sbx.create_snapshot(name)
    mark(sbx, "new")
    new, tagged = sbx.create_snapshot(f"{name}:default"), sbx.create_snapshot(f"{name}:v2")
    assert (old.names, new.names, tagged.names) == ([name], [name], [f"{name}:v2"])
    assert described(old.snapshot_id)["names"] == []
    for wanted, found in [(name, [tagged, new]), (f"{name}:default", [new]), (f"{name}:v2", [tagged])]:
        assert Sandbox.list_snapshots(name=wanted).next_items() == found

    by_name = tracker.create(name)
    assert mark_of(by_name) == "new"
    assert tracker.listed(template=new.snapshot_id) == {by_name.sandbox_id}
    assert mark_of(tracker.create(old.snapshot_id)) == "old"

    assert [Sandbox.delete_snapshot(name) for _ in range(2)] == [True, False]
    assert described(f"{name}:v2")["snapshotID"] == tagged.snapshot_id
    call("GET", f"/snapshots/{new.snapshot_id}", 404)
    for gone in (name, new.snapshot_id):
        with pytest.raises(e2b.SandboxException, match="404"):
            tracker.create(gone)


@pytest.mark.machine_only
def test_listing_filters_and_pages(tracker: Tracker) -> None:
    sbx, other = tracker.create(), tracker.create()
    taken = [sbx.create_snapshot() for _ in range(4)]
    newest = other.create_snapshot()
    paginator, pages = sbx.list_snapshots(limit=2), []
    while paginator.has_next:
        pages.append(paginator.next_items())
    assert pages == [[taken[3], taken[2]], [taken[1], taken[0]]]
    assert newest in Sandbox.list_snapshots().next_items()

    paginator = sbx.list_snapshots(limit=2)
    Sandbox.delete_snapshot(paginator.next_items()[-1].snapshot_id)
    assert paginator.next_items() == pages[1]
    other.kill()
    assert other.list_snapshots().next_items() == [newest]
    for query in ("sandboxID=nothing", f"name={uuid.uuid4().hex}"):
        assert call("GET", f"/snapshots?{query}", 200) == []


@pytest.mark.machine_only
def test_a_bad_request_takes_no_snapshot(tracker: Tracker) -> None:
    sbx = tracker.create()
    taken = sbx.create_snapshot(uuid.uuid4().hex * 4)
    for name in ["x" * 129, "-a", ".a", "/a", "a b", "é", "a\n", "a:", ":a", "a:b:c", 7]:
        assert "name" in post(sbx, "snapshots", 400, name=name)["message"]
    for name in ["base", "base:default", taken.snapshot_id, taken.snapshot_id.removesuffix(":default")]:
        post(sbx, "snapshots", 409, name=name)
    for field, bad in [("memory", "no"), ("waitFor", "ever")]:
        assert field in post(sbx, "snapshots", 400, **{field: bad})["message"]
    assert sbx.list_snapshots().next_items() == [taken]
