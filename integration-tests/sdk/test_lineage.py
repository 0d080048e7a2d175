"""What each sandbox and snapshot came from."""

import uuid

import pytest
from states import Tracker, call, delete_snapshot, detail, mark, post, roll_back

pytestmark = pytest.mark.machine_only


def lineage(of: str | None = None) -> dict[str, dict]:
    nodes = {}
    for node in call("GET", f"/lineage?id={of}" if of else "/lineage", 200):
        assert node["id"] not in nodes
        assert node["parentID"] is None if node["kind"] == "template" else node["parentID"] in nodes
        nodes[node["id"]] = node
    return nodes


def children(nodes: dict[str, dict], parent: str) -> list[str]:
    return [node["id"] for node in nodes.values() if node["parentID"] == parent]


def test_a_sandbox_hangs_under_the_last_state_that_it_shares(tracker: Tracker) -> None:
    sbx, name = tracker.create(), uuid.uuid4().hex
    assert detail(sbx)["parentID"] == "base"
    first = post(sbx, "snapshots", 201, name=name)
    second = post(sbx, "snapshots", 201, memory=False)
    nodes = lineage(sbx.sandbox_id)
    assert list(nodes) == ["base", first["snapshotID"], second["snapshotID"], sbx.sandbox_id]
    assert [node["kind"] for node in nodes.values()] == ["template", "snapshot", "snapshot", "sandbox"]
    for snapshot in (first, second):
        shared = {key: snapshot[key] for key in ("parentID", "sandboxID", "names", "createdAt", "addedBytes", "memory")}
        assert nodes[snapshot["snapshotID"]].items() >= {**shared, "deleted": False}.items()

    roll_back(sbx, name)
    copy = tracker.create(name)
    assert detail(sbx)["parentID"] == detail(copy)["parentID"] == first["snapshotID"]
    nodes = lineage(name)
    assert children(nodes, first["snapshotID"]) == [sbx.sandbox_id, second["snapshotID"], copy.sandbox_id]
    assert list(lineage(second["snapshotID"])) == ["base", first["snapshotID"], second["snapshotID"]]
    assert nodes.keys() <= lineage("base").keys() and nodes.keys() <= lineage().keys()
    assert "code-interpreter-v1" in lineage().keys() - lineage("base").keys()


def test_a_fork_is_one_node_that_lasts_as_long_as_its_family(tracker: Tracker) -> None:
    parent = tracker.create()
    root = parent.create_snapshot().snapshot_id
    one, other = tracker.fork(parent, 2)
    [grandchild] = tracker.fork(one)
    nodes = lineage(root)
    [fork] = children(nodes, root)
    inner = detail(grandchild)["parentID"]
    assert (nodes[fork]["kind"], nodes[fork]["sandboxID"]) == ("fork", parent.sandbox_id)
    assert nodes[fork]["addedBytes"] > 0
    assert children(nodes, fork) == [parent.sandbox_id, other.sandbox_id, inner]
    assert children(nodes, inner) == [one.sandbox_id, grandchild.sandbox_id]

    for member in (parent, one, other):
        member.kill()
    assert list(lineage(root)) == ["base", root, fork, inner, grandchild.sandbox_id]
    grandchild.kill()
    assert list(lineage(root)) == ["base", root]


def test_a_deleted_snapshot_stays_only_while_something_descends_from_it(tracker: Tracker) -> None:
    sbx = tracker.create()
    first, second = (sbx.create_snapshot(uuid.uuid4().hex).snapshot_id for _ in range(2))
    sbx.kill()
    delete_snapshot(first)
    nodes = lineage(second)
    assert [(nodes[one]["deleted"], len(nodes[one]["names"])) for one in (first, second)] == [(True, 0), (False, 1)]
    delete_snapshot(second)
    assert lineage().keys().isdisjoint([first, second, sbx.sandbox_id])
    call("GET", f"/lineage?id={first}", 404)


def test_a_sandbox_counts_what_its_pauses_stored_until_a_snapshot_takes_that_over(tracker: Tracker) -> None:
    def own() -> tuple[str, int]:
        node = lineage(sbx.sandbox_id)[sbx.sandbox_id]
        return node["state"], node["addedBytes"]

    sbx, written = tracker.create(), 4 << 20
    assert own() == ("running", 0)
    mark(sbx, "x" * written)
    sbx.pause()
    state, stored = own()
    assert state == "paused" and stored > 2 * written
    sbx.connect()
    assert post(sbx, "snapshots", 201)["addedBytes"] > 2 * written
    assert own() == ("running", 0)
