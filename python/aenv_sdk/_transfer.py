"""Copies files and folders as `docker cp` does: as root, with their modes, and without any program of the image."""

import asyncio
import os
import tarfile
import tempfile
import uuid
from pathlib import Path
from typing import IO

from e2b import AsyncSandbox

from ._process import Completed, Stream, require_success, run_tool, start_tool

UNPACK = 'mkdir -p -- "$2" && tar -x -o -f "$1" -C "$2"'
# This replaces what was there, which may be a link that a command has planted.
PLACE = """to=$2; case $to in */) mkdir -p -- "$to" ;; esac; [ ! -d "$to" ] || to=$to/$3
mkdir -p -- "$(dirname -- "$to")" && chmod "$4" "$1" && mv -f -T -- "$1" "$to" """


async def _upload(sandbox: AsyncSandbox, file: IO[bytes], script: str, *arguments: str) -> None:
    """The script gets the uploaded file before its other arguments. Only root can change that file meanwhile."""
    uploaded = f"/.aenv-upload-{uuid.uuid4()}"
    await sandbox.files.write(uploaded, file, user="root", request_timeout=0)
    await run_tool(sandbox, f'{script}; status=$?; rm -f "$1"; exit $status', uploaded, *arguments)


async def upload_file(sandbox: AsyncSandbox, source: Path, target: str) -> None:
    """A `target` that is a folder gets the file under its own name."""
    with await asyncio.to_thread(source.open, "rb") as file:
        await _upload(sandbox, file, PLACE, target, source.name, f"{os.fstat(file.fileno()).st_mode & 0o7777:o}")


async def upload_folder(sandbox: AsyncSandbox, source: Path, target: str) -> None:
    """Adds the content of `source` to `target`."""

    def pack(file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for child in sorted(source.iterdir()):
                archive.add(child, child.name)
        file.seek(0)

    with tempfile.TemporaryFile() as file:
        await asyncio.to_thread(pack, file)
        await _upload(sandbox, file, UNPACK, target)


async def download_file(sandbox: AsyncSandbox, source: str, target: Path) -> None:
    async with await sandbox.files.read(source, format="stream", user="root", request_timeout=0) as chunks:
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
