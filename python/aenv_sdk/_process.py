"""A program in a sandbox, run as `docker exec` runs it. Its output arrives exactly once, however connections break.

E2B's own client cannot serve here: it adds a login shell, loses the signal that ended a program, and counts no bytes.
"""

import asyncio
import base64
import contextlib
import json
import struct
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import httpx
from e2b.exceptions import InvalidArgumentException, SandboxException, ServiceBusyException, TimeoutException
from e2b.sandbox.main import SandboxBase

from ._http import COMMANDS_PORT, agent, call, checked, without_none

Stream = Literal["stdout", "stderr"]
OnOutput = Callable[[Stream, bytes], Awaitable[None]]

# After a program's exit, Docker waits this long for its background jobs to close their output.
LINGER_MS = 2000
RETRY_SECONDS = 0.25
# The time for which the sandbox is paused does not count.
RECONNECT_SECONDS = 120
# The guest sends a keepalive every 90 s.
SILENCE_SECONDS = 200
ACKNOWLEDGE_BYTES = 2 << 20
INPUT_BYTES = 1 << 20
# The guest may have replaced its agent.
MAX_FRAME_BYTES = 4 << 20
FRAME_HEADER = struct.Struct(">BI")
END_OF_STREAM = 2
# The protocol names these signals, and gives the others by number.
SIGNALS = {"hangup": 1, "interrupt": 2, "quit": 3, "illegal instruction": 4, "aborted": 6, "bus error": 7}
SIGNALS |= {"floating point exception": 8, "killed": 9, "segmentation fault": 11, "broken pipe": 13}
SIGNALS |= {"alarm clock": 14, "terminated": 15}
# The agent's own programs, which every guest has.
TOOLS = ("/.aenv/busybox", "sh", "-c")
TOOLS_PATH = {"PATH": "/.aenv/applets"}


class _Cut(SandboxException):
    """The stream has ended before the program."""


class _TimedOut(SandboxException):
    pass


DISCONNECTS = (_Cut, httpx.TransportError, asyncio.TimeoutError, TimeoutException, ServiceBusyException)


@dataclass
class Completed:
    stdout: str
    stderr: str
    exit_code: int | None
    """A signal counts as 128 plus its number. It is `None` after a timeout."""


def bash(command: str) -> list[str]:
    return ["/bin/bash", "-c", command]


class Process:
    """Call `start`, and then `wait` once."""

    def __init__(self, sandbox: SandboxBase) -> None:
        self.pid = 0
        self._sandbox, self._agent = sandbox, agent(sandbox, COMMANDS_PORT)
        # After a rollback, the pid may belong to another process.
        self._tag = f"aenv-{uuid.uuid4()}"
        self._received = self._acknowledged = self._sent = 0
        self._deadline: float | None = None
        self._input, self._writing = "stdin", asyncio.Lock()
        self._events: AsyncGenerator[dict[str, Any], None]

    async def start(
        self,
        program: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> "Process":
        """`terminal` is a number of rows and columns. A timeout spares background jobs."""
        headers = {}
        if user is not None:
            headers["Authorization"] = "Basic " + base64.b64encode(f"{user}:".encode()).decode()
        if timeout:
            headers["Connect-Timeout-Ms"] = str(max(1, round(timeout * 1000)))
            self._deadline = time.monotonic() + timeout
        config = without_none(cmd=program[0], args=list(program[1:]), envs=dict(env or {}), cwd=cwd)
        message = {"process": config, "tag": self._tag, "stdin": stdin, "lingerMs": LINGER_MS}
        if terminal:
            self._input, message["pty"] = "pty", _size(*terminal)
        await self._open("Start", message, headers)
        return self

    async def wait(self, on_output: OnOutput) -> int | None:
        """Returns what `Completed.exit_code` is."""
        try:
            while "end" not in (event := await self._next()):
                for stream, text in event.get("data", {}).items():
                    data = base64.b64decode(text)
                    self._received += len(data)
                    await on_output("stderr" if stream == "stderr" else "stdout", data)
                await self._acknowledge(ACKNOWLEDGE_BYTES)
            # A connection can be used again only if its answer was read to the end.
            with contextlib.suppress(SandboxException, *DISCONNECTS):
                await asyncio.wait_for(anext(self._events), SILENCE_SECONDS)
        except _TimedOut:
            return None
        finally:
            await self._events.aclose()
        await self._acknowledge(ACKNOWLEDGE_BYTES // 32)
        end = event["end"]
        if end["exited"]:
            return int(end.get("exitCode", 0))
        name = end["status"].removeprefix("signal: ")
        signal = SIGNALS.get(name) or int(name.removeprefix("signal "))
        # Only the first stream is told of the timeout. A later one sees the kill.
        is_late = self._deadline is not None and time.monotonic() >= self._deadline
        return None if is_late and name == "killed" else 128 + signal

    async def write(self, data: bytes) -> None:
        async with self._writing:
            for at in range(0, len(data), INPUT_BYTES):
                part = data[at : at + INPUT_BYTES]
                await self._call("SendInput", self._sent, input={self._input: base64.b64encode(part).decode()})
                self._sent += len(part)

    async def resize(self, rows: int, columns: int) -> None:
        await self._call("Update", pty=_size(rows, columns))

    async def kill(self) -> None:
        await self._call("SendSignal", signal="SIGNAL_SIGKILL")

    async def _call(self, method: str, offset: int = 0, **fields: Any) -> None:
        """All these calls are safe to repeat."""

        async def attempt() -> None:
            body, headers = {"process": {"tag": self._tag}, **fields}, {"Aenv-Offset": str(offset)}
            await checked(await self._agent.post(f"/process.Process/{method}", json=body, headers=headers))

        try:
            await attempt()
        except DISCONNECTS:
            await self._retry(attempt)

    async def _acknowledge(self, at_least: int) -> None:
        """Lets the guest free the output that has arrived."""
        if self._received - self._acknowledged >= at_least:
            self._acknowledged = self._received
            with contextlib.suppress(SandboxException):
                await self._call("Acknowledge", self._received)

    async def _next(self) -> dict[str, Any]:
        while True:
            try:
                return await asyncio.wait_for(anext(self._events), SILENCE_SECONDS)
            except DISCONNECTS:
                await self._retry(lambda: self._open("Connect", {"process": {"tag": self._tag}}, {}))

    async def _retry(self, attempt: Callable[[], Awaitable[None]]) -> None:
        last_seen = time.monotonic()
        while True:
            try:
                # This comes first, because a request to the guest would resume a sandbox that resumes on traffic.
                info = await call(self._sandbox.connection_config, "GET", f"/sandboxes/{self._sandbox.sandbox_id}")
                if info["state"] != "paused":
                    return await attempt()
                last_seen = time.monotonic()
            except DISCONNECTS as error:
                if time.monotonic() - last_seen > RECONNECT_SECONDS:
                    raise SandboxException(f"the sandbox has not answered for two minutes: {error!r}") from error
            await asyncio.sleep(RETRY_SECONDS)

    async def _open(self, method: str, message: dict[str, Any], headers: dict[str, str]) -> None:
        self._events = self._stream(method, json.dumps(message).encode(), headers)
        self.pid = (await asyncio.wait_for(anext(self._events), SILENCE_SECONDS))["start"]["pid"]

    async def _stream(self, method: str, body: bytes, headers: dict[str, str]) -> AsyncGenerator[dict[str, Any], None]:
        """Yields the events of a Connect stream. A healthy one reports the exit before it ends."""
        headers = {**headers, "Content-Type": "application/connect+json", "Aenv-Offset": str(self._received)}
        content, buffer = FRAME_HEADER.pack(0, len(body)) + body, bytearray()
        request = self._agent.stream(
            "POST", f"/process.Process/{method}", content=content, headers=headers, timeout=None
        )
        async with request as response:
            async for chunk in (await checked(response)).aiter_bytes():
                buffer += chunk
                while frame := _take_frame(buffer):
                    flags, message = frame
                    if not flags & END_OF_STREAM:
                        yield message["event"]
                    elif error := message.get("error"):
                        raise ERRORS.get(error["code"], SandboxException)(error["message"])
        raise _Cut("the connection ended before the program did")


ERRORS = {"unavailable": _Cut, "deadline_exceeded": _TimedOut, "invalid_argument": InvalidArgumentException}


def _take_frame(buffer: bytearray) -> tuple[int, dict[str, Any]] | None:
    if len(buffer) < FRAME_HEADER.size:
        return None
    flags, length = FRAME_HEADER.unpack_from(buffer)
    if length > MAX_FRAME_BYTES:
        raise SandboxException("the guest sent a message that no agent would")
    if len(buffer) < (end := FRAME_HEADER.size + length):
        return None
    message = json.loads(buffer[FRAME_HEADER.size : end])
    del buffer[:end]
    return flags, message


def _size(rows: int, columns: int) -> dict[str, Any]:
    return {"size": {"rows": rows, "cols": columns}}


async def complete(process: Process, on_output: OnOutput | None = None) -> Completed:
    output: dict[Stream, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}

    async def keep(stream: Stream, data: bytes) -> None:
        output[stream] += data
        if on_output:
            await on_output(stream, data)

    exit_code = await process.wait(keep)
    return Completed(output["stdout"].decode(errors="replace"), output["stderr"].decode(errors="replace"), exit_code)


async def start_tool(sandbox: SandboxBase, script: str, *arguments: str) -> Process:
    """Runs a script of the agent's own programs as root."""
    program = [*TOOLS, script, "sh", *arguments]
    return await Process(sandbox).start(program, cwd="/", env=TOOLS_PATH, user=0)


async def run_tool(sandbox: SandboxBase, script: str, *arguments: str) -> None:
    require_success(await complete(await start_tool(sandbox, script, *arguments)))


def require_success(done: Completed) -> None:
    if done.exit_code != 0:
        raise SandboxException(done.stderr.strip())
