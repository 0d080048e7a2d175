"""A beam search in which every step is a fork. First point the SDK at a node: eval "$(aenv env)".

The task is to reach a number with a calculator that cannot undo. Its value lives in a Python process and its tape on
disk, so no state is ever copied or replayed: a fork tries a key, and a dead end is killed.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from e2b_code_interpreter import Sandbox

KEYS = ["+ 7", "* 3", "- 2"]
TARGET = 70
BEAM_WIDTH = 2
MAX_DEPTH = 6
LIFE_SECONDS = 300

CALCULATOR = """
value = 1

def press(key):
    global value
    value = eval(f"{value} {key}")
    with open("/tmp/tape", "a") as tape:
        print(key, "=", value, file=tape)
    return value
"""


@dataclass
class Node:
    sandbox: Sandbox
    distance: int


def run(sandbox: Sandbox, code: str) -> str:
    execution = sandbox.run_code(code)
    if execution.error:
        raise RuntimeError(execution.error.traceback)
    return execution.text or ""


def press(sandbox: Sandbox, key: str) -> Node:
    return Node(sandbox, abs(TARGET - int(run(sandbox, f"press({key!r})"))))


def expand(parent: Sandbox, cleanup: ExitStack) -> list[Node]:
    """One child for each key. The children need nothing more of their parent."""
    forked = parent.fork(count=len(KEYS), timeout=LIFE_SECONDS)
    children = [cleanup.enter_context(child) for child in forked if isinstance(child, Sandbox)]
    if len(children) < len(KEYS):
        raise RuntimeError(f"a fork failed: {forked}")
    parent.kill()
    with ThreadPoolExecutor() as pool:
        return list(pool.map(press, children, KEYS))


def search(root: Sandbox, cleanup: ExitStack) -> Sandbox:
    beam = [root]
    for depth in range(1, MAX_DEPTH + 1):
        nodes = sorted((node for parent in beam for node in expand(parent, cleanup)), key=lambda node: node.distance)
        print(f"depth {depth}: distances {[node.distance for node in nodes]}")
        if nodes[0].distance == 0:
            return nodes[0].sandbox
        beam = [node.sandbox for node in nodes[:BEAM_WIDTH]]
        for node in nodes[BEAM_WIDTH:]:
            node.sandbox.kill()
    raise SystemExit(f"no way to {TARGET} was found in {MAX_DEPTH} steps")


def main() -> None:
    with ExitStack() as cleanup:
        root = cleanup.enter_context(Sandbox.create(timeout=LIFE_SECONDS, metadata={"example": "tree_search"}))
        run(root, CALCULATOR)
        winner = search(root, cleanup)
        print(f"from 1 to {TARGET}:")
        print(winner.files.read("/tmp/tape"), end="")


if __name__ == "__main__":
    main()
