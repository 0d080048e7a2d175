"""Times today's node beside the last release, through the Python SDK. Both run at once, and take turns."""

import os
import statistics
import subprocess
import threading
import time
import uuid
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from released import BaseNode, ReleasedNode

TARGET = 1.05
COMMANDS, CREATES, SNAPSHOTS, PAUSES, DOWNLOADS = 300, 40, 100, 30, 10
DOWNLOAD_PORT, DOWNLOAD_BYTES = 18001, 64 << 20
# Lets what a call leaves for the background end before the other node is timed.
REST_SECONDS = 0.3
CPU_TARGET, CPU_ROUNDS, CPU_CREATES, REFILL_SECONDS = 0.33, 5, 60, 3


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


def snapshot(node: Any, sandbox: Any, name: str | None = None) -> list[float]:
    command(node, sandbox)
    taken, made = seconds(lambda: sandbox.create_snapshot(name=name))
    node.sdk.Sandbox.delete_snapshot(made.snapshot_id)
    time.sleep(REST_SECONDS)
    return [taken]


def named_snapshot(node: Any, sandbox: Any) -> list[float]:
    return snapshot(node, sandbox, uuid.uuid4().hex)


class Zeros(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Length: {DOWNLOAD_BYTES}\r\n\r\n".encode())
        self.wfile.write(bytes(DOWNLOAD_BYTES))


def download(_: Any, sandbox: Any) -> list[float]:
    return [seconds(sandbox.commands.run, f"curl -fso /dev/null http://trainer.internal:{DOWNLOAD_PORT}/")[0]]


def pause(node: Any, sandbox: Any) -> list[float]:
    command(node, sandbox)
    paused = seconds(sandbox.pause)[0]
    time.sleep(REST_SECONDS)
    resumed = seconds(sandbox.connect)[0] + command(node, sandbox)[0]
    return [paused, resumed]


def cpu_seconds(node: Any) -> float:
    """Returns the CPU time of both services, with their helper processes and without the VMMs."""
    services = [int((node.home / f"run/{name}.pid").read_text()) for name in ("aenv-server", "uvm-ublk-daemon")]
    # The fork server is the daemon's child. It counts the helpers that have ended, as the daemon does its own.
    listed = subprocess.run(["ps", "-o", "pid=", "--ppid", str(services[1])], capture_output=True, check=False).stdout
    stats = [Path(f"/proc/{pid}/stat").read_text().split() for pid in [*services, *map(int, listed.split())]]
    return sum(int(ticks) for stat in stats for ticks in stat[13:17]) / os.sysconf("SC_CLK_TCK")


def compare_cpu() -> None:
    """Uses the default pool, and counts until that has been refilled."""
    with ReleasedNode(AENV_MEMORY_MB="1024") as released, BaseNode(AENV_MEMORY_MB="1024") as today:
        samples: list[list[float]] = [[], []]
        for _ in range(CPU_ROUNDS + 1):
            for node, costs in zip((released, today), samples, strict=True):
                spent = cpu_seconds(node)
                for _ in range(CPU_CREATES):
                    node.create("base").kill()
                pools = [None, node.call("GET", "/node", 200)["pool"]]
                while pools[-1] != pools[-2]:
                    time.sleep(REFILL_SECONDS)
                    pools.append(node.call("GET", "/node", 200)["pool"])
                costs.append((cpu_seconds(node) - spent) / CPU_CREATES)
        # The first round fills the pools.
        before, after = (1000 * statistics.median(costs[1:]) for costs in samples)
        name = "CPU time of a create and a kill"
        print(f"{name:32}{before:12.1f}{after:12.1f}{after / before:8.2f}   (real CPU, at most {CPU_TARGET})")


def main() -> None:
    threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", DOWNLOAD_PORT), Zeros).serve_forever, daemon=True).start()
    opened = f"trainer.internal=127.0.0.1:{DOWNLOAD_PORT}"
    settings = {"AENV_POOL_SIZE": "0", "AENV_MEMORY_MB": "1024", "AENV_OPEN": opened}
    with ReleasedNode(**settings) as released, BaseNode(**settings) as today:
        nodes = [released, today]
        while any(node.call("GET", "/node", 200)["store"]["pendingRecords"] for node in nodes):
            time.sleep(1)
        print(f"{'Medians, under emulation':32}{'Release, ms':>12}{'Today, ms':>12}{'Ratio':>8}   (at most {TARGET})")
        measures: list[tuple[Callable[[Any, Any], list[float]], int, list[str]]] = [
            (command, COMMANDS, ["A command's round trip"]),
            (create, CREATES, ["A create, until the answer", "A create, until the first result"]),
            (snapshot, SNAPSHOTS, ["A snapshot after a command"]),
            (named_snapshot, SNAPSHOTS // 2, ["The same with a name"]),
            (download, DOWNLOADS, ["A guest's download of 64 MiB"]),
            (pause, PAUSES, ["A pause after a command", "A resume, until the first result"]),
        ]
        for measure, count, names in measures:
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
    compare_cpu()
