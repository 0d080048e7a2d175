"""The current SDK branches a sandbox. No framework forks yet."""

from e2b import Sandbox
from scenario import AMPLE, count

CHILDREN = count("CHILDREN", 2, 8)


def test_children_start_alike_and_go_their_own_ways() -> None:
    parent = Sandbox.create(timeout=AMPLE)
    # `cat` holds its place in the stream, and the rest is in the guest's memory and on its disk.
    echo = parent.commands.run("exec cat >>heard", background=True, stdin=True, timeout=0)
    parent.commands.run("echo start | tee /dev/shm/note >note", timeout=AMPLE)
    family = [parent, *parent.fork(count=CHILDREN, timeout=AMPLE, request_timeout=AMPLE)]
    assert all(isinstance(one, Sandbox) for one in family), family

    def run(sandbox: Sandbox, script: str) -> list[str]:
        return list(sandbox.commands.run(script, timeout=AMPLE).stdout.split())

    assert len({tuple(run(one, "od -An -N16 -tx8 /dev/urandom")) for one in family}) == CHILDREN + 1
    for one in family:
        run(one, f"echo {one.sandbox_id} | tee -a /dev/shm/note >>note")
        one.commands.send_stdin(echo.pid, one.sandbox_id)
    for one in family:
        seen = run(one, "until [ -s heard ]; do sleep 0.1; done; cat note /dev/shm/note heard")
        assert seen == ["start", one.sandbox_id, "start", one.sandbox_id, one.sandbox_id]
        one.kill()
