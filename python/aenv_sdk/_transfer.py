"""Copies files and folders as `docker cp` does: as root, with their modes, and without any program of the image."""

import asyncio
import contextlib
import os
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from e2b import AsyncSandbox
from e2b.exceptions import SandboxException

from ._process import INPUT_BYTES, Completed, Stream, complete, require_success, start_tool

UNPACK = 'mkdir -p -- "$1" && tar -x -o -C "$1"'
# What was there may be a link that a command has planted.
PLACE = """to=$1; case $to in */) mkdir -p -- "$to" ;; esac; [ ! -d "$to" ] || to=$to/$2
mkdir -p -- "$(dirname -- "$to")" && rm -f -- "$to" && cat >"$to" && chmod "$3" -- "$to" """


async def _feed(sandbox: AsyncSandbox, file: IO[bytes], script: str, *arguments: str) -> None:
    process = await start_tool(sandbox, script, *arguments, stdin=True)
    try:
        while part := await asyncio.to_thread(file.read, INPUT_BYTES):
            await process.write(part)
        await process.close_stdin()
    except SandboxException:
        # A script that has failed takes no more input, and says better why.
        with contextlib.suppress(SandboxException):
            await process.kill()
        done = await complete(process)
        if done.exit_code != 0 and not done.stderr:
            raise
    else:
        done = await complete(process)
    require_success(done)


async def upload_file(sandbox: AsyncSandbox, source: Path, target: str) -> None:
    """A `target` that is a folder gets the file under its own name."""
    with await asyncio.to_thread(source.open, "rb") as file:
        await _feed(sandbox, file, PLACE, target, source.name, f"{os.fstat(file.fileno()).st_mode & 0o7777:o}")


async def upload_folder(sandbox: AsyncSandbox, source: Path, target: str) -> None:
    """Adds the content of `source` to `target`."""

    def pack(file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for child in sorted(source.iterdir()):
                archive.add(child, child.name)
        file.seek(0)

    with tempfile.TemporaryFile() as file:
        await asyncio.to_thread(pack, file)
        await _feed(sandbox, file, UNPACK, target)


async def download_file(sandbox: AsyncSandbox, source: str, target: Path) -> None:
    async with await sandbox.files.read(source, format="stream", user="root") as chunks:
        target.parent.mkdir(parents=True, exist_ok=True)
        with await asyncio.to_thread(target.open, "wb") as file:
            async for chunk in chunks:
                file.write(chunk)


async def download_archive(sandbox: AsyncSandbox, source: str, file: IO[bytes]) -> None:
    """Writes a tar of a folder's content. The guest made it, so unpack it with a filter."""
    errors = bytearray()

    async def keep(stream: Stream, data: bytes) -> None:
        (file.write if stream == "stdout" else errors.extend)(data)

    exit_code = await (await start_tool(sandbox, 'tar -c -C "$1" .', source)).wait(keep)
    require_success(Completed("", errors.decode(errors="replace"), exit_code))
