"""A sandbox provider for NeMo Gym, which finds it under the name `aenv`."""

import asyncio
import math
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import e2b
import httpx
from e2b.exceptions import InvalidArgumentException, NotFoundException, SandboxException
from nemo_gym.sandbox.providers.base import (
    SandboxCreateError,
    SandboxEndpoint,
    SandboxExecResult,
    SandboxHandle,
    SandboxPtySpec,
    SandboxSpec,
    SandboxStatus,
)

from . import _transfer
from ._http import route, when_there_is_room
from ._nemo_terminal import Terminal
from ._process import Process, bash, complete, require_success, run_tool
from .sandbox import AsyncSandbox, Drive

TEMPLATE_SCHEME = "template://"
PROVIDER_OPTIONS = {"allow_internet_access", "drives", "entrypoint", "network", "registry", "volume_mounts"}
IN_BACKGROUND = 'type -- "$1" >/dev/null || exit; "$@" </dev/null &>/dev/null &'
# NeMo Gym's code for a command that has no exit code.
NO_EXIT_CODE = 125


@dataclass
class _State:
    sandbox: AsyncSandbox
    workdir: str | None


class AenvProvider:
    name = "aenv"

    def __init__(self, ttl_s: float = 3600, ready_timeout_s: float = 900, **connection: Any) -> None:
        """The two times are defaults for a spec. `connection` takes E2B's settings, such as `api_url` and `api_key`."""
        # This refuses a setting that does not exist.
        e2b.ConnectionConfig(**connection)
        self._ttl_s, self._ready_timeout_s, self._connection = ttl_s, ready_timeout_s, connection

    async def create(self, spec: SandboxSpec) -> SandboxHandle:
        options, limit = self._options(spec), spec.ready_timeout_s or self._ready_timeout_s
        try:
            sandbox = await asyncio.wait_for(when_there_is_room(lambda: AsyncSandbox.create(**options)), limit)
        except asyncio.TimeoutError as error:
            raise SandboxCreateError(f"the node had no sandbox ready in {limit} s; raise ready_timeout_s") from error
        except (SandboxException, httpx.TransportError) as error:
            raise SandboxCreateError(str(error)) from error
        try:
            if spec.workdir:
                await run_tool(sandbox, 'mkdir -p -- "$1"', spec.workdir)
            if spec.entrypoint:
                program = [*bash(IN_BACKGROUND), "entrypoint", *spec.entrypoint]
                require_success(await complete(await Process(sandbox).start(program, cwd=spec.workdir)))
        except BaseException as error:
            await sandbox.kill()
            if isinstance(error, SandboxException):
                raise SandboxCreateError(str(error)) from error
            raise
        return SandboxHandle(sandbox.sandbox_id, self.name, _State(sandbox, spec.workdir))

    def _options(self, spec: SandboxSpec) -> dict[str, Any]:
        resources: Any = spec.resources
        options = dict(spec.provider_options)
        if unknown := sorted(options.keys() - PROVIDER_OPTIONS):
            raise SandboxCreateError(f"aenv has no provider_options {unknown}; it has {sorted(PROVIDER_OPTIONS)}")
        if resources.gpu or resources.gpu_type:
            raise SandboxCreateError("aenv's sandboxes have no GPU; leave out gpu and gpu_type")
        if not spec.image:
            raise SandboxCreateError(f"the spec needs an image, or a template as {TEMPLATE_SCHEME}NAME")
        if spec.image.startswith(TEMPLATE_SCHEME):
            options["template"] = spec.image.removeprefix(TEMPLATE_SCHEME)
        else:
            # As under NeMo Gym's Docker provider, the image's own entry point does not run by default.
            runs = bool(options.get("entrypoint")) and not spec.entrypoint
            options.update(image=spec.image, entrypoint=runs, rerun_entrypoint=runs)
        return {
            **self._connection,
            **options,
            "drives": [Drive(**drive) for drive in options.get("drives", ())],
            "timeout": math.ceil(spec.ttl_s or self._ttl_s),
            "metadata": spec.metadata,
            "envs": spec.env,
            "cpu_count": resources.cpu and math.ceil(resources.cpu),
            "memory_mb": resources.memory_mib,
            "disk_mb": resources.disk_gib and resources.disk_gib * 1024,
        }

    async def exec(
        self,
        handle: SandboxHandle,
        command: str,
        *,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_s: float | None = None,
        user: str | int | None = None,
    ) -> SandboxExecResult:
        """A failure of the sandbox itself is an exception, so that it cannot pass for the command's."""
        try:
            process = await Process(handle.raw.sandbox).start(
                bash(command), cwd=cwd, env=env, user=user, timeout=timeout_s
            )
        except InvalidArgumentException as error:
            return SandboxExecResult("", str(error), NO_EXIT_CODE, "sandbox")
        done = await complete(process)
        if done.exit_code is None:
            return SandboxExecResult(done.stdout, done.stderr, NO_EXIT_CODE, "timeout")
        return SandboxExecResult(done.stdout, done.stderr, done.exit_code)

    async def upload_file(self, handle: SandboxHandle, source_path: Path, target_path: str) -> None:
        await _transfer.upload_file(handle.raw.sandbox, source_path, _absolute(handle, target_path))

    async def download_file(self, handle: SandboxHandle, source_path: str, target_path: Path) -> None:
        await _transfer.download_file(handle.raw.sandbox, _absolute(handle, source_path), target_path)

    async def status(self, handle: SandboxHandle) -> SandboxStatus:
        try:
            info = await handle.raw.sandbox.get_info()
        except NotFoundException:
            return SandboxStatus.STOPPED
        return SandboxStatus.PAUSED if info.state == e2b.SandboxState.PAUSED else SandboxStatus.RUNNING

    async def pause(self, handle: SandboxHandle) -> None:
        await handle.raw.sandbox.pause()

    async def resume(self, handle: SandboxHandle) -> None:
        # A connect never shortens the time that is left, so this one leaves it as it was.
        await handle.raw.sandbox.connect(timeout=1)

    async def endpoint(self, handle: SandboxHandle, port: int) -> SandboxEndpoint:
        return SandboxEndpoint(*route(handle.raw.sandbox, port))

    async def create_pty(self, handle: SandboxHandle, spec: SandboxPtySpec) -> Terminal:
        return await Terminal.open(handle.raw.sandbox, spec)

    async def serialize_handle(self, handle: SandboxHandle, *, scope: str | None = None) -> dict[str, Any]:
        return {"sandbox_id": handle.sandbox_id, "workdir": handle.raw.workdir}

    async def connect(self, descriptor: Mapping[str, Any]) -> SandboxHandle:
        sandbox: Any = await AsyncSandbox.connect(descriptor["sandbox_id"], timeout=1, **self._connection)
        return SandboxHandle(sandbox.sandbox_id, self.name, _State(sandbox, descriptor.get("workdir")))

    async def close(self, handle: SandboxHandle) -> None:
        await handle.raw.sandbox.kill()

    async def aclose(self) -> None:
        """The connections belong to E2B's SDK, which shares them within the process."""


def _absolute(handle: SandboxHandle, path: str) -> str:
    return posixpath.join(handle.raw.workdir or "/", path)
