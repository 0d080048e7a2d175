"""A burst of rewards in the manner of open-r1 and an episode of smolagents, beside bad neighbours."""

import asyncio
import statistics
import time
from typing import Any

import pytest
from e2b_code_interpreter import AsyncSandbox
from neighbours import neighbours
from scenario import AMPLE, count
from smolagents import ChatMessage, CodeAgent, LogLevel, MessageRole, Model

pytestmark = pytest.mark.anyio

# open-r1 runs 20 at once, which two emulating cores cannot finish in its 30 s.
RUNS, AT_ONCE, SECONDS = count("RUNS", 4, 256), count("AT_ONCE", 2, 4), count("RUN_SECONDS", AMPLE, 30)
CASES = 2
# A completion's reward is the share of the cases for which a process that runs it prints the right answer.
GRADER = """
import subprocess

def passes(case):
    done = subprocess.run(["python3", "-c", {completion!r}], input=str(case), text=True, capture_output=True)
    return done.returncode == 0 and done.stdout.strip() == str(case * {factor})

sum(map(passes, range(1, {cases} + 1))) / {cases}
"""


@pytest.mark.usefixtures("authority")
async def test_every_reward_is_right_and_no_stream_drops(capsys: pytest.CaptureFixture[str]) -> None:
    permits, times = asyncio.Semaphore(AT_ONCE), []

    async def reward(number: int) -> float:
        completion = f"n = int(input()); assert n <= {number % (CASES + 1)}; print(n * {number})"
        async with permits:
            start = time.monotonic()
            sandbox = await AsyncSandbox.create(timeout=SECONDS, request_timeout=SECONDS - 2)
            try:
                code = GRADER.format(completion=completion, factor=number, cases=CASES)
                return float((await sandbox.run_code(code, language="python")).text)
            finally:
                await sandbox.kill()
                times.append(time.monotonic() - start)

    async with neighbours():
        rewards = await asyncio.gather(*map(reward, range(RUNS)), return_exceptions=True)
        await asyncio.to_thread(check_an_episode)
    with capsys.disabled():
        print(f"\n{RUNS} runs, {AT_ONCE} at once: median {statistics.median(times):.1f} s, most {max(times):.1f} s")
    assert rewards == [number % (CASES + 1) / CASES for number in range(RUNS)]


class Scripted(Model):  # type: ignore[misc]
    def __init__(self, *steps: str) -> None:
        super().__init__(model_id="scripted")
        self._steps = iter(steps)

    def generate(self, *_: Any, **__: Any) -> ChatMessage:
        return ChatMessage(MessageRole.ASSISTANT, f"Thought: next.\n<code>\n{next(self._steps)}\n</code>")


def check_an_episode() -> None:
    """It keeps its state past an error, and its answer comes back whole."""
    model = Scripted(
        "words = [f'{word}{n}' for n in range(20_000)]\nprint(len(words))",
        "words[20_000]",
        "final_answer({'words': words})",
    )
    options = {"executor_type": "e2b", "executor_kwargs": {"timeout": AMPLE}, "verbosity_level": LogLevel.OFF}
    with CodeAgent(tools=[], model=model, max_steps=3, **options) as agent:
        answer = agent.run("List the words.", additional_args={"word": "größe'\n"})
    _, printed, failed, _ = agent.memory.steps
    assert "20000" in printed.observations and "IndexError" in str(failed.error)
    assert answer == {"words": [f"größe'\n{n}" for n in range(20_000)]}
