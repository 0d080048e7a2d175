"""Builds a template from a Dockerfile or an image. The node reads the Dockerfile, as it does for `aenv build`."""

import asyncio
import hashlib
import json
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import httpx
from e2b import ConnectionConfig
from e2b.api.client_async import get_transport
from e2b.exceptions import BuildException, InvalidArgumentException

from ._blocking import blocking
from ._context import BLOCK_BYTES, Context, sha256_of
from ._http import call, checked, without_none
from .sandbox import Registry

# The time between two polls grows, so that a build whose steps are cached returns at once.
FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.01, 0.5
LOG_PAGE = 100


@dataclass(frozen=True)
class Dockerfile:
    context: str | os.PathLike[str]
    file: str | os.PathLike[str] | None = None
    """The default is the context's `Dockerfile`."""
    target: str | None = None
    build_args: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    registries: Mapping[str, Registry] = field(default_factory=dict, repr=False)
    """The credentials for its images, by the host of their registry."""

    def _path(self) -> Path:
        return Path(self.file or Path(self.context, "Dockerfile"))

    def _read(self) -> tuple[str, Context]:
        return self._path().read_text("utf-8-sig"), Context(Path(self.context), self._path())

    def fingerprint(self) -> str:
        """Returns a hash of all that the build depends on, apart from its images, downloads and secrets."""
        text, context = self._read()
        parts = (text, context.fingerprint(), self.target, sorted(self.build_args.items()))
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def _pack(self, file: IO[bytes]) -> dict[str, Any]:
        text, context = self._read()
        context.pack(file)
        return without_none(
            text=text,
            context=sha256_of(file),
            # The context is filtered already.
            ignore="",
            target=self.target,
            buildArgs=dict(self.build_args),
            secrets=dict(self.secrets),
            imageRegistries={host: dict(login) for host, login in self.registries.items()},
        )


async def async_build(
    source: Dockerfile | str,
    name: str,
    *,
    registry: Registry | None = None,
    cpu_count: int | None = None,
    memory_mb: int | None = None,
    disk_mb: int | None = None,
    min_free_disk_mb: int | None = None,
    entrypoint: bool = True,
    skip_cache: bool = False,
    on_log: Callable[[str], object] | None = None,
    **connection: Any,
) -> None:
    """Builds the template `name`, and returns when it is ready. A `source` that is a string names an image.

    `registry` has that image's credentials, and `connection` takes E2B's settings, such as `api_key`.
    """
    config = ConnectionConfig(**connection)
    recipe = without_none(entrypoint=entrypoint, force=skip_cache, fromImageRegistry=registry and dict(registry))
    with tempfile.TemporaryFile() as file:
        if isinstance(source, str):
            recipe["fromImage"] = source
        else:
            recipe["fromDockerfile"] = await asyncio.to_thread(source._pack, file)
        sizes = without_none(cpuCount=cpu_count, memoryMB=memory_mb, diskSizeMB=disk_mb, minFreeDiskMb=min_free_disk_mb)
        reserved = await call(config, "POST", "/v3/templates", json={"name": name, **sizes})
        template = f"/templates/{reserved['templateID']}"
        if not isinstance(source, str):
            link = await call(config, "GET", f"{template}/files/{recipe['fromDockerfile']['context']}")
            if not link["present"]:
                await _upload(config, link["url"], file)
    path = f"{template}/builds/{reserved['buildID']}"
    try:
        await call(config, "POST", f"/v2{path}", json=recipe)
    except InvalidArgumentException as error:
        raise BuildException(str(error)) from error
    await _follow(config, path, on_log)


build = blocking(async_build)


async def _upload(config: ConnectionConfig, url: str, file: IO[bytes]) -> None:
    async def blocks() -> AsyncIterator[bytes]:
        file.seek(0)
        while block := await asyncio.to_thread(file.read, BLOCK_BYTES):
            yield block

    headers = {"Content-Length": str(file.seek(0, os.SEEK_END))}
    client = httpx.AsyncClient(transport=get_transport(config), timeout=None)
    await checked(await client.put(url, content=blocks(), headers=headers))


async def _follow(config: ConnectionConfig, path: str, on_log: Callable[[str], object] | None) -> None:
    offset, pause = 0, FIRST_POLL_SECONDS
    while True:
        status = await call(config, "GET", f"{path}/status", params={"logsOffset": offset, "limit": LOG_PAGE})
        entries = status["logEntries"]
        offset += len(entries)
        if on_log:
            for entry in entries:
                on_log(entry["message"])
        if len(entries) == LOG_PAGE:
            continue
        if status["status"] == "error":
            raise BuildException(status["reason"]["message"])
        if status["status"] == "ready":
            return
        await asyncio.sleep(pause)
        pause = min(1.2 * pause, LAST_POLL_SECONDS)
