"""A shell that keeps its folder, variables and jobs between steps. It is a bash context of the guest's interpreter."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote

import httpx
from e2b.exceptions import InvalidArgumentException, SandboxException
from e2b.sandbox.main import SandboxBase
from typing_extensions import Self

from ._blocking import blocking
from ._http import INTERPRETER_PORT, agent, checked, without_none

# A step such as `yes` must not fill the trainer's memory.
MAX_OUTPUT_CHARS = 16 << 20


@dataclass(frozen=True)
class StepResult:
    stdout: str
    stderr: str
    exit_code: int | None
    """It is `None` if the step timed out, or ended the shell. `stderr` then says if the shell's state is lost."""
    timed_out: bool
    truncated: bool
    """Whether the step printed more than `max_output` characters, of which the result has the first."""


class _Step:
    """What a step has printed so far."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.output: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self.error: dict[str, str] | None = None

    def add(self, stream: str, text: str) -> None:
        if self.room > 0:
            self.output[stream].append(text[: self.room])
        self.room -= len(text)

    def result(self, timed_out: bool) -> StepResult:
        exit_code = None
        if self.error is None:
            exit_code = 0
        elif self.error["name"] == "ExitStatus":
            exit_code = int(self.error["value"])
        elif self.error["name"] == "KernelDied":
            self.output["stderr"].append(f"aenv: {self.error['value']}\n")
        else:
            raise SandboxException(self.error["value"])
        stdout, stderr = ("".join(parts) for parts in self.output.values())
        return StepResult(stdout, stderr, None if timed_out else exit_code, timed_out, self.room < 0)


class _Context:
    def __init__(self, sandbox: SandboxBase, id: str) -> None:
        self.id = id
        """With this id, `shell` opens the same shell after a pause or a rollback, or its copy in a fork's child."""
        self._agent = agent(sandbox, INTERPRETER_PORT)


async def _execute(shell: _Context, step: _Step, code: str, envs: Mapping[str, str] | None = None) -> None:
    body = without_none(code=code, context_id=shell.id, env_vars=envs and dict(envs))
    try:
        async with shell._agent.stream("POST", "/execute", json=body, timeout=None) as response:
            # Only a newline ends a line. httpx's own splitter also takes characters that JSON leaves unescaped.
            pending = b""
            async for chunk in (await checked(response)).aiter_bytes():
                *lines, pending = (pending + chunk).split(b"\n")
                for event in map(json.loads, lines):
                    if event["type"] in step.output:
                        step.add(event["type"], event["text"])
                    elif event["type"] == "error":
                        step.error = event
                    elif event["type"] == "end_of_execution":
                        return
    except httpx.TransportError as error:
        raise SandboxException(step.error["value"] if step.error else f"the step was cut off: {error!r}") from error
    raise SandboxException(step.error["value"] if step.error else "the step was cut off")


async def _run(
    shell: _Context,
    command: str,
    timeout: float | None = 60,
    envs: Mapping[str, str] | None = None,
    max_output: int = MAX_OUTPUT_CHARS,
) -> StepResult:
    """Runs one step. At its `timeout`, the step is interrupted as by Ctrl-C. `envs` hold for this step only."""
    step = _Step(max_output)
    try:
        await asyncio.wait_for(_execute(shell, step, command, envs), timeout or None)
    except asyncio.TimeoutError:
        # Hanging up has interrupted it. This waits for its end, so that the wait takes no time from the next step.
        after = _Step(MAX_OUTPUT_CHARS)
        await _execute(shell, after, "")
        step.output["stderr"] += after.output["stderr"]
        return step.result(timed_out=True)
    return step.result(timed_out=False)


async def _close(shell: _Context) -> None:
    """Ends the shell and its jobs."""
    response = await shell._agent.delete(f"/contexts/{quote(shell.id, safe='')}")
    if response.status_code not in (httpx.codes.NOT_FOUND, httpx.codes.BAD_GATEWAY):
        await checked(response)


class Shell(_Context):
    run = blocking(_run)
    close = blocking(_close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncShell(_Context):
    run = _run
    close = _close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _start(sandbox: SandboxBase, id: str | None, user: str | None, cwd: str | None) -> str:
    if id is not None:
        if user or cwd:
            raise InvalidArgumentException("a shell that is opened by its id keeps its user and cwd; leave them out")
        return id
    body = without_none(language="bash", user=user or "", cwd=cwd)
    response = await checked(await agent(sandbox, INTERPRETER_PORT).post("/contexts", json=body))
    return str(response.json()["id"])


async def open_blocking(
    sandbox: SandboxBase, *, user: str | None = None, cwd: str | None = None, id: str | None = None
) -> Shell:
    """Starts a shell as a command would start, or opens the one with that `id`."""
    return Shell(sandbox, await _start(sandbox, id, user, cwd))


async def open_async(
    sandbox: SandboxBase, *, user: str | None = None, cwd: str | None = None, id: str | None = None
) -> AsyncShell:
    """Starts a shell as a command would start, or opens the one with that `id`."""
    return AsyncShell(sandbox, await _start(sandbox, id, user, cwd))
