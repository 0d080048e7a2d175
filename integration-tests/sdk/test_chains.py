"""A seeded chain of random operations on a few sandboxes, whose contents a model here predicts.

AENV_SEED repeats a chain, and AENV_CHAIN_STEPS sets its length.
"""

import os
import random
from dataclasses import dataclass, field, replace
from pathlib import Path

import guest_writer
from e2b import Sandbox
from guest_writer import BLOCK, FILE_BYTES, HEAP_BYTES, PORT, digest, pattern
from raw import request
from serving import route
from states import Tracker, delete_snapshot, detail, post, roll_back

TIMEOUT = 24 * 3600
MAX_SANDBOXES, MAX_SNAPSHOTS = 4, 24
FILES = ["tmpfs-0", "tmpfs-1", "buffered-0", "buffered-1", "buffered-2", "direct-0", "direct-1"]
# The test runs the whole list before it shuffles it again, so that even a short chain has every operation.
DECK = [
    *["snapshot"] * 4,
    *["pause", "fork", "rollback"] * 2,
    *["create", "resume", "write", "delete", "kill", "disk_snapshot", "disk_pause"],
]
# A check reads and syncs everything. Most captures must find pages that nothing has touched since a restore.
CHECKED_SHARE = 0.4
# A boot costs as much as ten other steps.
BOOT_WEIGHT = 0.2


@dataclass(frozen=True)
class State:
    contents: dict[str, bytes] = field(default_factory=lambda: {"heap": bytes(HEAP_BYTES)})
    # The ring had reached this record before the capture.
    records: int = 0
    has_memory: bool = False

    def disk_only(self) -> "State":
        on_disk = {name: data for name, data in self.contents.items() if name.startswith(("buffered", "direct"))}
        return State({**State().contents, **on_disk}, self.records)


@dataclass(eq=False)
class Member:
    sandbox: Sandbox
    state: State
    paused: bool = False

    def ask(self, *calls: str) -> str:
        """Returns the last call's result."""
        answer = request("GET", "/" + "/".join(calls), headers=route(self.sandbox, PORT))
        assert answer.status == 200, f"{self.sandbox.sandbox_id}: {answer.body.decode()}"
        return answer.body.decode().splitlines()[-1]

    def settle(self) -> None:
        """Stops the ring that the capture found turning, or starts the writer anew after a boot."""
        if not self.state.has_memory:
            command = "exec python3 -IS /opt/writer.py"
            writer = self.sandbox.commands.run(command, background=True, user="root", timeout=0)
            said = next(iter(writer))
            assert said[0], (said, writer.wait())
            writer.disconnect()
        records = int(self.ask("stop"))
        assert records >= self.state.records
        self.state, self.paused = replace(self.state, records=records, has_memory=True), False

    def check(self) -> None:
        found = dict(pair.split("=") for pair in self.ask("check").split())
        assert found == {name: digest(data) for name, data in self.state.contents.items()}, self.sandbox.sandbox_id


class Chain:
    def __init__(self, tracker: Tracker, seed: int) -> None:
        self.tracker, self.random = tracker, random.Random(seed)
        first = Member(tracker.create(timeout=TIMEOUT), State())
        first.sandbox.files.write("/opt/writer.py", Path(guest_writer.__file__).read_text(), user="root")
        first.settle()
        self.members, self.snapshots = [first], dict[str, State]()

    def run(self, steps: int) -> None:
        deck: list[str] = []
        for step in range(steps):
            deck = deck or self.random.sample(DECK, len(DECK))
            operation, member = deck.pop(), self.random.choice(self.members)
            print(step, operation, member.sandbox.sandbox_id, "paused" if member.paused else "running", flush=True)
            getattr(self, operation)(member)
            while len(self.members) > MAX_SANDBOXES:
                self.kill(self.members[0])
            if len(self.snapshots) > MAX_SNAPSHOTS:
                self.delete(member)
        for member in self.members:
            self.wake(member)
            member.check()

    def arrive(self, member: Member) -> None:
        member.settle()
        if self.random.random() < CHECKED_SHARE:
            member.check()

    def wake(self, member: Member) -> None:
        if member.paused:
            member.sandbox.connect(timeout=TIMEOUT, request_timeout=600)
            self.arrive(member)

    def scribble(self, member: Member) -> None:
        """Changes a running guest in random places, and leaves its ring turning."""
        if member.paused:
            return
        contents, calls = dict(member.state.contents), []
        for name in self.random.choices(["heap"] * 4 + FILES, k=8):
            if name != "heap" and name in contents and self.random.random() < 0.15:
                del contents[name]
                calls.append(f"delete,{name}")
                continue
            unit = BLOCK if name.startswith("direct") else 1
            length = unit * self.random.randint(1, (64 << 10) // unit)
            offset = unit * self.random.randint(0, ((HEAP_BYTES if name == "heap" else FILE_BYTES) - length) // unit)
            key, old = f"{self.random.getrandbits(64):x}", contents.get(name, b"").ljust(offset, b"\0")
            contents[name] = old[:offset] + pattern(key, length) + old[offset + length :]
            calls.append(f"write,{name},{offset},{length},{key}")
        member.state = State(contents, int(member.ask(*calls, "start")), has_memory=True)

    def go_on(self, member: Member) -> None:
        assert detail(member.sandbox)["state"] == ("paused" if member.paused else "running")
        if not member.paused:
            member.settle()

    def pick_snapshot(self, member: Member) -> str:
        if not self.snapshots:
            self.snapshot(member)
        weights = [1 if state.has_memory else BOOT_WEIGHT for state in self.snapshots.values()]
        [snapshot] = self.random.choices(list(self.snapshots), weights)
        print("  with", snapshot)
        return snapshot

    def write(self, member: Member) -> None:
        self.wake(member)
        self.scribble(member)
        self.arrive(member)

    def snapshot(self, member: Member, memory: bool = True) -> None:
        self.scribble(member)
        state = member.state if memory else member.state.disk_only()
        snapshot = post(member.sandbox, "snapshots", 201, memory=state.has_memory)["snapshotID"]
        print("  gave", snapshot)
        self.snapshots[snapshot] = state
        self.go_on(member)

    def disk_snapshot(self, member: Member) -> None:
        # A paused guest cannot sync, so what its disk holds is not known.
        self.wake(member)
        self.snapshot(member, memory=False)

    def pause(self, member: Member, memory: bool = True) -> None:
        self.wake(member)
        self.scribble(member)
        post(member.sandbox, "pause", 204, memory=memory)
        member.state, member.paused = member.state if memory else member.state.disk_only(), True

    def disk_pause(self, member: Member) -> None:
        self.pause(member, memory=False)

    def resume(self, member: Member) -> None:
        if not member.paused:
            self.pause(member)
        self.wake(member)

    def fork(self, member: Member) -> None:
        self.scribble(member)
        count = self.random.randint(1, 2) if member.state.has_memory else 1
        children = [Member(child, member.state) for child in self.tracker.fork(member.sandbox, count, TIMEOUT)]
        self.go_on(member)
        for child in children:
            print("  gave", child.sandbox.sandbox_id)
            self.arrive(child)
        self.members += children

    def rollback(self, member: Member) -> None:
        snapshot = self.pick_snapshot(member)
        self.scribble(member)
        roll_back(member.sandbox, snapshot, timeout=TIMEOUT)
        member.state = self.snapshots[snapshot]
        self.arrive(member)

    def create(self, member: Member) -> None:
        snapshot = self.pick_snapshot(member)
        copy = Member(self.tracker.create(snapshot, timeout=TIMEOUT, request_timeout=600), self.snapshots[snapshot])
        print("  gave", copy.sandbox.sandbox_id)
        self.arrive(copy)
        self.members.append(copy)

    def delete(self, member: Member) -> None:
        snapshot = self.pick_snapshot(member)
        assert delete_snapshot(snapshot) == 204
        del self.snapshots[snapshot]

    def kill(self, member: Member) -> None:
        if len(self.members) == 1:
            self.fork(member)
        if not member.paused:
            member.check()
        assert member.sandbox.kill()
        self.members.remove(member)


def test_every_state_in_a_random_chain_holds_what_was_written(tracker: Tracker) -> None:
    seed = int(os.environ.get("AENV_SEED") or random.getrandbits(32))
    steps = int(os.environ.get("AENV_CHAIN_STEPS") or 2 * len(DECK))
    print(f"AENV_SEED={seed} AENV_CHAIN_STEPS={steps}")
    Chain(tracker, seed).run(steps)
