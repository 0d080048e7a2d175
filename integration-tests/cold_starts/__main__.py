"""Measures cold starts from S3, the cache's limit and the cost of one more layer, on nodes that it starts."""

import argparse
import io
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from relay import Relay
from s3 import seaweedfs
from servers import Registry

from cold_starts import large, layers, pressure, starts
from cold_starts.testbed import DELAY_SECONDS, MEMORY_MB, Testbed

PARTS = ("start", "cache", "layer")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="bench.sh store",
        description=__doc__,
        epilog="AENV_BENCH_STORE names a folder that keeps the store, so that the large image is converted only once.",
    )
    parser.add_argument("--only", choices=PARTS, action="append", help="a part to run; may be repeated")
    parser.add_argument("--rounds", type=positive, default=3, help="samples of each start and each layer (3)")
    parser.add_argument("--cache-mb", type=positive, default=128, help="the limit that is put under pressure (128)")
    parser.add_argument("--requests", action="store_true", help="list the store requests of each start and each layer")
    options = parser.parse_args()
    parts = options.only or PARTS
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(line_buffering=True)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-bench.", dir="/var/tmp")))
        store_folder = Path(os.environ.get("AENV_BENCH_STORE") or scratch / "s3")
        registry = stack.enter_context(Registry(scratch / "registry"))
        before_registry = stack.enter_context(Relay(int(registry.address.rpartition(":")[2])))
        testbed = Testbed(stack.enter_context(seaweedfs(store_folder)), registry, before_registry, options.requests)

        with testbed.empty_node() as node:
            about = node.call("GET", "/node", 200)
            print(f"{about['vmm']} {about['vmmVersion']} and {about['disks']}; {os.cpu_count()} cores, shared with S3")
            print(f"Guests have {MEMORY_MB} MiB, and each store request is delayed by {DELAY_SECONDS * 1000:.0f} ms")
            if about["emulated"]:
                print("!!! THE GUESTS' CPU IS EMULATED: these times say nothing about real hardware !!!")
            if "start" in parts or "layer" in parts:
                image = large.convert(testbed, node, store_folder)
            if "layer" in parts:
                layers.measure(testbed, image, node, options.rounds)
        if "start" in parts:
            starts.measure(testbed, image, options.rounds)
        if "cache" in parts:
            # This run gets a new store, because a reused one would grow by these images with each run.
            testbed.bucket = stack.enter_context(seaweedfs(scratch / "pressure"))
            pressure.measure(testbed, options.cache_mb)


main()
