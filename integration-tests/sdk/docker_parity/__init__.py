"""Runs the scripts of scripts.toml in a container or a sandbox, and describes what each has done."""

import hashlib
import json
import shlex
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from e2b import CommandExitException, NotFoundException, Sandbox, SandboxException

HERE = Path(__file__).parent
RECORDED = HERE / "docker.json"
ROOT = "/tmp/scripts"
LONGEST_KEPT = 2000
# Each line is a script's name, a tab, and a file or a process. A process counts for the script whose folder it is in.
FILES = rf"find {ROOT} -mindepth 2 -printf '%P %y %m %U:%G %l\n' | sed 's,/,\t,; s/ $//' | LC_ALL=C sort"
PROCESSES = rf"""cd /; for p in /proc/[0-9]*; do
    folder=$(readlink $p/cwd) && [[ $folder == {ROOT}/* ]] && printf '%s\t%s\n' "${{folder##*/}}" "$(ps -o uid=,args= ${{p##*/}} | xargs)"
done | LC_ALL=C sort"""


@dataclass
class Script:
    script: str
    user: str = "user"
    env: dict[str, str] = field(default_factory=dict)
    stdin: str | None = None


# Takes a script and its folder, and gives its exit status, output and errors.
Runner = Callable[[Script, str], tuple[int, str, str]]

GROUPS = {
    group: {name: Script(**case) if isinstance(case, dict) else Script(case) for name, case in cases.items()}
    for group, cases in tomllib.loads((HERE / "scripts.toml").read_text()).items()
}


def in_sandbox(sandbox: Sandbox) -> Runner:
    def run(script: Script, folder: str) -> tuple[int, str, str]:
        options = {"user": script.user, "envs": script.env, "stdin": script.stdin is not None}
        handle = sandbox.commands.run(script.script, background=True, cwd=folder, timeout=300, **options)
        if script.stdin is not None:
            # It may have ended already.
            with suppress(NotFoundException, SandboxException):
                handle.send_stdin(script.stdin)
                handle.close_stdin()
        try:
            result = handle.wait()
        except CommandExitException as failure:
            result = failure
        return result.exit_code, result.stdout, result.stderr

    return run


def in_container(engine: Sandbox, container: str) -> Runner:
    """`engine` is a sandbox in which Docker runs."""

    def run(script: Script, folder: str) -> tuple[int, str, str]:
        options = [f"--env={name}={value}" for name, value in script.env.items()] + ["-i"] * (script.stdin is not None)
        words = [
            "docker",
            "exec",
            "-u",
            script.user,
            "-w",
            folder,
            *options,
            container,
            "/bin/bash",
            "-c",
            script.script,
        ]
        return in_sandbox(engine)(Script(shlex.join(words), "root", stdin=script.stdin), "/")

    return run


def shorten(text: str) -> str:
    if len(text) <= LONGEST_KEPT:
        return text
    return f"{len(text)} characters with the SHA-256 {hashlib.sha256(text.encode()).hexdigest()}"


def observe(group: str, run: Runner) -> dict[str, dict[str, Any]]:
    """Leaves out what is empty."""
    scripts, seen = GROUPS[group], {}
    assert run(Script(f"mkdir -p {ROOT} && cd {ROOT} && mkdir -m 777 {' '.join(scripts)}", "root"), "/")[0] == 0
    for name, script in scripts.items():
        status, stdout, stderr = run(script, f"{ROOT}/{name}")
        streams = {"stdout": shorten(stdout), "stderr": shorten(stderr)}
        seen[name] = {"status": status, **{stream: text for stream, text in streams.items() if text}}
    # Root in a container may not look into other users' processes.
    for kind, probe, user in [
        ("files", FILES, "root"),
        ("processes", PROCESSES, "root"),
        ("processes", PROCESSES, "user"),
    ]:
        for line in run(Script(probe, user), "/")[1].splitlines():
            name, item = line.split("\t", 1)
            seen[name][kind] = sorted({*seen[name].get(kind, []), item})
    return seen


def recorded() -> dict[str, Any]:
    return json.loads(RECORDED.read_text())
