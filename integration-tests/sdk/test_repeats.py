"""Calls that a client repeats, because it was refused or has lost the answer."""

import json
import os
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
import raw
from e2b import Sandbox
from node_host import SERVER
from raw import Answer, request
from states import TIMEOUT, Tracker, call, mark, mark_of, post
from teams import Team, admitted

pytestmark = pytest.mark.machine_only


def keyed(sandbox: Sandbox, action: str, key: str, **body: Any) -> Answer:
    headers = {"X-API-Key": os.environ["E2B_API_KEY"], "Idempotency-Key": key}
    return request("POST", f"/sandboxes/{sandbox.sandbox_id}/{action}", body, headers)


def test_a_key_makes_one_fork_and_one_snapshot(tracker: Tracker, restart: Callable[[str], None]) -> None:
    parent, fork_key, snapshot_key = tracker.create(), uuid.uuid4().hex, uuid.uuid4().hex

    def fork(count: int = 2) -> Answer:
        return keyed(parent, "fork", fork_key, count=count, timeout=TIMEOUT)

    def snapshot() -> str:
        return keyed(parent, "snapshots", snapshot_key).json()["snapshotID"]

    with ThreadPoolExecutor(6) as pool:
        forks, snapshots = ([pool.submit(send) for _ in range(3)] for send in (fork, snapshot))
    restart(SERVER)
    [children] = {answer.body for answer in [fork(), *(one.result() for one in forks)]}
    [taken] = {snapshot(), *(one.result() for one in snapshots)}
    first, second = json.loads(children)
    assert tracker.listed() == {parent.sandbox_id, first["sandbox"]["sandboxID"], second["sandbox"]["sandboxID"]}
    assert [one["snapshotID"] for one in call("GET", f"/snapshots?sandboxID={parent.sandbox_id}", 200)] == [taken]

    assert fork(count=3).status == keyed(parent, "snapshots", snapshot_key, memory=False).status == 409
    Sandbox.kill(first["sandbox"]["sandboxID"])
    alive, ended = fork().json()
    assert (alive, ended["error"]["code"]) == (second, 410)


def test_a_refusal_says_when_to_try_again() -> None:
    team = Team(sandboxes=1)
    with admitted(team):
        team.call("POST", "/v2/sandboxes", 201, {"templateID": "base"})
        refused = team.request("POST", "/v2/sandboxes", {"templateID": "base"})
    assert refused.status == 429 and int(refused.headers["Retry-After"]) >= 1


def test_a_reclaim_can_follow_one_whose_caller_hung_up(tracker: Tracker) -> None:
    sandbox = tracker.create()
    mark(sandbox, "kept")
    for attempt in range(5):
        connection = raw.connect()
        path = f"/sandboxes/{sandbox.sandbox_id}/reclaim"
        connection.request("POST", path, headers={"X-API-Key": os.environ["E2B_API_KEY"]})
        time.sleep(0.02 * (attempt + 1))
        connection.close()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: post(sandbox, "reclaim", 204), range(2)))
    assert mark_of(sandbox) == "kept"
