"""The cache stays within its limit, loses nothing, and fetches once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from nodes import MIB
from waiting import wait_until

from store.conftest import EmptyNode
from store.data_template import SMALL_CACHE_MB, DataTemplate, checksum, durability, snapshot, write_random

pytestmark = pytest.mark.machine_only
LIMIT = SMALL_CACHE_MB * MIB


def test_images_of_five_times_the_cache_read_back_right(templates: list[DataTemplate], empty_node: EmptyNode) -> None:
    assert sum(template.size for template in templates) >= 5 * LIMIT
    node = empty_node(AENV_CACHE_MB=str(SMALL_CACHE_MB))

    def run(template: DataTemplate) -> None:
        sandbox = node.create(template.name)
        # By its second turn, the first file has been evicted.
        template.check(sandbox, "/small", "/large", "/medium", "/small")

    with node.cache_sizes() as sizes, ThreadPoolExecutor() as pool:
        list(pool.map(run, templates))
    assert LIMIT / 2 < max(sizes) <= 1.05 * LIMIT
    cache = node.call("GET", "/node", 200)["cache"]
    assert 0 < cache["usedBytes"] <= cache["limitBytes"] == LIMIT


def test_data_that_the_store_has_not_taken_is_never_evicted(template: DataTemplate, empty_node: EmptyNode) -> None:
    node = empty_node(AENV_CACHE_MB=str(SMALL_CACHE_MB))
    source, reader = node.create(template.name), node.create(template.name)
    written = write_random(source, "/written", SMALL_CACHE_MB + 2)

    # Reads still pass, as only they can fill the cache.
    with node.relay.recording() as log, node.relay.cut_off(0):
        taken = snapshot(node, source, "disk")
        source.kill()
        template.check(reader)
        wait_until(lambda: any(exchange.method == "PUT" for exchange in log))
        assert sum(exchange.fetched for exchange in log) > LIMIT
        assert checksum(node.create(taken), "/written") == written
        assert durability(node, taken) == "disk"
        assert node.call("GET", "/node", 200)["store"]["pendingRecords"] > 0

    wait_until(lambda: durability(node, taken) == "store")
    assert checksum(empty_node().create(taken), "/written") == written


def test_many_readers_of_a_cold_file_fetch_it_once(template: DataTemplate, empty_node: EmptyNode) -> None:
    node = empty_node()
    with ThreadPoolExecutor(4) as pool:
        sandboxes = list(pool.map(node.create, [template.name] * 4))
        list(pool.map(lambda sandbox: template.check(sandbox, "/small"), sandboxes))
        # The store is so slow that all the readers wait for the same fetch.
        node.relay.delay_seconds = 0.1
        with node.relay.recording() as log:
            list(pool.map(lambda sandbox: template.check(sandbox, "/medium"), sandboxes))
    # Reading ahead may bring 4 MiB of what follows the file. A second fetch of the file would be 6.
    size = len(template.files["/medium"])
    assert size / 2 < sum(exchange.fetched for exchange in log) < size + 5 * MIB
