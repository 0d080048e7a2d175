"""A store that is down, hangs or is damaged, and services that die. A guest gets the right bytes or none."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from node_host import DAEMON, SERVER
from nodes import MIB
from relay import Exchange
from s3 import Bucket, S3Node
from waiting import wait_until

from store.conftest import EmptyNode
from store.data_template import DataTemplate, cause_of_end, md5, of_pieces, snapshot

pytestmark = pytest.mark.machine_only


@pytest.fixture(scope="module")
def piece(bucket: Bucket, templates: list[DataTemplate]) -> tuple[str, int]:
    return templates[0].piece(bucket, "/large")


@pytest.fixture
def pool() -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(1024)
    yield pool
    # After a failure, a read may be stuck until its node goes.
    pool.shutdown(wait=False)


def asks_for(log: list[Exchange], key: str) -> bool:
    return any(key in exchange.target for exchange in log)


def cause_of_failed_read(node: S3Node, sandbox: e2b.Sandbox) -> str:
    printed: list[str] = []
    with pytest.raises(e2b.SandboxException) as caught:
        sandbox.commands.run("md5sum /large", on_stdout=printed.append, on_stderr=printed.append, timeout=0)
    # The guest has seen neither wrong bytes nor an error.
    assert not isinstance(caught.value, e2b.CommandExitException) and printed == []
    wait_until(lambda: cause_of_end(node, sandbox))
    return cause_of_end(node, sandbox)


@pytest.mark.parametrize("outage", ["down", "hanging"])
def test_in_an_outage_cached_data_is_served_and_other_reads_wait(
    templates: list[DataTemplate], empty_node: EmptyNode, pool: ThreadPoolExecutor, outage: str
) -> None:
    node, (cached, cold, _) = empty_node(), templates
    warmed = node.call("POST", f"/templates/{cached.name}/warm", 200)
    assert warmed["bytes"] >= warmed["fetchedBytes"] > cached.size
    waiting = node.create(cold.name)

    with node.relay.recording() as log, getattr(node.relay, outage)():
        read = pool.submit(cold.check, waiting, "/medium")
        wait_until(lambda: of_pieces(log, "GET"))
        cached.check(node.create(cached.name), "/medium")
        assert not read.done()
    read.result()


def test_in_an_outage_cold_starts_hold_up_no_cached_one(
    builder: S3Node, templates: list[DataTemplate], empty_node: EmptyNode, pool: ThreadPoolExecutor
) -> None:
    source = builder.create(templates[0].name)
    source.files.write("/dev/shm/own", os.urandom(MIB))
    node, cached, cold = empty_node(), snapshot(builder, source), templates[1].name
    node.call("POST", f"/templates/{cached}/warm", 200)
    assert node.sdk.Template.exists(cold)

    with node.relay.recording() as log, node.relay.hanging():
        # These are more creates than the node lets start at once.
        starts = [pool.submit(node.create, cold) for _ in range(2 * (os.cpu_count() or 1) + 1)]
        wait_until(lambda: log)
        # Another node's snapshot, too, needs no answer once it is known.
        assert node.create(cached).files.exists("/dev/shm/own")
        assert not any(start.done() for start in starts)
    assert all(start.result().is_running() for start in starts)


def test_a_read_that_waits_too_long_ends_its_sandbox(template: DataTemplate, empty_node: EmptyNode) -> None:
    node = empty_node(AENV_FETCH_TIMEOUT="4")
    assert node.call("GET", "/node", 200)["cache"]["waitSeconds"] == 4
    sandbox = node.create(template.name)
    template.check(sandbox, "/small")
    with node.relay.down():
        cause = cause_of_failed_read(node, sandbox)
    assert "store" in cause and "limit of 4s" in cause, cause
    template.check(node.create(template.name), "/large")


def test_a_sandbox_whose_read_waits_can_be_killed(
    template: DataTemplate, piece: tuple[str, int], empty_node: EmptyNode
) -> None:
    node = empty_node(AENV_FETCH_TIMEOUT="3600")
    sandbox = node.create(template.name)
    with node.relay.recording() as log, node.relay.hanging(piece[0]):
        sandbox.commands.run("md5sum /large", background=True, timeout=0).disconnect()
        wait_until(lambda: asks_for(log, piece[0]))
        assert node.vmm_count() == 1
        assert sandbox.kill(request_timeout=30)
        assert node.vmm_count() == 0


@pytest.mark.parametrize("damage", ["corrupt", "truncated"])
def test_a_damaged_piece_ends_its_reader_with_the_cause(
    bucket: Bucket, template: DataTemplate, piece: tuple[str, int], empty_node: EmptyNode, damage: str
) -> None:
    node, (key, place) = empty_node(), piece
    whole = bucket.call("GET", key)
    rest = bytes([whole[place] ^ 1]) + whole[place + 1 :] if damage == "corrupt" else b""
    bucket.call("PUT", key, body=whole[:place] + rest)
    try:
        cause = cause_of_failed_read(node, node.create(template.name))
    finally:
        bucket.call("PUT", key, body=whole)
    assert damage in cause and key.rpartition("/")[2] in cause, cause
    # Neither the damage nor the failure was cached.
    template.check(node.create(template.name), "/large")


@pytest.mark.parametrize("service", [SERVER, DAEMON])
def test_a_cold_read_outlives_a_service(
    template: DataTemplate, piece: tuple[str, int], empty_node: EmptyNode, service: str
) -> None:
    node = empty_node()
    sandbox = node.create(template.name)
    with node.relay.recording() as log, node.relay.hanging(piece[0]):
        sandbox.commands.run("md5sum /large > /sum 2>&1; : > /done", background=True, timeout=0).disconnect()
        wait_until(lambda: asks_for(log, piece[0]))
        node.kill(service)
    node.start()
    sandbox = node.sdk.Sandbox.connect(sandbox.sandbox_id)
    wait_until(lambda: sandbox.files.exists("/done"))
    assert sandbox.files.read("/sum") == f"{md5(template.files['/large'])}  /large\n"
    template.check(sandbox, "/medium")
