"""Nodes start what another node has put in the store."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from nodes import Node
from s3 import S3Node
from servers import Registry
from states import TIMEOUT, assert_echoes, start_echo
from waiting import wait_until

from store.conftest import EmptyNode
from store.data_template import DataTemplate, build_template, checksum, durability, md5, snapshot, write_random

pytestmark = pytest.mark.machine_only
# A start reads several hundred chunks.
FEW_REQUESTS = 40


def pause(node: Node, sandbox: e2b.Sandbox) -> None:
    node.call("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", 204, {"waitFor": "store"})


def resume(node: Node, sandbox: e2b.Sandbox) -> int:
    return node.request("POST", f"/sandboxes/{sandbox.sandbox_id}/resume", {"timeout": TIMEOUT})[0]


def test_an_empty_node_starts_a_template_with_few_requests(template: DataTemplate, empty_node: EmptyNode) -> None:
    node = empty_node()
    with node.relay.recording() as log:
        sandbox = node.create(template.name)
        assert sandbox.commands.run("echo ready").stdout == "ready\n"
    assert len(log) <= FEW_REQUESTS, log

    # The start has left the template's files in the store.
    with node.relay.recording() as log:
        template.check(sandbox)
    assert sum(exchange.fetched for exchange in log) > 0.8 * template.size


def test_an_empty_node_starts_a_snapshot_by_name(
    builder: S3Node, template: DataTemplate, empty_node: EmptyNode
) -> None:
    source = builder.create(template.name)
    written, echo = write_random(source, "/written", 1), start_echo(source)
    assert durability(builder, snapshot(builder, source, name="team/step:one")) == "store"

    node = empty_node()
    with node.relay.recording() as log:
        sandbox = node.create("team/step:one")
        assert_echoes(sandbox, echo.pid)
    # What it has changed since its template is in no bundle.
    assert len(log) <= 2 * FEW_REQUESTS, log
    assert checksum(sandbox, "/written") == written


def test_a_paused_sandbox_moves_to_another_node(builder: S3Node, template: DataTemplate, empty_node: EmptyNode) -> None:
    sandbox = builder.create(template.name)
    written, echo = write_random(sandbox, "/written", 1), start_echo(sandbox)
    sandbox.files.write("/dev/shm/mark", "in memory")
    pause(builder, sandbox)

    moved = empty_node().sdk.Sandbox.connect(sandbox.sandbox_id, timeout=TIMEOUT)
    assert moved.sandbox_id == sandbox.sandbox_id
    assert (checksum(moved, "/written"), moved.files.read("/dev/shm/mark")) == (written, "in memory")
    assert_echoes(moved, echo.pid)
    template.check(moved, "/small")

    assert resume(builder, sandbox) in (404, 409)
    moved.kill()
    assert resume(builder, sandbox) in (404, 409)


def test_a_sandbox_resumes_only_where_its_volume_is(
    builder: S3Node, template: DataTemplate, empty_node: EmptyNode
) -> None:
    other = empty_node()
    volume, _namesake = (node.call("POST", "/volumes", 201, {"name": "results"}) for node in (builder, other))
    sandbox = builder.sdk.Sandbox.create(template.name, timeout=TIMEOUT, volume_mounts={"/data": "results"})
    sandbox.files.write("/data/file", "kept")
    pause(builder, sandbox)

    refusal = other.call("POST", f"/sandboxes/{sandbox.sandbox_id}/resume", 409, {"timeout": TIMEOUT})
    assert "volume 'results' is on another node" in refusal["message"]
    assert sandbox.connect(timeout=TIMEOUT).files.read("/data/file") == "kept"
    sandbox.kill()
    builder.call("DELETE", f"/volumes/{volume['volumeID']}", 204)


def test_of_racing_resumes_exactly_one_wins(builder: S3Node, template: DataTemplate, empty_node: EmptyNode) -> None:
    nodes = [builder, empty_node(), empty_node()]
    sandbox, holder = builder.create(template.name), builder
    # First those that know it only from the store, and then all, among them the one that paused it.
    for step, racers in enumerate([nodes[1:], nodes]):
        sandbox.files.write("/dev/shm/step", str(step))
        pause(holder, sandbox)
        with ThreadPoolExecutor() as pool:
            statuses = list(pool.map(resume, racers, [sandbox] * len(racers)))
        assert statuses.count(201) == 1 and set(statuses) <= {201, 404, 409}, statuses
        holder = racers[statuses.index(201)]
        assert [node for node in nodes if node.call("GET", "/sandboxes", 200)] == [holder]
        sandbox = holder.sdk.Sandbox.connect(sandbox.sandbox_id)
        assert sandbox.files.read("/dev/shm/step") == str(step)


def test_of_a_kill_and_a_resume_on_two_nodes_one_wins(
    builder: S3Node, template: DataTemplate, empty_node: EmptyNode
) -> None:
    node, sandbox = empty_node(), builder.create(template.name)
    pause(builder, sandbox)
    node.call("GET", f"/sandboxes/{sandbox.sandbox_id}", 200)
    with ThreadPoolExecutor() as pool:
        killed = pool.submit(builder.request, "DELETE", f"/sandboxes/{sandbox.sandbox_id}")
        assert (resume(node, sandbox), killed.result()[0]) in [(201, 404), (404, 204)]


def test_another_node_sees_a_rebuilt_tag(builder: S3Node, registry: Registry, empty_node: EmptyNode) -> None:
    node = empty_node()
    first = build_template(builder, registry, "rebuilt:v1", data=1)
    earlier = node.create("rebuilt:v1")
    second = build_template(builder, registry, "rebuilt:v1", data=1)
    # A node trusts a name for a moment.
    wait_until(lambda: checksum(node.create("rebuilt:v1"), "/data") == md5(second.files["/data"]))
    first.check(earlier)


def test_nodes_share_a_folder(registry: Registry) -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        shutil.chown(folder, "nobody")
        with Node(AENV_STORE=folder) as first, Node(AENV_STORE=f"file://{folder}") as second:
            template = build_template(first, registry, "in-a-folder", data=1)
            sandbox = second.create(template.name)
            echo = start_echo(sandbox)
            pause(second, sandbox)
            moved = first.sdk.Sandbox.connect(sandbox.sandbox_id)
            assert_echoes(moved, echo.pid)
            template.check(moved)
            assert resume(second, sandbox) in (404, 409)
