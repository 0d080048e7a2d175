"""Random operations on guests that keep writing, while either service is killed at random moments.

A client cannot know what became of a call that was cut off, so each is repeated until it is answered. AENV_KILLS sets
the length. AENV_SEED repeats the choices, but not how they fall in time.
"""

import http.client
import os
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import guest_writer
import pytest
from guest_writer import BLOCK, FILE_BYTES, HEAP_BYTES, PORT, digest, pattern
from node_host import DAEMON, SERVER, restart, vm_resources
from raw import Answer, request
from states import Tracker, call
from waiting import PATIENCE_SECONDS, wait_until

TIMEOUT = 24 * 3600
MAX_SANDBOXES, MAX_SNAPSHOTS = 3, 8
PLACES = ["heap", "tmpfs-0", "buffered-0", "buffered-1", "direct-0"]
# In the lab, few operations would end between kills that came as fast.
MEAN_GAP_SECONDS = 15 if "AENV_LAB_PORT" in os.environ else 1.4
OPERATIONS = ["write", "check", "snapshot", "pause", "fork", "rollback", "create", "reclaim"]
Contents = dict[str, bytes]


def insist(method: str, path: str, *wanted: int, body: Any = None, headers: dict[str, str] | None = None) -> Answer:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            answer = request(method, path, body, headers)
            if answer.status in wanted:
                return answer
            trouble = f"{answer.status} {answer.body!r}"
            is_from_guest = headers is not None and answer.status == 500
            assert answer.status >= 500 and not is_from_guest and "was not found" not in trouble, (path, trouble)
        except (OSError, http.client.HTTPException) as error:
            trouble = repr(error)
        assert time.monotonic() < deadline, (method, path, trouble)
        time.sleep(0.05)


@dataclass(eq=False)
class Member:
    id: str
    contents: Contents

    def post(self, action: str, *wanted: int, **body: Any) -> Answer:
        return insist("POST", f"/sandboxes/{self.id}/{action}", *wanted, body=body)

    def ask(self, *calls: str) -> list[str]:
        """Resumes it if need be, and leaves its ring turning. Doing this twice is like doing it once."""
        self.post("connect", 200, 201, timeout=TIMEOUT)
        route = {"E2b-Sandbox-Id": self.id, "E2b-Sandbox-Port": str(PORT)}
        return insist("GET", "/".join(["/stop", *calls, "start"]), 200, headers=route).body.decode().splitlines()[1:-1]


class Chaos:
    def __init__(self, tracker: Tracker, seed: int) -> None:
        self.tracker, self.random = tracker, random.Random(seed)
        first = tracker.create(timeout=TIMEOUT)
        first.files.write("/opt/writer.py", Path(guest_writer.__file__).read_text(), user="root")
        writer = first.commands.run("exec python3 -IS /opt/writer.py", background=True, user="root", timeout=0)
        next(iter(writer))
        writer.disconnect()
        self.members = [Member(first.sandbox_id, {"heap": bytes(HEAP_BYTES)})]
        self.snapshots: dict[str, Contents] = {}
        self.snapshot(self.members[0])

    def step(self) -> str:
        operation, member = self.random.choice(OPERATIONS), self.random.choice(self.members)
        print(operation, member.id, flush=True)
        getattr(self, operation)(member)
        if len(self.members) > MAX_SANDBOXES:
            self.check(self.members[0])
            self.kill(self.members.pop(0).id)
        if len(self.snapshots) > MAX_SNAPSHOTS:
            self.delete(self.random.choice(list(self.snapshots)))
        return operation

    def write(self, member: Member) -> None:
        contents, calls = dict(member.contents), []
        for name in self.random.choices(PLACES, k=4):
            length = BLOCK * self.random.randint(1, 16)
            offset = BLOCK * self.random.randint(0, (FILE_BYTES - length) // BLOCK)
            key, old = f"{self.random.getrandbits(64):x}", contents.get(name, b"").ljust(offset, b"\0")
            contents[name] = old[:offset] + pattern(key, length) + old[offset + length :]
            calls.append(f"write,{name},{offset},{length},{key}")
        member.ask(*calls)
        member.contents = contents

    def check(self, member: Member) -> None:
        found = dict(pair.split("=") for pair in member.ask("check")[0].split())
        assert found == {name: digest(data) for name, data in member.contents.items()}, member.id

    def snapshot(self, member: Member) -> None:
        self.write(member)
        self.snapshots[member.post("snapshots", 201).json()["snapshotID"]] = member.contents

    def pause(self, member: Member) -> None:
        self.write(member)
        member.post("pause", 204, 409)

    def reclaim(self, member: Member) -> None:
        self.write(member)
        member.post("reclaim", 204)

    def rollback(self, member: Member) -> None:
        snapshot = self.random.choice(list(self.snapshots))
        member.post("rollback", 200, snapshotID=snapshot, timeout=TIMEOUT)
        member.contents = self.snapshots[snapshot]

    def fork(self, member: Member) -> None:
        [child] = member.post("fork", 201, timeout=TIMEOUT).json()
        if "sandbox" in child:
            self.members.append(Member(child["sandbox"]["sandboxID"], member.contents))
        self.kill_unclaimed()

    def create(self, _: Member) -> None:
        snapshot = self.random.choice(list(self.snapshots))
        body = {"templateID": snapshot, "timeout": TIMEOUT, "metadata": self.tracker.metadata}
        created = insist("POST", "/v2/sandboxes", 201, body=body).json()
        self.members.append(Member(created["sandboxID"], self.snapshots[snapshot]))
        self.kill_unclaimed()

    def kill_unclaimed(self) -> None:
        """Kills the sandboxes that were made by a call whose response was lost."""
        listed = insist("GET", f"/v2/sandboxes?metadata=owner%3D{self.tracker.metadata['owner']}", 200).json()
        for unclaimed in {one["sandboxID"] for one in listed} - {member.id for member in self.members}:
            self.kill(unclaimed)

    def kill(self, sandbox: str) -> None:
        insist("DELETE", f"/sandboxes/{sandbox}", 204, 404)

    def delete(self, snapshot: str) -> None:
        insist("DELETE", f"/templates/{snapshot}", 204, 404)
        self.snapshots.pop(snapshot, None)


def kill_services(count: int, seed: int, is_over: Callable[[], bool]) -> None:
    chance = random.Random(seed)
    for number in range(count):
        time.sleep(chance.expovariate(1 / MEAN_GAP_SECONDS))
        if is_over():
            return
        service = chance.choice([DAEMON, SERVER])
        print(f"  kill {number + 1}: {service}", flush=True)
        restart(service)


@pytest.mark.slow_in_lab
def test_nothing_is_lost_wrong_or_left_when_services_are_killed_at_random(tracker: Tracker) -> None:
    seed, kills = int(os.environ.get("AENV_SEED") or random.getrandbits(32)), int(os.environ.get("AENV_KILLS") or 12)
    print(f"AENV_SEED={seed} AENV_KILLS={kills}")
    parts, snapshots = vm_resources(), {one["snapshotID"] for one in call("GET", "/snapshots", 200)}
    chaos, done, over = Chaos(tracker, seed), Counter[str](), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        killing = thread.submit(kill_services, kills, seed, over.is_set)
        try:
            while not killing.done():
                done[chaos.step()] += 1
        finally:
            over.set()
        killing.result()
    print(done)
    for member in chaos.members:
        chaos.check(member)
        chaos.kill(member.id)
    for snapshot, contents in chaos.snapshots.items():
        copy = Member(tracker.create(snapshot, timeout=TIMEOUT).sandbox_id, contents)
        chaos.check(copy)
        chaos.kill(copy.id)
    # Only a gateway needs the name.
    assert call("POST", "/node/fsck", 200, {})["problems"] == []
    while left := {one["snapshotID"] for one in call("GET", "/snapshots", 200)} - snapshots:
        chaos.delete(left.pop())
    assert call("GET", f"/sandboxes/failed?metadata=owner%3D{tracker.metadata['owner']}", 200) == []
    wait_until(lambda: vm_resources() <= parts)
