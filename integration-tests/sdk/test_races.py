"""Operations that race on one sandbox: each ends in a result that the API defines, and the sandbox in one state."""

import http.client
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from beside_the_agent import STOP_THE_AGENT
from e2b import Sandbox, ServiceBusyException
from raw import Answer, request
from states import (
    IN_MEMORY,
    TIMEOUT,
    Tracker,
    call,
    delete_snapshot,
    detail,
    is_gone,
    mark,
    mark_after_boot,
    mark_of,
    post,
    traffic,
)
from waiting import wait_until

CUT = 0
# While the sandbox exists. Once it may have ended, each call to the API may also get 404.
DEFINED = {
    "pause": {204, 409},
    "connect": {200, 201},
    "resume": {201, 409},
    "timeout": {204, 409},
    "snapshots": {201},
    "fork": {201},
    "rollback": {200},
    "traffic": {200, 502, CUT},
    "kill": {204},
}
EVERYTHING = ["pause", "connect", "resume", "timeout", "snapshots", "fork", "rollback", "traffic", "traffic"]


class Contest:
    """A sandbox whose mark is the same in every state that a race can leave it in."""

    def __init__(self, tracker: Tracker, **options: object) -> None:
        self.tracker, self.sandbox = tracker, tracker.create(**options)
        mark(self.sandbox, "kept")
        self.token = detail(self.sandbox)["envdAccessToken"]
        self.snapshot = self.sandbox.create_snapshot().snapshot_id

    def send(self, action: str) -> Answer:
        path = f"/sandboxes/{self.sandbox.sandbox_id}"
        if action == "kill":
            return request("DELETE", path)
        if action == "delete snapshot":
            return request("DELETE", f"/templates/{self.snapshot}")
        if action != "traffic":
            bodies = {"pause": {}, "snapshots": {}, "rollback": {"snapshotID": self.snapshot}}
            return request("POST", f"{path}/{action}", bodies.get(action, {"timeout": TIMEOUT}))
        try:
            return traffic(self.sandbox.sandbox_id, self.token, f"/files?path={IN_MEMORY}")
        except (ConnectionError, http.client.IncompleteRead):
            return Answer(CUT, http.client.HTTPMessage(), b"")

    def race(self, actions: list[str], spread: float = 0) -> list[Answer]:
        """Sends each action at a random moment within `spread` seconds."""
        start = threading.Barrier(len(actions))

        def run(action: str) -> Answer:
            start.wait()
            time.sleep(random.uniform(0, spread))
            return self.send(action)

        with ThreadPoolExecutor(len(actions)) as pool:
            return list(pool.map(run, actions))

    def judge(self, actions: list[str], answers: list[Answer], may_end: bool = False) -> None:
        """Each answer is a defined one, and exactly the children and snapshots that were promised exist, and work."""
        children, snapshots = set(), {self.snapshot}
        for action, answer in zip(actions, answers, strict=True):
            allowed = DEFINED[action] | ({404} if may_end and action != "traffic" else set())
            assert answer.status in allowed, (action, answer.status, answer.body)
            match action, answer.status:
                case "traffic", 200:
                    assert answer.body == b"kept"
                case "fork", 201:
                    children.add(answer.json()[0]["sandbox"]["sandboxID"])
                case "snapshots", 201:
                    snapshots.add(answer.json()["snapshotID"])
        assert self.tracker.listed() - {self.sandbox.sandbox_id} == children
        assert {one.snapshot_id for one in self.sandbox.list_snapshots().next_items()} == snapshots
        for snapshot in snapshots - {self.snapshot}:
            children.add(self.tracker.create(snapshot).sandbox_id)
            delete_snapshot(snapshot)
        for child in children:
            with Sandbox.connect(child) as sandbox:
                assert mark_of(sandbox) == "kept"

    def assert_whole(self) -> None:
        running = detail(self.sandbox)["state"] == "running"
        assert self.send("traffic").status == (200 if running else 502)
        assert self.send("connect").status == (200 if running else 201)
        assert mark_of(self.sandbox) == "kept"


def statuses(answers: list[Answer]) -> list[int]:
    return sorted(answer.status for answer in answers)


@pytest.mark.parametrize(
    "spread", [0.05, *(pytest.param(spread, marks=pytest.mark.machine_only) for spread in (0, 0.5))]
)
def test_everything_at_once(tracker: Tracker, spread: float) -> None:
    contest = Contest(tracker)
    contest.judge(EVERYTHING, contest.race(EVERYTHING, spread))
    contest.assert_whole()


@pytest.mark.parametrize(
    "spread", [0.5, *(pytest.param(spread, marks=pytest.mark.machine_only) for spread in (0, 0.05, 0.2))]
)
def test_a_kill_overtakes_everything(tracker: Tracker, spread: float) -> None:
    contest, actions = Contest(tracker), ["kill", *EVERYTHING]
    answers = contest.race(actions, spread)
    assert answers[0].status == 204
    contest.judge(actions, answers, may_end=True)
    assert is_gone(contest.sandbox)
    assert [contest.send(action).status for action in ("traffic", "connect")] == [502, 404]


@pytest.mark.machine_only
def test_of_equal_calls_exactly_one_takes_effect(tracker: Tracker) -> None:
    contest = Contest(tracker)
    for action, expected in [
        ("pause", [204, 409, 409, 409]),
        ("connect", [200, 200, 200, 201]),
        ("pause", [204, 409, 409, 409]),
        ("resume", [201, 409, 409, 409]),
    ]:
        assert statuses(contest.race([action] * 4)) == expected
    contest.assert_whole()


@pytest.mark.machine_only
def test_a_burst_of_traffic_is_all_served_by_one_resume(tracker: Tracker) -> None:
    contest = Contest(tracker, lifecycle={"on_timeout": "pause", "auto_resume": True})
    contest.sandbox.pause()
    assert [(answer.status, answer.body) for answer in contest.race(["traffic"] * 8, 0.1)] == [(200, b"kept")] * 8

    actions = ["pause", "pause", *["traffic"] * 6]
    answers = contest.race(actions, 0.3)
    contest.judge(actions, answers)
    # The second pause may well be refused in those words.
    assert not any(b"was not found" in answer.body for answer in answers[2:])
    assert mark_of(contest.sandbox) == "kept"


@pytest.mark.machine_only
def test_traffic_waits_for_a_rollback(tracker: Tracker) -> None:
    contest = Contest(tracker)
    with ThreadPoolExecutor(1) as pool:
        rollback, answers = pool.submit(contest.send, "rollback"), []
        while not rollback.done():
            answers.append(contest.send("traffic"))
    assert rollback.result().status == 200
    # One request at a time is open, so the rollback can cut only one.
    assert len([answer for answer in answers if answer.body != b"kept"]) <= 1
    assert not any(b"was not found" in answer.body for answer in answers)
    contest.assert_whole()


@pytest.mark.machine_only
@pytest.mark.parametrize("on_timeout", ["kill", "pause"])
def test_expiry_in_the_midst_of_everything(tracker: Tracker, on_timeout: str) -> None:
    contest = Contest(tracker, lifecycle={"on_timeout": on_timeout})
    actions = ["snapshots", "fork", "rollback", "traffic", "traffic"]
    contest.sandbox.set_timeout(1)
    time.sleep(0.8)
    contest.judge(actions, contest.race(actions, 0.3), may_end=on_timeout == "kill")
    if on_timeout == "kill":
        wait_until(lambda: is_gone(contest.sandbox))
    else:
        contest.sandbox.connect(timeout=TIMEOUT)
        assert mark_of(contest.sandbox) == "kept"


@pytest.mark.machine_only
def test_a_pause_or_extension_that_beats_expiry_holds(tracker: Tracker) -> None:
    for action in ("pause", "timeout", "connect"):
        contest = Contest(tracker)
        contest.sandbox.set_timeout(1)
        time.sleep(random.uniform(0.95, 1.01))
        status = contest.send(action).status
        time.sleep(0.3)
        if status == 404:
            assert is_gone(contest.sandbox)
        else:
            assert status in {200, 204}
            contest.assert_whole()


@pytest.mark.machine_only
def test_a_snapshot_may_be_deleted_under_a_rollback(tracker: Tracker) -> None:
    contest = Contest(tracker)
    rollback, deletion = contest.race(["rollback", "delete snapshot"], 0.05)
    assert rollback.status in {200, 404} and deletion.status == 204
    call("GET", f"/snapshots/{contest.snapshot}", 404)
    contest.sandbox.pause()
    contest.assert_whole()


@pytest.mark.machine_only
def test_a_guest_whose_agent_hangs_can_be_paused_booted_and_killed(tracker: Tracker) -> None:
    sandbox = tracker.create()
    mark(sandbox, "kept")
    sandbox.commands.run(f"sync; (sleep 1; {STOP_THE_AGENT}) >/dev/null 2>&1 &", user="root")
    time.sleep(3)
    with pytest.raises(ServiceBusyException, match="does not answer"):
        sandbox.pause(strict=True, retries=0)
    assert detail(sandbox)["state"] == "running"
    hung = post(sandbox, "snapshots", 201)["snapshotID"]
    post(sandbox, "pause", 204)
    post(sandbox, "resume", 201, memory=False, timeout=TIMEOUT)
    assert mark_after_boot(sandbox) == "kept"

    # The rollback waits for an agent that never answers, until the kill overtakes it.
    with ThreadPoolExecutor() as pool:
        rollback = pool.submit(post, sandbox, "rollback", 404, snapshotID=hung)
        time.sleep(2)
        assert not rollback.done() and sandbox.kill()
        rollback.result()
