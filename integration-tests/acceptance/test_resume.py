"""OpenAI's Agents SDK keeps a workspace and a process through pauses, timeouts, a restart of the node and a snapshot."""

import io
import time
from pathlib import Path
from typing import Any

import pytest
from agents import RunConfig, Runner
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions, E2BSandboxTimeouts
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.testing import ScriptedModel, assistant_message, function_call
from raw import request
from scenario import AMPLE, count, restart_node
from waiting import wait_until

pytestmark = pytest.mark.anyio

PAUSES, TIMEOUTS = count("PAUSES", 3, 20), count("TIMEOUTS", 1, 5)
# The count is only in this process's memory. Each question adds one to it, and to the file.
COUNTER = "n=0; while read -r _ </tmp/ask; do echo $((n += 1)) >>/workspace/counts; echo $n >/tmp/answer; done"
ASK = "echo >/tmp/ask; cat /tmp/answer"


async def new_session(**options: Any) -> Any:
    # The defaults allow a command 10 s, which is for guests that are not emulated.
    timeouts = E2BSandboxTimeouts(keepalive_s=AMPLE, fast_op_s=AMPLE, snapshot_tar_s=AMPLE)
    session = await E2BSandboxClient().create(
        options=E2BSandboxClientOptions("e2b", timeout=AMPLE, timeouts=timeouts, **options)
    )
    await session.start()
    return session


async def run(session: Any, script: str) -> str:
    done = await session.exec("bash", "-c", script, shell=False)
    assert done.ok(), done.stderr
    return str(done.stdout.decode().strip())


async def start_counter(session: Any) -> None:
    await run(session, f"mkfifo /tmp/ask /tmp/answer; setsid bash -c '{COUNTER}' </dev/null &>/dev/null &")


async def counts(session: Any) -> list[int]:
    return [int(line) for line in (await session.read(Path("counts"))).read().split()]


def state_of(sandbox: str) -> str:
    return str(request("GET", f"/sandboxes/{sandbox}").json()["state"])


async def test_a_counter_survives_pauses_timeouts_and_a_restart() -> None:
    client, session = E2BSandboxClient(), await new_session(pause_on_exit=True)
    sandbox = session.state.sandbox_id
    await start_counter(session)
    for turn in range(1, PAUSES + 1):
        assert await run(session, ASK) == str(turn)
        if turn <= TIMEOUTS:
            # The next command resumes it.
            assert request("POST", f"/sandboxes/{sandbox}/timeout", {"timeout": 1}).status == 204
            wait_until(lambda: state_of(sandbox) == "paused")
        else:
            await session.aclose()
            assert state_of(sandbox) == "paused"
            if turn == PAUSES:
                restart_node()
            session = await client.resume(client.deserialize_session_state(session.state.model_dump(mode="json")))
            await session.start()
        # Where the framework cannot connect, it makes a new sandbox without a word.
        assert session.state.sandbox_id == sandbox
        before, clock, after = time.time(), float(await run(session, "echo $EPOCHREALTIME")), time.time()
        assert before - 1 < clock < after + 1
        assert await counts(session) == list(range(1, turn + 1))
    assert await run(session, ASK) == str(PAUSES + 1)
    session.state.pause_on_exit = False
    await session.aclose()


async def test_a_snapshot_brings_back_the_process_and_the_file() -> None:
    session = await new_session(workspace_persistence="snapshot")
    first = session.state.sandbox_id
    await start_counter(session)
    assert await run(session, ASK) == "1"
    saved = await session.persist_workspace()
    assert await run(session, ASK) == "2"
    await session.hydrate_workspace(saved)
    assert session.state.sandbox_id != first
    assert await counts(session) == [1]
    assert await run(session, ASK) == "2"
    await session.shutdown()


async def test_an_agent_works_in_a_workspace_that_travels_as_a_tar() -> None:
    first, second = await new_session(), await new_session()
    await first.write(Path("question"), io.BytesIO(b"6 * 7"))
    # The framework types this into a shell, and reads until that ends.
    on_terminal = "tty; echo answer=$(cat answer); kill -HUP $PPID"
    model = ScriptedModel(
        [
            [function_call("exec_command", {"cmd": command, "tty": tty, "yield_time_ms": 30_000}, call_id=str(tty))]
            for tty, command in [(False, "echo $(($(cat question))) >answer"), (True, on_terminal)]
        ]
        + [[assistant_message("done")]]
    )
    agent = SandboxAgent(name="stub", model=model, capabilities=[Shell()])
    config = RunConfig(sandbox=SandboxRunConfig(session=first), tracing_disabled=True)
    result = await Runner.run(agent, "Answer the question.", run_config=config)
    piped, screen = (item.output for item in result.new_items if item.type == "tool_call_output_item")
    assert "exited with code 0" in piped
    assert all(part in screen for part in ("/dev/pts/", "answer=42", "exited with code")), screen

    await second.hydrate_workspace(await first.persist_workspace())
    assert await run(second, "cat answer") == "42"
    for session in (first, second):
        await session.aclose()
