"""The servers that the benchmark runs against, and how it measures and prints."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass

from images import Image
from nodes import MIB
from relay import Exchange, Relay
from s3 import Bucket, S3Node
from servers import Registry

PREFIX = "bench"
DELAY_SECONDS = 0.02
MEMORY_MB = 1024


@dataclass
class Cost:
    seconds: float = 0
    requests: float = 0
    fetched: float = 0
    uploaded: float = 0
    from_registry: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        sizes = {"fetched": self.fetched, "uploaded": self.uploaded, "from the registry": self.from_registry}
        shown = "".join(f", {mib(size)} {what}" for what, size in sizes.items() if size >= MIB / 100)
        return f"{self.seconds:.2f} s, {self.requests:,.0f} requests{shown}"


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*map(astuple, costs), strict=True)))


@dataclass
class Testbed:
    bucket: Bucket
    registry: Registry
    before_registry: Relay
    shows_requests: bool

    def empty_node(self, **settings: str) -> S3Node:
        return S3Node(self.bucket, PREFIX, DELAY_SECONDS, AENV_MEMORY_MB=str(MEMORY_MB), **settings)

    def publish(self, image: Image) -> str:
        """Returns a reference that leads through the relay."""
        return f"127.0.0.1:{self.before_registry.port}{self.registry.push(image).removeprefix(self.registry.address)}"

    @contextmanager
    def measuring(self, relay: Relay, title: str = "") -> Iterator[tuple[Cost, list[Exchange]]]:
        """Yields a cost that is filled in when the `with` ends. With a title, its requests can also be shown."""
        cost = Cost()
        with relay.recording() as log, self.before_registry.recording() as pulls:
            began = time.monotonic()
            yield cost, log
            cost.seconds = time.monotonic() - began
        cost.requests = len(log)
        cost.fetched, cost.uploaded = sum(one.fetched for one in log), sum(one.sent for one in log)
        cost.from_registry = sum(one.fetched for one in pulls)
        if self.shows_requests and title:
            print(f"    The requests of: {title}")
            for one in log:
                when = f"{one.began - began:7.3f} s {max(one.ended - one.began, 0) * 1000:5.0f} ms"
                print(
                    f"    {when} {one.sent + one.fetched:9,} B {one.status} {one.method} {one.target} {one.byte_range}"
                )


def mib(size: float) -> str:
    return f"{size / MIB:,.2f} MiB" if size < 100 * MIB else f"{size / MIB:,.0f} MiB"


def show(what: str, figure: object) -> None:
    print(f"  {what:<58} {figure}")


def judge(what: str, figure: str, target: str, met: bool) -> None:
    show(what, f"{figure} (target: {target}; {'met' if met else 'MISSED'})")
