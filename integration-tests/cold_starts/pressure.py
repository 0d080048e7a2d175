"""Images that total five times the cache's limit."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import images
from nodes import MIB
from s3 import S3Node

from cold_starts.testbed import Testbed, judge, mib, show

IMAGES = 10
AT_ONCE = 3


def measure(testbed: Testbed, cache_mb: int) -> None:
    limit = cache_mb * MIB
    size = 5 * limit // IMAGES
    print(f"A cache of {mib(limit)}: {IMAGES} images with {mib(size)} of random bytes each, {AT_ONCE} at a time")
    references, checksums = {}, {}
    for number in range(IMAGES):
        name, data = f"pressure-{number}", os.urandom(size)
        references[name] = testbed.publish(
            images.busybox().plus(images.layer(images.file("data", data), compression=None))
        )
        checksums[name] = hashlib.md5(data).hexdigest()

    def reads_right(node: S3Node, name: str) -> bool:
        sandbox = node.create(name)
        printed: str = sandbox.commands.run("md5sum /data", timeout=0).stdout
        sandbox.kill()
        return printed.split()[0] == checksums[name]

    def judge_peak(what: str, sizes: list[int]) -> None:
        peak = max(sizes)
        judge(what, f"{peak / limit:.1%} of the limit, in {len(sizes):,} samples", "at most 105%", peak <= 1.05 * limit)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        with testbed.empty_node(AENV_CACHE_MB=str(cache_mb)) as node:
            with node.cache_sizes() as sizes, testbed.measuring(node.relay) as (cost, _):
                list(pool.map(node.build, references, references.values()))
            show("Converting and storing them", cost)
            judge_peak("The largest cache on that node", sizes)
        with testbed.empty_node(AENV_CACHE_MB=str(cache_mb)) as node:
            with node.cache_sizes() as sizes, testbed.measuring(node.relay) as (cost, _):
                right = list(pool.map(lambda name: reads_right(node, name), [*references] * 2))
            show("An empty node runs each twice, and reads all its data", cost)
            judge("Right checksums", f"{sum(right)} of {len(right)}", "all", all(right))
            judge_peak("The largest cache on that node", sizes)
