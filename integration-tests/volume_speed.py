"""Times work on a volume, on today's node beside the last release. Both run at once, and take turns."""

import statistics

from e2b import Sandbox
from released import BaseNode, ReleasedNode

ROUNDS = 7
COMMIT = "git add -A && git -c user.name=A -c user.email=a@example.test commit -qm change"
FORGET = "sync file && echo 1 | sudo tee /proc/sys/vm/drop_caches >/dev/null"
# What is prepared, and what is timed.
WORK = {
    "Commit 40 new files": (
        "git init -q; mkdir -p a/b c; for n in {1..20}; do echo $n >a/b/$n; echo c$n >c/$n; done",
        COMMIT,
    ),
    "Commit one changed file": (f"git init -q; echo 1 >file; {COMMIT}; echo 2 >file", COMMIT),
    "Append 100 lines with >>": (":", "for n in {1..100}; do echo $n >>log; done"),
    "Write 16 MiB in blocks of 1 MiB": (":", "dd if=/dev/zero of=file bs=1M count=16 status=none"),
    "Write 4 MiB in blocks of 4 KiB": (":", "dd if=/dev/zero of=file bs=4K count=1024 status=none"),
    "Read 16 MiB": (
        f"dd if=/dev/zero of=file bs=1M count=16 status=none; {FORGET}; cat /dev/null",
        "cat file >/dev/null",
    ),
}


def seconds(sandbox: Sandbox, prepare: str, work: str) -> float:
    script = f"set -e; cd $(mktemp -d -p /data); {prepare}; echo $EPOCHREALTIME; {work}; echo $EPOCHREALTIME"
    began, ended = map(float, sandbox.commands.run(script, timeout=0).stdout.split())
    return ended - began


def main() -> None:
    with ReleasedNode() as released, BaseNode() as today:
        sandboxes = []
        for node in (released, today):
            node.call("POST", "/volumes", 201, {"name": "data"})
            sandboxes.append(node.sdk.Sandbox.create(timeout=3600, volume_mounts={"/data": "data"}))
        print(f"{'Medians, under emulation':32}{'Release, ms':>12}{'Today, ms':>12}{'Ratio':>8}")
        for name, (prepare, work) in WORK.items():
            samples: list[list[float]] = [[], []]
            for turn in range(ROUNDS):
                for side in (0, 1) if turn % 2 else (1, 0):
                    samples[side].append(seconds(sandboxes[side], prepare, work))
            before, after = (1000 * statistics.median(times) for times in samples)
            print(f"{name:32}{before:12.0f}{after:12.0f}{after / before:8.2f}", flush=True)


if __name__ == "__main__":
    main()
