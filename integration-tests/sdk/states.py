"""Making, marking and cleaning up sandboxes and snapshots, on a node that others use too."""

import time
import uuid
from typing import Any, Self
from urllib.parse import quote

from e2b import Sandbox, SandboxQuery
from raw import Answer, request

# The timeout of test sandboxes, in seconds.
TIMEOUT = 1800
IN_MEMORY, ON_DISK = "/dev/shm/mark", "/home/user/mark"


def call(method: str, path: str, status: int, body: Any = None) -> Any:
    answer = request(method, path, body)
    assert answer.status == status, f"{method} {path}: {answer.status} {answer.body!r}"
    return answer.json() if answer.body else None


def post(sandbox: Sandbox, action: str, status: int, **body: Any) -> Any:
    return call("POST", f"/sandboxes/{sandbox.sandbox_id}/{action}", status, body)


def detail(sandbox: Sandbox) -> dict[str, Any]:
    return call("GET", f"/sandboxes/{sandbox.sandbox_id}", 200)


def is_gone(sandbox: Sandbox) -> bool:
    return request("GET", f"/sandboxes/{sandbox.sandbox_id}").status == 404


def roll_back(sandbox: Sandbox, snapshot: str, **body: Any) -> dict[str, Any]:
    return post(sandbox, "rollback", 200, snapshotID=snapshot, **body)


def delete_snapshot(snapshot: str) -> int:
    return request("DELETE", f"/templates/{quote(snapshot, safe='')}").status


def traffic(sandbox_id: str, token: str, path: str = "/envs") -> Answer:
    """One request to the guest's agent, with none of an SDK's retries."""
    return request("GET", path, headers={"E2b-Sandbox-Id": sandbox_id, "X-Access-Token": token})


class Tracker:
    """Tracks the sandboxes made through it. On exit, it deletes them, their forks and their snapshots."""

    def __init__(self) -> None:
        # Forks inherit this metadata, so the cleanup finds even the children of a call that failed.
        self.metadata = {"owner": uuid.uuid4().hex}
        self._ids: set[str] = set()

    def create(self, template: str | None = None, sdk: type[Sandbox] = Sandbox, **options: Any) -> Any:
        metadata = {**self.metadata, **options.pop("metadata", {})}
        sandbox = sdk.create(template, **{"timeout": TIMEOUT, **options}, metadata=metadata)
        self._ids.add(sandbox.sandbox_id)
        return sandbox

    def fork(self, parent: Sandbox, count: int = 1, timeout: int = TIMEOUT) -> list[Any]:
        children = parent.fork(timeout=timeout, count=count, request_timeout=600)
        assert [type(child) for child in children] == [type(parent)] * count, children
        self._ids.update(child.sandbox_id for child in children)
        return children

    def listed(self, **query: Any) -> set[str]:
        pages, ids = Sandbox.list(SandboxQuery(metadata=self.metadata, **query)), set()
        while pages.has_next:
            ids.update(info.sandbox_id for info in pages.next_items())
        return ids

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for sandbox_id in self._ids | self.listed():
            request("DELETE", f"/sandboxes/{sandbox_id}")
            while snapshots := call("GET", f"/snapshots?sandboxID={sandbox_id}", 200):
                assert {delete_snapshot(snapshot["snapshotID"]) for snapshot in snapshots} == {204}


def mark(sandbox: Sandbox, text: str) -> None:
    """Leaves `text` in memory, and unsynced on disk."""
    sandbox.files.write_files([{"path": path, "data": text} for path in (IN_MEMORY, ON_DISK)])


def mark_of(sandbox: Sandbox) -> str:
    text = sandbox.files.read(ON_DISK)
    assert sandbox.files.read(IN_MEMORY) == text
    return text


def mark_after_boot(sandbox: Sandbox) -> str:
    assert not sandbox.files.exists(IN_MEMORY)
    return sandbox.files.read(ON_DISK)


def start_echo(sandbox: Sandbox, timeout: int = 0) -> Any:
    """A process that repeats one line of input, and ends."""
    return sandbox.commands.run('read -r line; echo "$line"', background=True, stdin=True, timeout=timeout)


def assert_echoes(sandbox: Sandbox, pid: int) -> None:
    handle = sandbox.commands.connect(pid, timeout=0)
    sandbox.commands.send_stdin(pid, f"{sandbox.sandbox_id}\n")
    assert handle.wait().stdout == f"{sandbox.sandbox_id}\n"


def spoil_clock(sandbox: Sandbox) -> None:
    """Makes a capture look decades old, so that no test has to wait for one to age."""
    sandbox.commands.run("date -s 2001-01-01", user="root")


def first_command(sandbox: Sandbox) -> str:
    """Checks the clock and the id that a command sees, and returns what it drew from the kernel's generator."""
    before = time.time()
    printed = sandbox.commands.run("echo $EPOCHREALTIME $E2B_SANDBOX_ID; cat /proc/sys/kernel/random/uuid").stdout
    clock, sandbox_id, drawn = printed.split()
    # The margin is for the lab, which has its own clock and whose guests get the time late.
    assert before - 5 < float(clock) < time.time() + 5
    assert sandbox_id == sandbox.sandbox_id
    return drawn


def value(interpreter: Any, code: str, **options: Any) -> Any:
    """Runs a cell, and returns the list that it ends with."""
    execution = interpreter.run_code(code, timeout=600, **options)
    assert execution.error is None, execution.error
    return execution.results[0].json
