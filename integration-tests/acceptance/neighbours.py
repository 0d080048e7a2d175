"""Other workloads that run during a burst of rewards: idle streams, a WebSocket, and guests that exhaust resources."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from e2b import AsyncSandbox, CommandExitException, NotEnoughSpaceException, RateLimitException, Sandbox
from scenario import AMPLE, count
from serving import serve, websocket

QUIET, QUIET_SECONDS = count("QUIET", 8, 200), count("QUIET_SECONDS", 0, 300)
# Writing a whole disk would take the emulator many minutes.
NEARLY_FILL = "fallocate -l $(($(df -B1 --output=avail / | tail -1) - (32 << 20))) filler"


@asynccontextmanager
async def quiet_commands() -> AsyncIterator[None]:
    """The streams share one TLS connection. The test cuts the stream of the first one."""
    url = os.environ["E2B_SANDBOX_URL"].replace("http:", "https:")
    async with await AsyncSandbox.create(timeout=2 * AMPLE, sandbox_url=url, request_timeout=AMPLE) as sandbox:
        options = {"background": True, "stdin": True, "timeout": 0}
        cut, *kept = await asyncio.gather(
            sandbox.commands.run("read -r word; echo $word; exit 7", **options),
            *(sandbox.commands.run(f"read -r word; echo $word {n}", **options) for n in range(QUIET)),
        )
        await cut.disconnect()
        waiting = asyncio.create_task(asyncio.sleep(QUIET_SECONDS))
        yield
        await waiting
        await asyncio.gather(*(sandbox.commands.send_stdin(one.pid, "go\n") for one in (cut, *kept)))
        assert [(await one.wait()).stdout for one in kept] == [f"go {n}\n" for n in range(QUIET)]
        with pytest.raises(CommandExitException) as ended:
            await (await sandbox.commands.connect(cut.pid, timeout=0)).wait()
        assert (ended.value.exit_code, ended.value.stdout) == (7, "go\n")


@asynccontextmanager
async def echoing() -> AsyncIterator[None]:
    with Sandbox.create(timeout=2 * AMPLE) as sandbox:
        serve(sandbox, "0.0.0.0", 8000)
        with websocket(sandbox, 8000) as socket:

            async def echo() -> None:
                for word in map(str, itertools.count()):
                    socket.send(word)
                    assert await asyncio.to_thread(socket.recv) == word
                    if over.is_set():
                        return
                    await asyncio.sleep(1)

            over = asyncio.Event()
            echoes = asyncio.create_task(echo())
            try:
                yield
            finally:
                over.set()
                await echoes


@asynccontextmanager
async def exhausting() -> AsyncIterator[None]:
    with (
        Sandbox.create(timeout=2 * AMPLE) as memory,
        Sandbox.create(timeout=2 * AMPLE) as disk,
        Sandbox.create(timeout=2 * AMPLE) as output,
    ):
        eating = memory.commands.run("tail /dev/zero", background=True, timeout=0)
        filling = disk.commands.run(f"{NEARLY_FILL}; sudo cp /dev/zero rest", background=True, timeout=0)
        printing = output.commands.run(f"{NEARLY_FILL}; yes", background=True, timeout=0)
        yield

        def check() -> None:
            with pytest.raises(CommandExitException) as killed:
                eating.wait()
            assert "out of memory" in killed.value.error
            with pytest.raises(CommandExitException, match="No space left"):
                filling.wait()
            with pytest.raises(NotEnoughSpaceException):
                disk.files.write("more", bytes(64 << 20))
            with pytest.raises(RateLimitException, match="output is lost"):
                printing.wait()
            assert printing.kill()
            for sandbox in (memory, disk, output):
                assert sandbox.commands.run("echo alive").stdout == "alive\n"
                assert sandbox.kill()

        await asyncio.to_thread(check)


@asynccontextmanager
async def neighbours() -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        for neighbour in (quiet_commands, echoing, exhausting):
            await stack.enter_async_context(neighbour())
        yield
