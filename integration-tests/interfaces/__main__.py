"""Prints one line for each piece of work: the floor's median, and each interface's as a ratio to it."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import images
from e2b import Volume
from e2b_code_interpreter import Sandbox

from .clients import Adapters, Cli, Grpc, Python, Shell, TypeScript, program, timed

MIB = 1 << 20
# The host's address on a guest's own link, which bypasses the proxy and the egress. The test node opens the other.
RAW, OPENED = ("198.19.255.1", 18001), ("trainer.internal", 18001)
CLEAN = "rm -rf uploaded folder /data/file"
Timer = Callable[[], float]


@contextmanager
def raw_server(address: str, *launcher: str) -> Iterator[None]:
    words = [*launcher, sys.executable, str(Path(__file__).with_name("raw_server.py")), address, str(RAW[1])]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as server:
        assert server.stdout and server.stdout.readline(), "the raw server did not start"
        try:
            yield
        finally:
            server.kill()


def vmm_of(sandbox: Sandbox) -> str:
    [members] = Path("/sys/fs/cgroup").glob(f"**/aenv-*/{sandbox.sandbox_id}/cgroup.procs")
    return members.read_text().split()[0]


def send(source: str) -> str:
    return f"exec 3<>/dev/tcp/{RAW[0]}/{RAW[1]}; echo 0 >&3; {source} >&3"


def fetch(server: tuple[str, int], count: int) -> str:
    return f"exec 3<>/dev/tcp/{server[0]}/{server[1]}; echo {count} >&3; cat <&3 >uploaded"


class Bench:
    def __init__(self, sandbox: Sandbox, folder: Path, rounds: int) -> None:
        self.sandbox, self.folder, self.rounds = sandbox, folder, rounds
        self.clients = [client(sandbox) for client in (Python, TypeScript, Grpc, Cli, Shell, Adapters)]

    def inside(self, script: str) -> float:
        """Times a script by the guest's own clock."""
        clocked = f"set -e; echo $EPOCHREALTIME; {{ {script}; }} >/dev/null; echo $EPOCHREALTIME"
        began, ended = map(float, self.sandbox.commands.run(clocked, timeout=0).stdout.split())
        return ended - began

    def compare(self, name: str, floor: Timer, timers: dict[str, Timer]) -> None:
        samples: dict[str, list[float]] = {}
        for _ in range(self.rounds):
            for side, timer in {"floor": floor, **timers}.items():
                self.inside(CLEAN)
                samples.setdefault(side, []).append(timer())
        least = statistics.median(samples.pop("floor"))
        ratios = ", ".join(f"{side} {statistics.median(times) / least:.2f}" for side, times in samples.items())
        print(f"{name:44} floor {1000 * least:8.1f} ms   {ratios}", flush=True)

    def through_all(self, name: str, floor: str, work: str, argument: object) -> None:
        able = (client for client in self.clients if hasattr(client, work))
        timers: dict[str, Timer] = {type(one).__name__: partial(getattr(one, work), argument) for one in able}
        self.compare(name, partial(self.inside, floor), timers)

    def commands(self) -> None:
        self.through_all("A command without output", "bash -c :", "run", ":")
        for megabytes in (1, 200):
            source = f"yes 'a line of a long log, with some words in it' | head -c {megabytes}MB"
            self.through_all(f"{megabytes} MB of output", send(source), "run", source)

    def cells(self) -> None:
        for name, code in ("A cell", "1 + 1"), ("A cell that prints 100,000 lines", "for n in range(100000): print(n)"):
            self.through_all(name, f"python3 -S -c '{code}'", "cell", code)

    def files(self) -> None:
        for mib in (1, 128):
            (file := self.folder / "file").write_bytes(os.urandom(mib * MIB))
            self.through_all(f"An upload of {mib} MiB", fetch(RAW, mib * MIB), "upload", file)
            self.inside(f"head -c {mib}M /dev/zero >source")
            self.through_all(f"A download of {mib} MiB", send("cat source"), "download", "source")
            floor, egress = (partial(self.inside, fetch(server, mib * MIB)) for server in (RAW, OPENED))
            self.compare(f"A guest's download of {mib} MiB", floor, {"egress": egress})

    def folders(self) -> None:
        (small := self.folder / "small").mkdir()
        for number in range(2000):
            (small / f"{number}.txt").write_text(f"{number}\n" * 100)
        self.sandbox.files.write("small.tar", subprocess.check_output(["tar", "-C", small, "-c", "."]))
        self.through_all(
            "An upload of 2,000 files", "mkdir folder; tar -C folder -xf small.tar", "upload_folder", small
        )
        for count in (100, 100_000):
            self.inside(f"mkdir many{count}; (cd many{count}; seq {count} | xargs touch)")
            self.through_all(f"A listing of {count:,} files", f"ls -lU many{count}", "list", f"many{count}")

    def volumes(self, volume: Volume) -> None:
        for mib in (1, 64):
            write = f"dd if=/dev/zero bs=1M count={mib} conv=fsync status=none of="
            timers: dict[str, Timer] = {"mount": partial(self.inside, f"{write}/data/file")}
            self.compare(f"A guest's write of {mib} MiB to a volume", partial(self.inside, f"{write}uploaded"), timers)
            floor = partial(program, "sh", "-c", f"{write}{self.folder}/copy")
            timers = {"Python": partial(timed, volume.write_file, "/file", bytes(mib * MIB))}
            self.compare(f"An upload of {mib} MiB to a volume", floor, timers)

    def templates(self) -> None:
        """Each build has new content, so that no step is cached. The floor does the same work in a running guest."""
        name, archive = f"bench-{uuid.uuid4().hex}", self.folder / "image.tar"
        step = "head -c 16M /dev/urandom >uploaded"

        def build() -> float:
            (self.folder / "Dockerfile").write_text(f"FROM template://base\nRUN : {uuid.uuid4()}\nRUN {step}\n")
            return program("aenv", "build", self.folder, "--name", name)

        def convert() -> float:
            files = (images.file(f"{number}", os.urandom(1000)) for number in range(2000))
            archive.write_bytes(images.busybox().plus(images.layer(*files)).archive())
            return program("aenv", "pull", archive, "--name", name)

        self.compare("A build of two steps", partial(self.inside, f"{step}; sync"), {"Cli": build})
        again = partial(program, "aenv", "build", self.folder, "--name", name)
        self.compare("A rebuild with no change, beside that build", build, {"Cli": again})
        floor = partial(self.inside, "mkdir folder; tar -C folder -xf small.tar; sync")
        self.compare("A conversion of a layer with 2,000 files", floor, {"Cli": convert})
        program("aenv", "template", "rm", name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench.sh interfaces", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with ExitStack() as stack:
        volume = Volume.create(f"bench-{uuid.uuid4().hex}")
        sandbox = stack.enter_context(Sandbox.create(timeout=7200, volume_mounts={"/data": volume}))
        stack.enter_context(raw_server("127.0.0.1"))
        stack.enter_context(raw_server(RAW[0], "nsenter", "--net", "--target", vmm_of(sandbox)))
        bench = Bench(sandbox, Path(stack.enter_context(tempfile.TemporaryDirectory())), rounds)
        print("Medians under emulation, and each interface's time as a ratio to the floor")
        for group in bench.commands, bench.cells, bench.files, bench.folders, partial(bench.volumes, volume):
            group()
        bench.templates()


main()
