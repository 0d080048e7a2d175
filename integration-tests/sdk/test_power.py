"""The lab's machine is killed under a node, and booted again."""

import os
import subprocess

import pytest
from node_host import vm_resources
from raw import request
from states import TIMEOUT, Tracker, call, is_gone, mark, mark_of, post
from waiting import wait_until


def test_after_a_power_cut_what_was_on_disk_restores_and_the_rest_is_reported_lost(tracker: Tracker) -> None:
    if "AENV_CUT_POWER" not in os.environ:
        pytest.skip("NOT TESTED here: only the lab's power can be cut")
    running, paused = tracker.create(), tracker.create()
    mark(running, "on disk")
    safe = post(running, "snapshots", 201, waitFor="disk")["snapshotID"]
    mark(paused, "paused")
    post(paused, "pause", 204, waitFor="disk")
    mark(running, "at risk")
    risky = post(running, "snapshots", 201)["snapshotID"]
    subprocess.run([os.environ["AENV_CUT_POWER"]], check=True)

    wait_until(lambda: is_gone(running))
    [failed] = call("GET", f"/sandboxes/failed?metadata=owner%3D{tracker.metadata['owner']}", 200)
    assert failed["sandboxID"] == running.sandbox_id and "lost power" in failed["cause"]
    assert not vm_resources()
    assert mark_of(paused.connect(timeout=TIMEOUT, request_timeout=600)) == "paused"
    assert mark_of(tracker.create(safe, request_timeout=600)) == "on disk"
    # It may have reached the disk, or the catalog alone, or neither.
    found = request("GET", f"/snapshots/{risky}")
    print("the last snapshot:", found.status, found.body)
    is_lost = found.status == 200 and found.json()["durability"] == "lost"
    if is_lost or found.status == 404:
        call("POST", "/v2/sandboxes", 410 if is_lost else 404, {"templateID": risky})
    else:
        assert mark_of(tracker.create(risky, request_timeout=600)) == "at risk"
    problems = call("POST", "/node/fsck", 200, {})["problems"]
    assert [one["affects"] for one in problems] == [[f"snapshots/{risky.removesuffix(':default')}"]] * is_lost
