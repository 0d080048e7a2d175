"""A second image that adds one small layer to the large one."""

import os
import uuid

import images
from nodes import MIB
from s3 import S3Node

from cold_starts.large import Large
from cold_starts.testbed import Cost, Testbed, judge, median, mib, show

LAYER_BYTES = 4 * MIB
# For the tar's headers, the manifest and the config.
SLACK_BYTES = 64 << 10


def measure(testbed: Testbed, large: Large, known: S3Node, rounds: int) -> None:
    print(f"One more layer, of {mib(LAYER_BYTES)} of random bytes: from the build's start until it is in the store")

    def build(node: S3Node, base: images.Image, title: str) -> Cost:
        name, mark = f"layer-{uuid.uuid4().hex}", uuid.uuid4().hex
        added = images.layer(images.file("data", os.urandom(LAYER_BYTES)), images.file("mark", mark))
        reference = testbed.publish(base.plus(added))
        with testbed.measuring(node.relay, title) as (cost, _):
            node.build(name, reference)
        sandbox = node.create(name)
        assert sandbox.files.read("/mark") == mark
        sandbox.kill()
        node.call("DELETE", f"/templates/{name}", 204)
        show(title, cost)
        return cost

    # So that the peer, too, has only the small layer to convert.
    known.build("busybox", testbed.publish(images.busybox()))
    on_large, on_busybox, on_empty = [], [], []
    for number in range(1, rounds + 1):
        on_large.append(build(known, large.image, f"{number}/{rounds} On the large image"))
        on_busybox.append(build(known, images.busybox(), f"{number}/{rounds} On busybox"))
        with testbed.empty_node() as node:
            on_empty.append(build(node, large.image, f"{number}/{rounds} On the large image, by an empty node"))

    print("Medians")
    first, peer = large.conversion, median(on_busybox)
    for title, cost in (("On the large image", median(on_large)), ("The same by an empty node", median(on_empty))):
        show(title, cost)
        only_layer = cost.from_registry <= LAYER_BYTES + SLACK_BYTES
        judge("  From the registry", mib(cost.from_registry), "only the layer", only_layer)
        for name, other in (("the first image", first), ("the layer on busybox", peer)):
            ratios = (
                cost.seconds / other.seconds,
                cost.from_registry / other.from_registry,
                cost.uploaded / other.uploaded,
            )
            show(f"  Against {name}", "{:.3f}x the time, {:.3f}x the pull, {:.3f}x the upload".format(*ratios))
