"""One GRPO step in the manner of slime: images chosen by metadata, and agents in the guests that dial the trainer."""

import asyncio
import hashlib
import io
import math
import os
import random
import time
from collections import defaultdict
from pathlib import Path

import images
import pytest
from e2b import AsyncSandbox
from scenario import AMPLE, FULL, TRAINER_PORT, count, stub
from servers import Registry

pytestmark = pytest.mark.anyio

IMAGES, SAMPLES, BOOTS = count("IMAGES", 1, 4), count("SAMPLES", 2, 8), count("BOOTS", 2, 16)
UPLOAD_MB, CALLS, LONGEST_WAIT = count("UPLOAD_MB", 4, 100), count("CALLS", 3, 30), count("LONGEST_WAIT", 0, 10)
ADD_USER = "echo agent:x:3000:3000::/home/agent:/bin/sh >>/etc/passwd && mkdir /home/agent && chown agent /home/agent"
# Each answer of the trainer is a line of the work. A call that fails is not repeated, and so costs the reward.
AGENT = f"""
for call in $(seq {CALLS}); do wget -qO- "http://trainer.internal:{TRAINER_PORT}/$1/$call" >>work; done
wget -qO- http://trainer.internal:{TRAINER_PORT + 1}/ >>work
id -un >done
"""


def meminfo(field: str) -> int:
    """In MiB."""
    return next(int(line.split()[1]) for line in Path("/proc/meminfo").open() if line.startswith(field)) >> 10


def solution(image: int) -> str:
    return "".join(f"{image * call}\n" for call in range(1, CALLS + 1))


def shapes() -> list[int]:
    """The second promises three times the memory that the host has."""
    return [512, 256 * math.ceil(3 * meminfo("MemTotal:") / (IMAGES * SAMPLES) / 256)] if FULL else [512]


class Step:
    def __init__(self, registry: Registry, memory_mb: int) -> None:
        tasks = (images.layer(images.unique(), images.file("solution", solution(n))) for n in range(IMAGES))
        self._images = [registry.push(images.busybox().plus(task)) for task in tasks]
        self._memory_mb, self._tools = memory_mb, os.urandom(UPLOAD_MB * 1_000_000)
        self._boots, self._all_live = asyncio.Semaphore(BOOTS), asyncio.Barrier(IMAGES * SAMPLES)
        self.create_seconds: list[float] = []
        self.calls: dict[tuple[int, int], list[int]] = defaultdict(list)

    def answer(self, path: str, _: bytes) -> str:
        """Odd samples get their last line wrong."""
        image, sample, call = map(int, path.split("/")[1:])
        self.calls[image, sample].append(call)
        time.sleep(random.uniform(LONGEST_WAIT / 5, LONGEST_WAIT))
        return f"{image * call + (sample % 2 and call == CALLS)}\n"

    async def _boot(self, image: int) -> AsyncSandbox:
        async with self._boots:
            began = time.monotonic()
            metadata = {"aenv.image": self._images[image], "size": "md"}
            options = {"memory_mb": self._memory_mb, "request_timeout": AMPLE, "retries": 0}
            sandbox = await AsyncSandbox.create(timeout=2 * AMPLE, metadata=metadata, **options)
            self.create_seconds.append(time.monotonic() - began)
            return sandbox

    async def reward(self, image: int, sample: int) -> int:
        async with await self._boot(image) as sandbox:
            await sandbox.files.write("/tmp/tools", io.BytesIO(self._tools), use_octet_stream=True)
            await sandbox.files.write("/tmp/agent", AGENT)
            prepared = await sandbox.commands.run(f"{ADD_USER} && md5sum /tmp/tools", user="root", timeout=0)
            assert prepared.stdout.split()[0] == hashlib.md5(self._tools).hexdigest()
            detach = f"cd; setsid sh /tmp/agent {image}/{sample} </dev/null >log 2>&1 &"
            await sandbox.commands.run(detach, user="agent", timeout=0)
            await self._all_live.wait()
            while not await sandbox.files.exists("/home/agent/done"):
                await asyncio.sleep(LONGEST_WAIT / 2 or 0.2)
            assert "refused" in await sandbox.files.read("/home/agent/log")
            work = await sandbox.files.read("/home/agent/work")
        async with await self._boot(image) as grader:
            await grader.files.write("/tmp/work", work)
            return int((await grader.commands.run("cmp -s /tmp/work /solution; echo $((!$?))", timeout=0)).stdout)


@pytest.mark.parametrize("memory_mb", shapes())
async def test_every_reward_is_right(registry: Registry, memory_mb: int, capsys: pytest.CaptureFixture[str]) -> None:
    step, samples = Step(registry, memory_mb), [(image, n) for image in range(IMAGES) for n in range(SAMPLES)]
    served, available = len(registry.served()), [meminfo("MemAvailable:")]
    with stub(TRAINER_PORT, step.answer), stub(TRAINER_PORT + 1, lambda *_: "unlisted"):
        async with asyncio.TaskGroup() as group:
            rewards = [group.create_task(step.reward(*sample)) for sample in samples]
            while (await asyncio.wait(rewards, timeout=0.5))[1]:
                available.append(meminfo("MemAvailable:"))
    times, fetched = sorted(step.create_seconds), sum(one.bytes for one in registry.served()[served:])
    with capsys.disabled():
        print(f"\n{len(samples)} samples: creates p50 {times[len(times) // 2]:.1f} s, p99 {times[-1]:.1f} s")
        print(f"{fetched / 2**20:.1f} MiB came from the registry")
        print(f"{len(samples) * memory_mb} MiB were promised, and at most {available[0] - min(available)} MiB used")
    assert [reward.result() for reward in rewards] == [1 - sample % 2 for _, sample in samples]
    assert step.calls == {sample: list(range(1, CALLS + 1)) for sample in samples}
