"""A Harbor environment: `harbor run --env aenv_sdk.harbor:AenvEnvironment`."""

import asyncio
import codecs
import hashlib
import json
import os
import posixpath
import tempfile
from pathlib import Path
from typing import Any

import e2b
import httpx
from e2b.exceptions import BuildException, InvalidArgumentException, SandboxException
from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import require_agent_environment_definition, should_use_prebuilt_docker_image
from harbor.environments.options import EnvironmentOptions
from harbor.environments.tar_transfer import extract_dir
from harbor.models.task.config import NetworkMode, NetworkPolicy

from . import _transfer
from ._http import when_there_is_room
from ._process import Process, Stream, bash, complete, run_tool
from .builds import Dockerfile, async_build
from .sandbox import AsyncSandbox

COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
MAX_CPUS, MIN_MEMORY_MB = 32, 256
# If Harbor dies, the node ends its sandboxes after this time.
LIFE_SECONDS, RENEWAL_SECONDS = 900, 60
# What `docker exec` exits with if it cannot start a command.
NOT_STARTED = 126

# This process's builds, by the template's name. The trials of a task share one.
_builds: dict[str, "asyncio.Task[None]"] = {}


class AenvEnvironment(BaseEnvironment):  # type: ignore[misc, unused-ignore]
    options_model = EnvironmentOptions
    _started: AsyncSandbox | None = None
    _renewal: "asyncio.Task[None] | None" = None

    @staticmethod
    def type() -> str:
        return "aenv"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        if not (os.environ.get("E2B_API_URL") or os.environ.get("E2B_DOMAIN")) or not os.environ.get("E2B_API_KEY"):
            raise SystemExit('aenv needs the address and the key of a node; run: eval "$(aenv env)"')

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        # A VM's size is a ceiling. The node overcommits, so it reserves nothing.
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @property
    def sandbox(self) -> AsyncSandbox:
        """The trial's sandbox, which an agent may snapshot, fork and roll back."""
        if self._started is None:
            raise RuntimeError("the environment has no sandbox; start it first")
        return self._started

    def _validate_definition(self) -> None:
        for name in COMPOSE_FILES:
            if (self.environment_dir / name).exists():
                raise ValueError(f"aenv does not run Compose files, so {name} would be left out; use --env docker")
        require_agent_environment_definition(self.environment_dir, docker_image=self.task_env_config.docker_image)
        if self._host_mounts:
            raise ValueError("a sandbox cannot mount this host's folders; leave out --mounts")
        if (self._effective_cpus or 1) > MAX_CPUS:
            raise ValueError(f"a sandbox has at most {MAX_CPUS} CPUs; lower cpus, or use --override-cpus")
        if (self._effective_memory_mb or MIN_MEMORY_MB) < MIN_MEMORY_MB:
            raise ValueError(
                f"a sandbox has at least {MIN_MEMORY_MB} MiB; raise memory_mb, or use --override-memory-mb"
            )

    async def start(self, force_build: bool) -> None:
        image = self.task_env_config.docker_image
        is_prebuilt = should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=image, force_build=force_build
        )
        source: Dockerfile | str = image if image and is_prebuilt else Dockerfile(self.environment_dir)
        sizes = {
            "cpu_count": self._effective_cpus and int(self._effective_cpus),
            "memory_mb": self._effective_memory_mb,
            "min_free_disk_mb": self._effective_storage_mb,
        }
        content = source if isinstance(source, str) else await asyncio.to_thread(source.fingerprint)
        name = "harbor-" + hashlib.sha256(json.dumps([content, sizes]).encode()).hexdigest()[:32]
        if force_build or not await self._create(name):
            await self._build(source, name, sizes)
            if not await self._create(name):
                _builds.pop(name, None)
                raise RuntimeError(f"the template {name} was deleted after its build; run the trial again")
        self._renewal = asyncio.create_task(self._renew())
        if self.task_env_config.workdir:
            await run_tool(self.sandbox, 'mkdir -p -- "$1"', self.task_env_config.workdir)
        if folders := [str(target) for target in self._mount_targets(writable_only=True)]:
            await run_tool(self.sandbox, 'mkdir -p -- "$@" && chmod 777 -- "$@"', *folders)
        await self._upload_environment_dir_after_start()

    async def _build(self, source: Dockerfile | str, name: str, sizes: dict[str, Any]) -> None:
        build = _builds.get(name)
        if build is None or build.get_loop() is not asyncio.get_running_loop() or _has_failed(build):
            build = _builds[name] = asyncio.create_task(async_build(source, name, on_log=self.logger.debug, **sizes))
        try:
            # One trial's timeout must not end the build for the others.
            await asyncio.shield(build)
        except BuildException as error:
            raise SandboxBuildFailedError(str(error)) from error

    async def _create(self, template: str) -> bool:
        """Returns whether the node has the template."""
        network = _network(self.network_policy)
        is_online = network.pop("allow_internet_access", True)
        try:
            self._started = await when_there_is_room(
                lambda: AsyncSandbox.create(
                    template,
                    LIFE_SECONDS,
                    {"harbor.environment": self.environment_name, "harbor.session": self.session_id},
                    envs=self._startup_env(),
                    allow_internet_access=is_online,
                    network=network or None,
                    rerun_entrypoint=True,
                )
            )
        except SandboxException as error:
            if error.status_code != httpx.codes.NOT_FOUND:
                raise
        return self._started is not None

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(RENEWAL_SECONDS)
            try:
                await self.sandbox.set_timeout(LIFE_SECONDS)
            except Exception as error:  # noqa: BLE001 - A later attempt may work, whatever went wrong with this one.
                self.logger.warning(f"could not extend the sandbox's life: {error}")

    async def stop(self, delete: bool) -> None:
        """With `--no-delete`, the sandbox is paused and kept."""
        if self._renewal:
            self._renewal.cancel()
        if self._started:
            await (self._started.kill() if delete else self._started.pause())
            self._started = None

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.sandbox.update_network(_network(network_policy))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        callback = self._output_callback()
        decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in ("stdout", "stderr")}

        async def report(stream: Stream, data: bytes) -> None:
            if callback and (text := decoders[stream].decode(data)):
                await callback(text, stream)

        try:
            process = await Process(self.sandbox).start(
                bash(command),
                cwd=cwd or self.task_env_config.workdir,
                env=self._merge_env(env),
                user=self._resolve_user(user),
                timeout=timeout_sec,
            )
        except InvalidArgumentException as error:
            return ExecResult(stdout="", stderr=str(error), return_code=NOT_STARTED)
        done = await complete(process, report)
        if done.exit_code is None:
            # Harbor's agents know these words from its Docker environment.
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await _transfer.upload_file(self.sandbox, Path(source_path), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await _transfer.upload_folder(self.sandbox, Path(source_dir), target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await _transfer.download_file(self.sandbox, posixpath.join("/", source_path), Path(target_path))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        with tempfile.TemporaryFile() as file:
            await _transfer.download_archive(self.sandbox, source_dir, file)
            file.seek(0)
            await asyncio.to_thread(extract_dir, file, target_dir)


def _has_failed(build: "asyncio.Task[None]") -> bool:
    return build.done() and (build.cancelled() or build.exception() is not None)


def _network(policy: NetworkPolicy) -> Any:
    if policy.network_mode == NetworkMode.ALLOWLIST:
        return {"allow_out": list(policy.allowed_hosts), "deny_out": [e2b.ALL_TRAFFIC]}
    return {"allow_internet_access": False} if policy.network_mode == NetworkMode.NO_NETWORK else {}
