"""NeMo Gym's sandbox API finds the provider `aenv` through its entry point."""

import asyncio
import urllib.request
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import images
import pytest
from nemo_gym.sandbox import AsyncSandbox, Sandbox, SandboxSpec, SandboxStatus
from nemo_gym.sandbox.providers.base import SandboxCreateError
from scenario import AMPLE
from servers import Registry

pytestmark = pytest.mark.anyio
PROVIDER: dict[str, Any] = {"aenv": {}}


@pytest.fixture(scope="module")
def spec(registry: Registry) -> Any:
    return SandboxSpec(
        image=registry.push(images.busybox().plus(Entrypoint=["touch", "/entered"])),
        workdir="/work",
        env={"KIND": "given"},
        files={"index.html": "served"},
        resources={"cpu": 0.5, "memory_mib": 512},
        entrypoint=["httpd", "-f", "-p", "8080"],
        ports=[8080],
    )


@pytest.fixture
async def sandbox(spec: Any) -> AsyncIterator[Any]:
    sandbox = await AsyncSandbox(PROVIDER, spec).start()
    yield sandbox
    await sandbox.stop()
    assert await sandbox.status() == SandboxStatus.STOPPED


async def test_commands_files_and_endpoints(sandbox: Any, tmp_path: Path) -> None:
    done = await sandbox.exec('echo "$PWD $KIND $MORE $(id -un)"; ls /entered; exit 3', env={"MORE": "b"}, user="app")
    assert (done.stdout, done.return_code) == ("/work given b app\n", 3) and "/entered" in done.stderr
    assert (await sandbox.exec("kill $$")).return_code == 143
    late = await sandbox.exec("echo so far; sleep 9999", timeout_s=5)
    assert (late.stdout, late.return_code, late.error_type) == ("so far\n", 125, "timeout")
    assert (await sandbox.exec("head -c 5000000 /dev/zero", timeout_s=AMPLE)).stdout == "\0" * 5_000_000

    (tmp_path / "up").write_bytes(content := bytes(range(256)) * 10_000)
    await sandbox.upload(tmp_path / "up", "new folder/it's")
    await sandbox.download("/work/new folder/it's", tmp_path / "down")
    assert (tmp_path / "down").read_bytes() == content

    endpoint = await sandbox.endpoint(8080)
    assert await asyncio.to_thread(fetch, endpoint) == b"served"


def fetch(endpoint: Any) -> bytes:
    with urllib.request.urlopen(urllib.request.Request(endpoint.endpoint, headers=endpoint.headers)) as answer:
        return bytes(answer.read())


async def test_terminals_and_their_output_outlive_a_pause(sandbox: Any) -> None:
    async with await sandbox.pty.create(rows=30, cols=100) as terminal:
        assert "30 100" in (await sandbox.pty.exec("KEPT=yes; stty size </dev/tty")).stdout
        counter = await sandbox.pty.create("seq 3; read -r word; echo $word >&2; sleep 9999", pty=False)
        output = await counter.read()

        await sandbox.pause()
        assert await sandbox.status() == SandboxStatus.PAUSED
        await sandbox.resume()

        await terminal.resize(40, 120)
        assert "yes 40 120" in (await sandbox.pty.exec("echo $KEPT $(stty size </dev/tty)")).stdout
        await counter.write(b"typed\n")
        assert await counter.read_stderr() == b"typed\n"
        await counter.send_signal("SIGUSR1")
        assert await counter.wait_exit() == 138
        assert output + b"".join([chunk async for chunk in counter]) == b"1\n2\n3\n"
    detached = await sandbox.pty.exec("echo out; echo err >&2; (exit 4)", detach=True, pty=False)
    assert (detached.stdout, detached.return_code) == ("out\nerr\n", 4)


def test_the_blocking_api_starts_a_template_and_refuses_what_aenv_lacks() -> None:
    with Sandbox(PROVIDER, SandboxSpec(image="template://base")) as sandbox:
        assert sandbox.start().exec("whoami").stdout == "user\n"
    refused: dict[str, dict[str, Any]] = {
        "no GPU": {"resources": {"gpu": 1}},
        "typo": {"provider_options": {"typo": 1}},
        "absent: not found": {"entrypoint": ["absent"]},
    }
    for words, fields in refused.items():
        with Sandbox(PROVIDER) as sandbox, pytest.raises(SandboxCreateError, match=words):
            sandbox.start(SandboxSpec(image="template://base", **fields))
