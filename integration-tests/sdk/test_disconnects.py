"""What a client is told when its sandbox goes away during a request, and what an unauthorized client is not."""

import json
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import e2b
import e2b_code_interpreter
import pytest
import raw
from raw import request
from serving import route
from states import TIMEOUT, Tracker, detail, is_gone, roll_back
from teams import Team, admitted
from waiting import wait_until

pytestmark = pytest.mark.machine_only
E2B_PHRASE = "sandbox was killed or reached its end of life"


def error_of(sandbox: e2b.Sandbox, cut: Callable[[], object], kind: type[Exception]) -> str:
    command = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    cut()
    with pytest.raises(kind) as raised:
        command.wait()
    return str(raised.value)


def test_a_commands_error_says_what_became_of_its_sandbox(tracker: Tracker) -> None:
    sandbox, gone = tracker.create(), e2b.SandboxNotRunningException
    snapshot = sandbox.create_snapshot().snapshot_id
    paused = error_of(sandbox, sandbox.pause, gone)
    assert "was paused" in paused and "command lives on" in paused
    assert len(sandbox.connect().commands.list()) == 1
    rolled_back = error_of(sandbox, lambda: roll_back(sandbox, snapshot), e2b.TimeoutException)
    assert "was rolled back" in rolled_back
    expired = error_of(sandbox, lambda: sandbox.set_timeout(0), gone)
    assert "timeout expired" in expired

    sandbox = tracker.create()
    dropped = error_of(sandbox, lambda: sandbox.pause(mode="filesystem"), gone)
    assert "without its memory" in dropped and "lives on" not in dropped
    sandbox = tracker.create()
    killed = error_of(sandbox, sandbox.kill, gone)
    assert "a client killed it" in killed and E2B_PHRASE in killed
    assert not any(E2B_PHRASE in other for other in (paused, rolled_back, expired, dropped))


def test_a_stream_that_is_cut_in_full_flow_ends_with_whole_frames_and_the_cause(tracker: Tracker) -> None:
    sandbox, connection = tracker.create(), raw.connect()
    start = json.dumps({"process": {"cmd": "/usr/bin/yes"}}).encode()
    headers = {**route(sandbox, 49983), "X-Access-Token": detail(sandbox)["envdAccessToken"]}
    headers["Content-Type"] = "application/connect+json"
    connection.request("POST", "/process.Process/Start", struct.pack(">BI", 0, len(start)) + start, headers)
    response = connection.getresponse()
    body, position, frames = response.read(1 << 20), 0, []
    sandbox.pause()
    body += response.read()
    while position < len(body):
        flags, length = struct.unpack_from(">BI", body, position)
        position += 5 + length
        frames.append((flags, json.loads(body[position - length : position])))
    *output, (flags, end) = frames
    assert {flags for flags, _ in output} == {0}
    assert (flags, end["error"]["code"], end["metadata"]) == (2, "unavailable", {"aenv-cut": ["paused"]})


def test_a_request_that_a_rollback_cuts_says_so(tracker: Tracker) -> None:
    sandbox = tracker.create()
    snapshot = sandbox.create_snapshot().snapshot_id
    silent = (
        "import socket; s = socket.create_server(('', 3000)); open('up', 'w'); c = s.accept(); open('in', 'w'); input()"
    )
    sandbox.commands.run(f'python3 -IS -c "{silent}"', background=True, stdin=True, timeout=0)
    wait_until(lambda: sandbox.files.exists("up"))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(request, "GET", "/", headers=route(sandbox, 3000))
        wait_until(lambda: sandbox.files.exists("in"))
        roll_back(sandbox, snapshot)
    assert waiting.result().status == 502 and "was rolled back" in waiting.result().json()["message"]


def test_a_cell_that_is_cut_raises_and_its_error_handler_hears_why(tracker: Tracker) -> None:
    sandbox, errors = tracker.create(sdk=e2b_code_interpreter.Sandbox), []
    with pytest.raises(e2b.TimeoutException):
        code = "import time; print('began', flush=True); time.sleep(10000)"
        sandbox.run_code(code, timeout=600, on_stdout=lambda _: sandbox.pause(), on_error=errors.append)
    assert [("was paused" in error.value) for error in errors] == [True]


def test_only_a_key_or_the_token_learns_why_a_sandbox_failed() -> None:
    own, other = Team(), Team()
    with admitted(own, other):
        sandbox = own.sdk.Sandbox.create(timeout=TIMEOUT)
        token, public = detail(sandbox)["envdAccessToken"], route(sandbox, 3000)
        with pytest.raises(e2b.SandboxNotRunningException, match=r"(?s)it failed.*swordfish"):
            sandbox.commands.run("echo swordfish >/dev/console; sleep 1; echo c >/proc/sysrq-trigger", user="root")
        assert is_gone(sandbox)
        for shown in ({}, {"X-Access-Token": "wrong"}, {"X-Access-Token": ""}, {"X-API-Key": other.key}):
            answer = request("GET", "/", headers=public | shown)
            assert (answer.status, answer.json()["message"]) == (502, "The sandbox was not found")
        for shown in ({"X-Access-Token": token}, {"X-API-Key": own.key}):
            assert "swordfish" in request("GET", "/", headers=public | shown).json()["message"]
