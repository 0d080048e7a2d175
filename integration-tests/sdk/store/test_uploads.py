"""What goes to the store, and in which order."""

import os

import pytest
from node_host import SERVER
from nodes import MIB
from s3 import Bucket, S3Node
from waiting import wait_until

from store.conftest import EmptyNode
from store.data_template import PIECES, PREFIX, DataTemplate, checksum, durability, of_pieces, snapshot, write_random

pytestmark = pytest.mark.machine_only


def test_uploads_are_compressed_and_deduplicated(builder: S3Node, template: DataTemplate) -> None:
    def uploaded() -> int:
        with builder.relay.recording() as log:
            snapshot(builder, sandbox, memory=False)
        return sum(exchange.sent for exchange in log)

    sandbox = builder.create(template.name)
    # Four bits in each byte, and nothing that repeats.
    sandbox.files.write("/text", os.urandom(3 * MIB).hex())
    assert 3 * MIB < uploaded() < 4.5 * MIB

    sandbox.commands.run("dd if=/large of=/copy bs=1M", timeout=0)
    assert 0 < uploaded() < len(template.files["/large"]) / 2


def test_an_upload_goes_on_after_the_server_is_killed(
    bucket: Bucket, template: DataTemplate, empty_node: EmptyNode
) -> None:
    node, other = empty_node(), empty_node()
    sandbox = node.create(template.name)
    written = write_random(sandbox, "/written", 20)
    records = bucket.sizes(f"{PREFIX}/v1/records/").keys()

    with node.relay.recording() as before, node.relay.cut_off(3, PIECES):
        taken = snapshot(node, sandbox, "disk", name="interrupted")
        wait_until(lambda: [put.status for put in of_pieces(before, "PUT")].count(200) == 3)
        wait_until(lambda: len(of_pieces(before, "PUT")) > 3)
        assert durability(node, taken) == "disk"
        node.kill(SERVER)
    assert bucket.sizes(f"{PREFIX}/v1/records/").keys() <= records
    other.call("POST", "/sandboxes", 404, {"templateID": "interrupted"})

    with node.relay.recording() as after:
        node.start()
        wait_until(lambda: durability(node, taken) == "store")
    arrived = {put.target for put in of_pieces(before, "PUT") if put.status == 200}
    assert arrived.isdisjoint(put.target for put in of_pieces(after, "PUT"))

    puts = [exchange for exchange in after if exchange.method == "PUT"]
    data = [put.ended for put in puts if PIECES in put.target or "/v1/blobs/" in put.target]
    assert max(data) < min(put.began for put in puts if "/v1/records/" in put.target)
    assert checksum(other.create("interrupted"), "/written") == written


def test_the_blobs_of_a_snapshot_share_a_pin_and_two_listings(builder: S3Node, template: DataTemplate) -> None:
    sandbox = builder.create(template.name)
    sandbox.commands.run("echo a step >/step; sync", timeout=0)
    with builder.relay.recording() as log:
        snapshot(builder, sandbox)
    writes = [exchange.target for exchange in log if exchange.method == "PUT"]
    assert sum("/blobs/" in target for target in writes) >= 3
    assert sum("collections" in exchange.target for exchange in log) == 2
    # The node also renews its pins every few minutes.
    assert sum("/pins/" in target for target in writes) <= 2
