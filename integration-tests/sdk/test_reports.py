"""What the agent reports of its guest: usage, and the log of processes."""

import pytest
import raw
from e2b import CommandExitException, Sandbox
from states import detail

pytestmark = pytest.mark.machine_only


def report(sbx: Sandbox, path: str):
    headers = {"E2b-Sandbox-Id": sbx.sandbox_id}
    assert raw.request("GET", path, headers=headers).status == 401
    answer = raw.request("GET", path, headers={**headers, "X-Access-Token": detail(sbx)["envdAccessToken"]})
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
    started, ended = report(sbx, "/log")[-2:]
    assert (started["message"], started["fields"]["pid"]) == ("process started", str(handle.pid))
    assert started["fields"]["command"] == ("/bin/bash -l -c exit 3 # " + "é" * 5000)[:512] + "…"
    assert (ended["message"], ended["fields"]["exit_code"]) == ("process ended", "3")
