"""A guest that has replaced its agent, or that fills its disk, hurts only itself."""

import os
from pathlib import Path

import e2b
import httpx
import pytest
from beside_the_agent import beside_the_agent
from node_host import SERVER, on_node, vm_resources
from raw import request
from states import TIMEOUT, Tracker, call, mark, mark_of, post
from waiting import wait_until

pytestmark = pytest.mark.machine_only


def server_kib() -> int:
    status = f'/proc/$(cat "$AENV_RUN_DIR/{SERVER}.pid")/status'
    return int(on_node("sh", "-c", f"grep RssAnon {status} | tr -dc 0-9"))


@pytest.mark.parametrize("manner", ["garbage", "endless", pytest.param("silence", marks=pytest.mark.full)])
def test_a_replaced_agent_hurts_only_its_sandbox(tracker: Tracker, sbx: e2b.Sandbox, manner: str) -> None:
    parts, before, sandbox = vm_resources(), server_kib(), tracker.create()
    sandbox.files.write("/tmp/impostor.py", Path(__file__).with_name("guest_impostor.py").read_text())
    with pytest.raises(Exception):  # noqa: B017
        script = beside_the_agent(f"/usr/bin/python3 -IS /tmp/impostor.py {manner}")
        sandbox.commands.run(f"{script}; sleep 1000", user="root", timeout=0)

    path = f"/sandboxes/{sandbox.sandbox_id}"
    route = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": call("GET", path, 200)["envdAccessToken"]}
    if manner != "silence":
        with httpx.stream("GET", f"{os.environ['E2B_API_URL']}/envs", headers=route, timeout=300) as answer:
            assert answer.status_code == (502 if manner == "garbage" else 200)
    for method, action, body in [
        ("GET", "metrics", None),
        ("GET", "logs", None),
        ("POST", "pause", {"requireHealthyGuest": True}),
        ("POST", "snapshots", {"memory": False}),
    ]:
        answer = request(method, f"{path}/{action}", body)
        assert answer.status in (200, 409, 503) and len(answer.body) < 1 << 17, (action, answer.status, answer.body)
    post(sandbox, "snapshots", 201)
    post(sandbox, "pause", 204)
    assert "agent" in post(sandbox, "connect", 504 if manner == "silence" else 502, timeout=TIMEOUT)["message"]
    mark(sbx, manner)
    assert mark_of(sbx) == manner and server_kib() < before + (64 << 10)
    call("DELETE", path, 204)
    wait_until(lambda: vm_resources() <= parts)


def test_a_guest_writes_no_more_than_its_disk_holds(tracker: Tracker, busybox_image: str) -> None:
    sandbox = tracker.create(metadata={"aenv.image": busybox_image, "aenv.diskSizeMB": "64"})
    with pytest.raises(e2b.CommandExitException, match="No space left"):
        sandbox.commands.run("dd if=/dev/zero of=/large bs=1M conv=fsync", timeout=0)
    tops = f'"$AENV_HOME"/daemon/tops/{sandbox.sandbox_id}*'
    assert int(on_node("sh", "-c", f"du -cms {tops} | tail -n1 | cut -f1")) <= 66
