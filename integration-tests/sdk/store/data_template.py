"""Templates that hold known data, and the checks that a guest has read that data correctly."""

import hashlib
import random
from dataclasses import dataclass, field
from typing import Any

import e2b
import images
from nodes import MIB, Node
from relay import Exchange
from s3 import Bucket
from servers import Registry

PREFIX = "shared"
PIECES = f"{PREFIX}/v1/pieces/"
SMALL_CACHE_MB = 16


def md5(data: bytes) -> str:
    return hashlib.md5(data).hexdigest()


@dataclass(frozen=True)
class DataTemplate:
    """A template of busybox and some files of random bytes, which nothing reads as it starts."""

    name: str
    files: dict[str, bytes] = field(repr=False)

    @property
    def size(self) -> int:
        return sum(map(len, self.files.values()))

    def check(self, sandbox: e2b.Sandbox, *paths: str) -> None:
        """Reads these files, or all."""
        for path in paths or self.files:
            assert checksum(sandbox, path) == md5(self.files[path])

    def piece(self, bucket: Bucket, path: str) -> tuple[str, int]:
        """Returns the key of the object that holds a file's middle, and the offset. Random data is not compressed."""
        data = self.files[path]
        # One sample might lie across a boundary.
        samples = [data[start : start + 32] for start in (len(data) // 2, len(data) // 2 + 1000)]
        for key in bucket.sizes(PIECES):
            stored = bucket.call("GET", key)
            if (place := max(map(stored.find, samples))) >= 0:
                return key, place
        raise AssertionError(f"no piece in the store holds the middle of {path}")


def build_template(
    node: Node, registry: Registry, name: str, seed: int | None = None, **mebibytes: int
) -> DataTemplate:
    chance = random.Random(seed)
    files = {f"/{path}": chance.randbytes(size * MIB) for path, size in mebibytes.items()}
    layer = images.layer(*(images.file(path[1:], data) for path, data in files.items()), compression=None)
    node.build(name, registry.push(images.busybox().plus(layer)))
    return DataTemplate(name, files)


def checksum(sandbox: e2b.Sandbox, path: str) -> str:
    """Returns the checksum of a file as it is on the disk, bypassing the guest's page cache."""
    return sandbox.commands.run(f"dd if={path} bs=1M iflag=direct 2>/dev/null | md5sum", timeout=0).stdout.split()[0]


def write_random(sandbox: e2b.Sandbox, path: str, mebibytes: int) -> str:
    """Writes a file of random bytes past the guest's page cache, and returns its checksum."""
    command = f"dd if=/dev/urandom of={path} bs=1M count={mebibytes} iflag=fullblock oflag=direct conv=fsync"
    sandbox.commands.run(command, timeout=0)
    return checksum(sandbox, path)


def snapshot(node: Node, sandbox: e2b.Sandbox, wait_for: str = "store", **body: Any) -> str:
    taken = node.call("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots", 201, {"waitFor": wait_for, **body})
    return taken["snapshotID"]


def durability(node: Node, snapshot_id: str) -> str:
    return node.call("GET", f"/snapshots/{snapshot_id.partition(':')[0]}", 200)["durability"]


def cause_of_end(node: Node, sandbox: e2b.Sandbox) -> str | None:
    status, answer = node.request("GET", f"/sandboxes/{sandbox.sandbox_id}")
    return answer["message"] if status == 404 else None


def of_pieces(log: list[Exchange], method: str) -> list[Exchange]:
    return [exchange for exchange in log if exchange.method == method and PIECES in exchange.target]
