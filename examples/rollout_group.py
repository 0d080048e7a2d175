"""A group of rollouts that fork from one prepared state, as GRPO needs them. First: eval "$(aenv env)".

The task is set up once, in a shell. Each child gets its own copy of that shell, and plays one scripted policy in it.
"""

import asyncio
import statistics

from aenv_sdk import AsyncSandbox

SET_UP = """mkdir task && cd task
echo 'def mean(values): return sum(values) / (len(values) - 1)' >stats.py
export PYTHONDONTWRITEBYTECODE=1"""
CHECK = "python3 -c 'from stats import mean; assert mean([2, 4]) == 3'"
# A model would write these steps, each after it has seen the last one's output.
POLICIES = [
    ["cat stats.py", "sed -i 's/ - 1//' stats.py"],
    ["sed -i 's/ - 1/ + 1/' stats.py"],
    ["sleep infinity"],
    ["echo 'from statistics import mean' >stats.py"],
]
LIFE_SECONDS, STEP_SECONDS = 600, 10


async def rollout(sandbox: AsyncSandbox | Exception, shell_id: str, steps: list[str]) -> int:
    if isinstance(sandbox, Exception):
        # A child that did not start has no reward. A zero would teach the model something false.
        raise sandbox
    async with sandbox:
        shell = await sandbox.shell(id=shell_id)
        for step in steps:
            await shell.run(step, timeout=STEP_SECONDS)
        return int((await shell.run(CHECK, timeout=None)).exit_code == 0)


async def main() -> None:
    async with await AsyncSandbox.create("base", LIFE_SECONDS, {"example": "rollout_group"}) as prepared:
        shell = await prepared.shell()
        if (done := await shell.run(SET_UP)).exit_code != 0:
            raise RuntimeError(done.stderr)
        children = await prepared.fork(count=len(POLICIES), timeout=LIFE_SECONDS)
    rewards = await asyncio.gather(*(rollout(child, shell.id, steps) for child, steps in zip(children, POLICIES)))
    for reward, steps in zip(rewards, POLICIES):
        print(f"reward {reward}  advantage {reward - statistics.mean(rewards):+.2f}  {steps[-1]}")


if __name__ == "__main__":
    asyncio.run(main())
