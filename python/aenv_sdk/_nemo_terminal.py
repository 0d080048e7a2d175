"""NeMo Gym's terminal session, on a terminal or on pipes."""

import asyncio
import contextlib
import re
import uuid
from collections.abc import AsyncIterator

from e2b.exceptions import InvalidArgumentException, NotFoundException
from e2b.sandbox.main import SandboxBase
from nemo_gym.sandbox.providers.base import SandboxPtyError, SandboxPtySpec
from typing_extensions import Self

from ._process import Process, Stream, bash, run_tool


class Terminal:
    def __init__(self, sandbox: SandboxBase, process: Process, is_pty: bool) -> None:
        self.session_id, self.closed = str(process.pid), False
        self.mode: str | None = "pty" if is_pty else "pipe"
        self._sandbox, self._process = sandbox, process
        # An empty chunk marks the end.
        self._chunks: dict[Stream, asyncio.Queue[bytes]] = {"stdout": asyncio.Queue(), "stderr": asyncio.Queue()}
        self._exit = asyncio.create_task(process.wait(lambda stream, data: self._chunks[stream].put(data)))
        self._exit.add_done_callback(self._mark_end)

    @classmethod
    async def open(cls, sandbox: SandboxBase, spec: SandboxPtySpec) -> "Terminal":
        program = ["/bin/bash"] if spec.command is None else bash(spec.command)
        env = {"TERM": "xterm-256color", **(spec.env or {})} if spec.pty else spec.env
        size = (spec.rows, spec.cols) if spec.pty else None
        try:
            process = await Process(sandbox).start(
                program, cwd=spec.cwd, env=env, user=spec.user, stdin=True, terminal=size
            )
        except InvalidArgumentException as error:
            raise ValueError(str(error)) from error
        return cls(sandbox, process, spec.pty)

    def _mark_end(self, _: object) -> None:
        for chunks in self._chunks.values():
            chunks.put_nowait(b"")

    def _exit_code(self) -> int:
        if self._exit.cancelled():
            raise SandboxPtyError("the session is closed")
        if error := self._exit.exception():
            raise SandboxPtyError(str(error)) from error
        return self._exit.result() or 0

    async def _read(self, stream: Stream, timeout_s: float | None) -> bytes:
        chunk = await asyncio.wait_for(self._chunks[stream].get(), timeout_s)
        if not chunk:
            self._chunks[stream].put_nowait(chunk)
            self._exit_code()
        return chunk

    async def read(self, *, timeout_s: float | None = None) -> bytes:
        return await self._read("stdout", timeout_s)

    async def read_stderr(self, *, timeout_s: float | None = None) -> bytes:
        return await self._read("stderr", timeout_s)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self.read():
            yield chunk

    async def write(self, data: bytes) -> None:
        await self._process.write(data)

    async def resize(self, rows: int, cols: int) -> None:
        if self.mode == "pty":
            await self._process.resize(rows, cols)

    async def send_signal(self, signal: str) -> None:
        await run_tool(self._sandbox, 'kill -s "$1" "-$2"', signal.removeprefix("SIG"), self.session_id)

    async def wait_exit(self, *, timeout_s: float | None = None) -> int:
        if not (await asyncio.wait([self._exit], timeout=timeout_s))[0]:
            raise TimeoutError(f"the session still runs after {timeout_s} s")
        return self._exit_code()

    async def run_detached(self, command: str, *, poll_interval_s: float = 15.0) -> tuple[bytes, int | None]:
        """Nothing needs to be polled, because the session's stream survives broken connections."""
        mark, output = uuid.uuid4().hex, bytearray()
        # The marks are typed in two parts, so that the terminal's echo does not match.
        typed = f"'{mark[:8]}''{mark[8:]}'"
        await self.write(f"{{ echo {typed}\n{command}\necho {typed}:$?\n}} </dev/null 2>&1\n".encode())
        end = re.compile(rf"{mark}:(\d+)\r?\n".encode())
        found, searched = None, 0
        while not found and (chunk := await self.read()):
            output += chunk
            found, searched = end.search(output, searched), max(0, len(output) - 2 * len(mark))
        printed = bytes(output[: found.start()] if found else output).partition(mark.encode())[2].partition(b"\n")[2]
        return printed, int(found[1]) if found else None

    async def close(self) -> None:
        if not self.closed and not self._exit.done():
            with contextlib.suppress(NotFoundException):
                await self._process.kill()
            self._exit.cancel()
        self.closed = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
