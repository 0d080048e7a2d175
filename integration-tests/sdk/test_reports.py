"""Metrics, logs and repeated creates."""

import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from e2b import CommandExitException, Sandbox
from raw import request
from states import call, detail

pytestmark = pytest.mark.machine_only


def report(sbx: Sandbox, path: str):
    headers = {"E2b-Sandbox-Id": sbx.sandbox_id}
    assert request("GET", path, headers=headers).status == 401
    answer = request("GET", path, headers={**headers, "X-Access-Token": detail(sbx)["envdAccessToken"]})
    assert answer.status == 200, answer.body
    return answer.json()


def test_metrics_follow_what_the_guest_uses(sbx: Sandbox) -> None:
    before = report(sbx, "/metrics")
    sbx.commands.run("fallocate -l 64M on-disk; fallocate -l 32M /dev/shm/in-memory")
    after, info = report(sbx, "/metrics"), sbx.get_info()
    assert 60 << 20 < after["disk_used"] - before["disk_used"] < 70 << 20
    assert after["mem_cache"] - before["mem_cache"] > 30 << 20
    assert 0 < after["mem_used"] < after["mem_total"] <= info.memory_mb << 20
    assert after["cpu_count"] == info.cpu_count and 0 < after["cpu_used_pct"] <= 100


def test_the_log_has_each_start_and_end(sbx: Sandbox) -> None:
    handle = sbx.commands.run("exit 3 # " + "é" * 5000, background=True)
    with pytest.raises(CommandExitException):
        handle.wait()
    started, ended = call("GET", f"/v2/sandboxes/{sbx.sandbox_id}/logs", 200)["logs"][-2:]
    assert (started["message"], started["fields"]["pid"]) == ("process started", str(handle.pid))
    assert started["fields"]["command"] == ("/bin/bash -l -c exit 3 # " + "é" * 5000)[:512] + "…"
    assert (ended["message"], ended["fields"]["exit_code"]) == ("process ended", "3")


def test_metrics_follow_the_guest_and_resume_nothing(tracker):
    sandbox = tracker.create()
    sandbox.commands.run("head -c 30M /dev/zero > /dev/shm/held; yes > /dev/null", background=True, timeout=0)
    sandbox.commands.run("until pgrep -x yes; do sleep 0.1; done")
    (sample,) = sandbox.get_metrics()
    assert sample.cpu_used_pct > 50 and sample.cpu_count == 1
    assert 30 << 20 < sample.mem_used < sample.mem_total <= 1 << 30 and 0 < sample.disk_used < sample.disk_total
    assert sandbox.get_metrics(end=datetime(2020, 1, 1, tzinfo=UTC)) == []
    several = call("GET", f"/sandboxes/metrics?sandbox_ids={sandbox.sandbox_id},unknown", 200)
    assert list(several["sandboxes"]) == [sandbox.sandbox_id]
    sandbox.pause()
    assert sandbox.get_metrics()[0] == sample and sandbox.get_info().state == "paused"


def test_the_log_has_the_lifecycle_and_the_commands(tracker):
    sandbox = tracker.create()
    sandbox.commands.run("true marked")
    sandbox.pause()
    sandbox.connect()
    path = f"/sandboxes/{sandbox.sandbox_id}/logs"
    entries = call("GET", f"/v2{path}", 200)["logs"]
    messages = [entry["message"] for entry in entries]
    assert (messages[0], messages[-2:]) == ("Sandbox created", ["Sandbox paused", "Sandbox resumed"])
    assert "true marked" in json.dumps(entries)
    assert call("GET", f"/v2{path}?direction=backward&limit=1", 200)["logs"] == entries[-1:]
    assert json.loads(call("GET", f"{path}?limit=1", 200)["logs"][0]["line"])["level"] == "info"


def test_creates_with_one_key_make_one_sandbox(tracker):
    headers = {"X-API-Key": os.environ["E2B_API_KEY"], "Idempotency-Key": uuid.uuid4().hex}
    body = {"templateID": "base", "metadata": tracker.metadata}
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: request("POST", "/v2/sandboxes", body, headers), range(4)))
    answers.append(request("POST", "/v2/sandboxes", body, headers))
    assert {(answer.status, answer.json()["sandboxID"]) for answer in answers} == {(201, *tracker.listed())}
    assert request("POST", "/v2/sandboxes", {**body, "timeout": 9}, headers).status == 409
