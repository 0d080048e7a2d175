"""Garbage collection with no grace period. That frees the booted builder too, so no build comes after it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
from nodes import MIB, Node
from s3 import Bucket, S3Node
from servers import Registry
from waiting import wait_until

from store.conftest import EmptyNode
from store.data_template import PIECES, PREFIX, DataTemplate, build_template, checksum, md5, snapshot

pytestmark = pytest.mark.machine_only


@pytest.fixture(scope="module")
def removable(_builder: S3Node, registry: Registry) -> list[DataTemplate]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda n: build_template(_builder, registry, f"removable-{n}", data=8), range(2)))


def collect(node: Node, dry_run: bool = False) -> dict[str, Any]:
    return node.call("POST", "/store/gc", 200, {"dryRun": dry_run, "minAgeSeconds": 0, "keepCacheSeconds": 0})


def test_a_removed_template_is_freed_but_not_by_a_dry_run(
    bucket: Bucket, builder: S3Node, removable: list[DataTemplate], template: DataTemplate, empty_node: EmptyNode
) -> None:
    removed = removable[0]
    key, _ = removed.piece(bucket, "/data")
    collect(builder)
    builder.call("DELETE", f"/templates/{removed.name}", 204)

    objects = bucket.sizes(f"{PREFIX}/")
    wait_until(lambda: collect(builder, dry_run=True)["bytes"] >= removed.size)
    lasting = {key for key in objects if PIECES in key or "/v1/blobs/" in key or "/v1/records/" in key}
    assert key in lasting and lasting <= bucket.sizes(f"{PREFIX}/").keys()

    report, left = collect(builder), bucket.sizes(PIECES)
    freed = [size for key, size in objects.items() if PIECES in key and key not in left]
    assert key not in left
    assert (report["dryRun"], report["pieces"]) == (False, len(freed)) and report["bytes"] >= sum(freed) >= removed.size

    node = empty_node()
    node.call("POST", "/sandboxes", 404, {"templateID": removed.name})
    # It shares busybox and the booted kernel with the removed one.
    node.call("POST", f"/templates/{template.name}/warm", 200)
    template.check(node.create(template.name), "/small")


def test_what_a_running_sandbox_needs_is_kept(
    bucket: Bucket, builder: S3Node, removable: list[DataTemplate], empty_node: EmptyNode
) -> None:
    removed, node = removable[1], empty_node()
    key, _ = removed.piece(bucket, "/data")
    sandbox = node.create(removed.name)
    builder.call("DELETE", f"/templates/{removed.name}", 204)
    for collector in (builder, node, builder):
        collect(collector)
    with node.relay.recording() as log:
        removed.check(sandbox)
    assert any(key in exchange.target for exchange in log)

    sandbox.kill()
    wait_until(lambda: collect(node) and collect(builder) and key not in bucket.sizes(PIECES))


def test_collections_beside_uploads_lose_nothing(
    builder: S3Node, template: DataTemplate, empty_node: EmptyNode
) -> None:
    collector, over = empty_node(), threading.Event()

    def keep_collecting(node: Node) -> int:
        rounds = 0
        while not over.wait(0.05):
            collect(node)
            rounds += 1
        return rounds

    # The second upload finds its pieces in the store, as garbage that is about to go.
    data = os.urandom(6 * MIB)
    sandboxes = [builder.create(template.name) for _ in range(2)]
    for sandbox in sandboxes:
        sandbox.files.write("/data", data)
        sandbox.commands.run("sync")
    with ThreadPoolExecutor() as pool:
        loops = [pool.submit(keep_collecting, node) for node in (builder, collector)]
        builder.relay.delay_seconds = 0.02
        try:
            first = snapshot(builder, sandboxes[0])
            collector.call("POST", f"/templates/{first}/warm", 200)
            sandboxes[0].kill()
            builder.call("DELETE", f"/templates/{first}", 204)
            second = snapshot(builder, sandboxes[1])
        finally:
            builder.relay.delay_seconds = 0
            over.set()
        assert all(loop.result() > 0 for loop in loops)

    node = empty_node()
    node.call("POST", f"/templates/{second}/warm", 200)
    assert checksum(node.create(second), "/data") == md5(data)
