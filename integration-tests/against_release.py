"""Times today's node beside the last release, through the Python SDK. Both run at once, and take turns."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from released import BaseNode, ReleasedNode

TARGET = 1.05
COMMANDS, CREATES, SNAPSHOTS, PAUSES = 300, 40, 100, 30
# Lets what a call leaves for the background end before the other node is timed.
REST_SECONDS = 0.3


def seconds(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - began, result


def command(_: Any, sandbox: Any) -> list[float]:
    return [seconds(sandbox.commands.run, "echo ready")[0]]


def create(node: Any, _: Any) -> list[float]:
    answered, sandbox = seconds(node.create, "base")
    first_result = answered + command(node, sandbox)[0]
    sandbox.kill()
    time.sleep(REST_SECONDS)
    return [answered, first_result]


def snapshot(node: Any, sandbox: Any) -> list[float]:
    command(node, sandbox)
    taken, made = seconds(sandbox.create_snapshot)
    node.sdk.Sandbox.delete_snapshot(made.snapshot_id)
    time.sleep(REST_SECONDS)
    return [taken]


def pause(node: Any, sandbox: Any) -> list[float]:
    command(node, sandbox)
    paused = seconds(sandbox.pause)[0]
    time.sleep(REST_SECONDS)
    resumed = seconds(sandbox.connect)[0] + command(node, sandbox)[0]
    return [paused, resumed]


def main() -> None:
    settings = {"AENV_POOL_SIZE": "0", "AENV_MEMORY_MB": "1024"}
    with ReleasedNode(**settings) as released, BaseNode(**settings) as today:
        nodes = [released, today]
        while any(node.call("GET", "/node", 200)["store"]["pendingRecords"] for node in nodes):
            time.sleep(1)
        print(f"{'Medians, under emulation':32}{'Release, ms':>12}{'Today, ms':>12}{'Ratio':>8}   (at most {TARGET})")
        for measure, count, names in [
            (command, COMMANDS, ["A command's round trip"]),
            (create, CREATES, ["A create, until the answer", "A create, until the first result"]),
            (snapshot, SNAPSHOTS, ["A snapshot after a command"]),
            (pause, PAUSES, ["A pause after a command", "A resume, until the first result"]),
        ]:
            samples: list[list[list[float]]] = [[], []]
            # Guests of one snapshot differ a little in speed, so each node gets several.
            for _ in range(5):
                sandboxes = [node.create("base") for node in nodes]
                for turn in range(count // 5):
                    for side in (0, 1) if turn % 2 else (1, 0):
                        samples[side].append(measure(nodes[side], sandboxes[side]))
                for sandbox in sandboxes:
                    sandbox.kill()
            for column, name in enumerate(names):
                before, after = (1000 * statistics.median(row[column] for row in rows) for rows in samples)
                print(f"{name:32}{before:12.1f}{after:12.1f}{after / before:8.2f}", flush=True)


if __name__ == "__main__":
    main()
