"""Writes Harbor's tasks, and runs them through its command line."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from raw import request
from scenario import AMPLE


def verifier(answer: str, found: str = "$(cat /tmp/answer)") -> str:
    return f'#!/bin/sh\necho "found {found}"\n[ "{found}" = "{answer}" ]\necho $((!$?)) >/logs/verifier/reward.txt\n'


def write_task(folder: Path, solution: str, answer: str, settings: str = "", **environment: str) -> None:
    """The reward is 1 if the solution has left `answer` in /tmp/answer."""
    files = {
        "instruction.md": "Write the answer to /tmp/answer.",
        "task.toml": f"[environment]\nbuild_timeout_sec = {AMPLE}\ncpus = 1\nmemory_mb = 512\n{settings}",
        "solution/solve.sh": f"#!/bin/sh\n{solution} >/tmp/answer\n",
        "tests/test.sh": verifier(answer),
        **{f"environment/{name}": text for name, text in environment.items()},
    }
    (folder / "environment").mkdir(parents=True)
    write_files(folder, files)


def write_files(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def harbor(job: Path, tasks: Path, *options: str, env: str = "e2b") -> Counter[tuple[str, float]]:
    """Runs a job, and counts the trials of each task that got each reward."""
    command = [str(Path(sys.executable).with_name("harbor")), "run", "--env", env, "--yes", "--quiet"]
    command += ["--path", str(tasks), "--jobs-dir", str(job.parent), "--job-name", job.name, *options]
    # Harbor keeps a cache in the home folder. The key is for the stub.
    environment = {**os.environ, "HOME": str(job.parent), "OPENAI_API_KEY": "stub"}
    subprocess.run(command, env=environment, cwd=job.parent, stdin=subprocess.DEVNULL, check=True)
    trials = [json.loads(path.read_text()) for path in job.glob("*/result.json")]
    assert not [trial["exception_info"] for trial in trials if trial["exception_info"]]
    return Counter((trial["task_name"], trial["verifier_result"]["rewards"]["reward"]) for trial in trials)


def builds() -> Counter[str]:
    return Counter({one["templateID"]: one["buildCount"] for one in request("GET", "/templates").json()})
