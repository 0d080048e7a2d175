"""Names, tags and builds of templates, and their listing and deletion."""

import uuid
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import e2b
import pytest
from building import Builder, Built, lines, outcome, status_of, trigger
from e2b import BuildException, Sandbox, Template
from raw import request
from states import Tracker, call

pytestmark = pytest.mark.machine_only


def version(image: str, text: str) -> Any:
    """The same text gives the same steps, which the node has cached after the first time."""
    return Template().from_image(image).run_cmd(f"echo {text} > /version")


def version_of(sandbox: Sandbox) -> str:
    return sandbox.files.read("/version").strip()


def tags_of(name: str) -> dict[str, str]:
    return {tag.tag: tag.build_id for tag in Template.get_tags(name)}


def all_pages(paginator: Any) -> list[Any]:
    items = []
    while paginator.has_next:
        items += paginator.next_items()
    return items


@pytest.fixture(scope="module")
def rebuilt(busybox_image: str) -> Iterator[tuple[Built, Built, Sandbox]]:
    """Two builds of one name, and a sandbox that was started between them."""
    with Builder() as builder, Tracker() as tracker:
        name = builder.name("Team/v1.0_")
        old = builder.build(version(busybox_image, "old"), name, tags=["default", "v1"])
        running = tracker.create(name)
        yield old, builder.build(version(busybox_image, "new"), name), running


def test_a_rebuild_moves_the_name_and_leaves_running_sandboxes(
    rebuilt: tuple[Built, Built, Sandbox], tracker: Tracker
) -> None:
    old, new, running = rebuilt
    assert old.info.template_id == new.info.template_id and old.info.build_id != new.info.build_id
    assert lines(running, "echo 3 > /proc/sys/vm/drop_caches", "cat /version") == ["old"]
    assert version_of(tracker.fork(running)[0]) == "old"
    assert version_of(tracker.create(new.name)) == version_of(tracker.create(new.info.template_id)) == "new"


def test_tags_and_build_ids_choose_a_build(rebuilt: tuple[Built, Built, Sandbox], tracker: Tracker) -> None:
    old, new, _ = rebuilt
    name, before = old.name, {"default": new.info.build_id, "v1": old.info.build_id}
    assert tags_of(name) == before
    assert version_of(tracker.create(f"{name}:v1")) == "old"
    assert version_of(tracker.create(f"{name}:{old.info.build_id}")) == "old"

    assert Template.assign_tags(f"{name}:v1", ["stable", "spare"]).build_id == old.info.build_id
    assert version_of(tracker.create(f"{name}:stable")) == "old"
    Template.assign_tags(f"{name}:{new.info.build_id}", "stable")
    assert version_of(tracker.create(f"{name}:stable")) == "new"
    assert tags_of(name) == {**before, "stable": new.info.build_id, "spare": old.info.build_id}

    Template.remove_tags(name, "stable")
    assert Template.delete(f"{name}:spare")
    assert tags_of(name) == before
    with pytest.raises(e2b.SandboxException, match="404.*stable"):
        tracker.create(f"{name}:stable")
    with pytest.raises(e2b.TemplateException, match="404.*stable"):
        Template.assign_tags(f"{name}:stable", "other")


def test_templates_and_builds_are_listed_and_described(rebuilt: tuple[Built, Built, Sandbox]) -> None:
    old, new, _ = rebuilt
    listed = {info.names[0]: info for info in all_pages(Template.list(limit=1))}
    assert listed.keys() >= {"base", "code-interpreter-v1"}
    assert listed.keys() == {found["names"][0] for found in call("GET", "/templates", 200)}
    mine = listed[new.name]
    assert (mine.template_id, mine.build_id, mine.build_count) == (new.info.template_id, new.info.build_id, 2)
    assert (mine.build_status, mine.cpu_count, mine.memory_mb, mine.disk_size_mb) == ("ready", 1, 1024, 10240)

    described = Template.get_info(new.name)
    assert described == Template.get_info(new.info.template_id)
    assert described.default_build.build_id == new.info.build_id
    builds = all_pages(Template.list_builds(new.name, limit=1))
    assert [(build.build_id, build.tags) for build in builds] == [
        (new.info.build_id, ["default"]),
        (old.info.build_id, ["v1"]),
    ]
    assert Template.list_builds(new.name, tags=["v1"]).next_items() == builds[1:]
    assert Template.list_builds(new.name, statuses=[e2b.TemplateBuildStatus.ERROR]).next_items() == []


def test_a_name_exists_from_its_first_good_build_until_it_is_deleted(
    builder: Builder, tracker: Tracker, busybox_image: str
) -> None:
    build = builder.request()
    assert status_of(build)["status"] == "waiting" and not Template.exists(build.name)
    with pytest.raises(e2b.SandboxException, match=build.name):
        tracker.create(build.name)
    trigger(build, fromImage=busybox_image, steps=[{"type": "RUN", "args": ["echo old > /version"]}])
    assert outcome(build)["status"] == "ready" and Template.exists(build.name)

    with pytest.raises(BuildException, match="exit code 1"):
        builder.build(Template().from_image(busybox_image).run_cmd("false"), build.name)
    assert Template.exists(build.name)
    sbx = tracker.create(build.name)
    snapshot = sbx.create_snapshot().snapshot_id

    assert [Template.delete(build.name) for _ in range(2)] == [True, False]
    assert not Template.exists(build.name)
    assert build.template_id not in [info.template_id for info in all_pages(Template.list())]
    with pytest.raises(e2b.SandboxException, match="404"):
        tracker.create(build.name)
    for survivor in (sbx, tracker.create(snapshot)):
        assert lines(survivor, "echo 3 > /proc/sys/vm/drop_caches", "cat /version") == ["old"]


def test_a_template_builds_on_another_and_outlives_it(builder: Builder, tracker: Tracker, busybox_image: str) -> None:
    parent = builder.build(version(busybox_image, "old").set_envs({"A": "b"}).set_workdir("/tmp").set_user("app")).name
    child = builder.build(Template().from_template(parent).run_cmd("echo $A $(whoami) $(cat /version) > seen")).name
    Template.delete(parent)
    assert lines(tracker.create(child), "cat /tmp/seen", "echo $A $(whoami) $PWD") == ["b app old", "b app /tmp"]
    with pytest.raises(BuildException, match=parent):
        builder.build(Template().from_template(parent))


def test_bad_template_requests_get_code_and_message(builder: Builder, busybox_image: str) -> None:
    name = builder.name()
    for body, words in [
        ({}, "name"),
        ({"name": "a b"}, "name"),
        ({"name": f"{name}:a:b"}, "name"),
        ({"name": name, "tags": ["a/b"]}, "tag"),
        ({"name": name, "cpuCount": 0}, "cpuCount"),
        ({"name": name, "memoryMB": 1}, "memoryMB"),
        ({"name": name, "diskSizeMB": -1}, "diskSizeMB"),
    ]:
        assert words in call("POST", "/v3/templates", 400, body)["message"], body
    assert "base" in call("POST", "/v3/templates", 409, {"name": "base"})["message"]

    build, image = builder.request(), {"fromImage": busybox_image}
    for body, words in [
        ({**image, "fromTemplate": "base"}, "fromTemplate"),
        ({**image, "steps": [{"type": "EXPOSE", "args": ["80"]}]}, "step 1"),
        ({**image, "steps": [{"type": "RUN", "args": []}]}, "RUN"),
        ({**image, "steps": [{"type": "ENV", "args": ["A"]}]}, "ENV"),
        ({**image, "steps": [{"type": "COPY", "args": ["a", "b"]}]}, "filesHash"),
    ]:
        assert words in trigger(build, 400, **body)["message"], body

    for method, path, status in [
        ("GET", f"/templates/{build.template_id}/files/not-a-hash", 400),
        ("GET", f"/templates/{build.template_id}/builds/{uuid.uuid4()}/status", 404),
        ("GET", "/v2/templates/nothing", 404),
        ("GET", "/templates/nothing/builds", 404),
        ("GET", "/templates/nothing/tags", 404),
        ("GET", "/v2/templates?limit=0", 400),
    ]:
        assert call(method, path, status)["code"] == status
    assert "nothing" in call("POST", "/templates/nothing/push", 404, {"image": busybox_image})["message"]
    assert "image" in call("POST", "/templates/base/push", 400, {})["message"]


def test_an_upload_needs_its_link(builder: Builder) -> None:
    path = f"/templates/{builder.request().template_id}/files/{uuid.uuid4().hex * 2}"
    link = call("GET", path, 201)
    assert link["present"] is False
    assert request("PUT", urlsplit(link["url"]).path[:-1], b"data", headers={}).status == 403
    assert call("GET", path, 201)["present"] is False
