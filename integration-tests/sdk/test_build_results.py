"""What a build makes, where Docker or E2B has a rule for it."""

import os
import shutil
import uuid
from pathlib import Path
from urllib.parse import quote

import pytest
from building import Builder, create, lines, outcome, refusal, trigger
from e2b import Template
from images import Image, busybox, file, folder, layer, scratch, tar, unique
from nodes import Node
from servers import Registry
from states import Tracker, call
from test_cli import output

pytestmark = pytest.mark.machine_only
DRAW = "cat /proc/sys/kernel/random/uuid"


def test_add_keeps_owners_and_a_tag_is_a_further_name(
    builder: Builder, tracker: Tracker, busybox_image: str, tmp_path: Path
) -> None:
    owned = {"uid": 1234, "gid": 4321}
    (tmp_path / "a.tar").write_bytes(tar(folder("d", **owned), file("d/f", mode=0o4755, **owned), file("implied/f")))
    (tmp_path / "Dockerfile").write_text(f"FROM {busybox_image}\nADD a.tar /opt/\nADD --chown=app a.tar /given/\n")
    output("build", tmp_path, "--name", name := builder.name(), "--tag", "stable")
    tags = call("GET", f"/templates/{name}/tags", 200)
    assert [tag["tag"] for tag in tags] == ["default", "stable"] and tags[0]["buildID"] == tags[1]["buildID"]
    assert lines(tracker.create(name), "stat -c '%u:%g %a' /opt /opt/d /opt/d/f /opt/implied /given/d/f") == [
        *("0:0 755", "1234:4321 755", "1234:4321 4755", "0:0 755", "1000:1000 4755")
    ]


@pytest.mark.parametrize("client", ["sdk", "cli"])
def test_a_copy_that_runs_has_its_sources_times(
    builder: Builder, tracker: Tracker, busybox_image: str, tmp_path: Path, client: str
) -> None:
    (source := tmp_path / "in").write_text(uuid.uuid4().hex)

    def build(time: float, variable: str) -> str:
        os.utime(source, (time, time))
        if client == "sdk":
            template = Template(tmp_path).from_image(busybox_image).set_envs({"A": variable}).copy("in", "/in")
            name = builder.build(template).name
        else:
            (tmp_path / "Dockerfile").write_text(f"FROM {busybox_image}\nENV A={variable}\nCOPY in /in\n")
            output("build", tmp_path, "--name", name := builder.name())
        return name

    def time_in(template: str) -> str:
        return lines(tracker.create(template), "TZ=UTC stat -c %y /in")[0][:21]

    build(1_000_000_000, "first")
    assert time_in(build(1_500_000_000.5, "first")) == "2001-09-09 01:46:40.0", "new times alone run no step"
    assert time_in(build(1_500_000_000.5, "second")) == "2017-07-14 02:40:00.5"


def test_an_account_that_a_user_step_names_is_made(builder: Builder, tracker: Tracker, registry: Registry) -> None:
    useradd = file("bin/useradd", "#!/bin/sh\n! id $1 && echo $1:x:1500:1500::/:/bin/sh >> /etc/passwd\n", 0o755)
    image = registry.push(busybox().plus(layer(file("etc/skel/.greeting", "hello\n"), useradd)))
    template = Template().from_image(image).set_user("trainer").run_cmd("id -un > ~/ran")
    template = template.set_user("own").run_cmd("useradd own", user="root").set_user("last")
    sbx = tracker.create(builder.build(template).name)
    assert lines(sbx, "id -un", "touch ~/mine", "cat ~/.greeting /home/trainer/ran", "id -u own") == [
        *("last", "hello", "trainer", "1500")
    ]
    build = builder.request()
    trigger(build, fromImage=image, steps=[{"type": "USER", "args": ["../up"]}])
    assert "its name must be" in outcome(build)["reason"]["message"]


def test_a_relative_working_dir_is_built_on_but_not_run(builder: Builder, tracker: Tracker, registry: Registry) -> None:
    image = registry.push(busybox().plus(WorkingDir="rel"))
    assert "WorkingDir" in refusal(tracker, 400, image=image)
    trigger(build := builder.request(), fromImage=image)
    assert "WorkingDir" in outcome(build)["reason"]["message"]
    name = builder.build(Template().from_image(image).set_envs({"A": "a"})).name
    assert lines(tracker.create(name), "pwd") == ["/rel"]


def test_the_default_user_enters_every_disk_and_owns_a_writable_drive(tracker: Tracker, registry: Registry) -> None:
    closed = folder("./", 0o700)
    image = registry.push(busybox().plus(layer(folder("./", 0o700, uid=7)), User="app"))
    data = {"image": registry.push(scratch(closed, file("name", "data\n"))), "sizeMB": 256}
    # The sizes of test_drives.py, which saves a boot.
    drives = [{**data, "mountPath": "/ro"}, {**data, "mountPath": "/rw", "readOnly": False}, data]
    sbx = create(tracker, image=image, drives=drives)
    assert lines(sbx, "id -un", "stat -c '%u:%g %a' /", "cp /ro/name /rw/copy", "cat /rw/copy") == [
        *("app", "0:0 755", "data")
    ]


def test_each_build_runs_its_own_start_command(builder: Builder, tracker: Tracker, busybox_image: str) -> None:
    template = Template().from_image(busybox_image).set_start_cmd(f"{DRAW} > /drawn", "test -s /drawn")
    first, second = (tracker.create(builder.build(template).name).files.read("/drawn") for _ in range(2))
    assert first != second


def test_a_start_commands_connection_is_reset(
    builder: Builder, tracker: Tracker, registry: Registry, busybox_image: str
) -> None:
    start = "exec 3<>/dev/tcp/registry.internal/5000 && touch /connected && { read -r _ <&3; touch /ended; }"
    sbx = tracker.create(builder.build(Template().from_image(busybox_image).set_start_cmd(start, "ls /connected")).name)
    assert lines(sbx, "grep -c ':1388 01' /proc/net/tcp || true", "until ls /ended; do sleep 0.1; done") == [
        *("0", "/ended")
    ]


def test_a_snapshot_cannot_take_the_name_of_an_unfinished_build(
    builder: Builder, tracker: Tracker, busybox_image: str
) -> None:
    sbx, build = create(tracker, image=busybox_image), builder.request()

    def snapshot(name: str, status: int) -> None:
        call("POST", f"/sandboxes/{sbx.sandbox_id}/snapshots", status, {"name": name})

    for name in (build.name, f"{build.name}:v1", build.template_id):
        snapshot(name, 409)
    trigger(build, fromImage=busybox_image, steps=[{"type": "RUN", "args": ["sleep 9999"]}])
    snapshot(build.name, 409)
    call("DELETE", f"/templates/{build.name}", 204)
    snapshot(build.name, 201)
    call("POST", "/v3/templates", 409, {"name": build.name})


def test_warm_makes_an_image_ready_to_start(tracker: Tracker, registry: Registry) -> None:
    image = busybox().plus(layer(unique()))
    name = f"docker://{registry.push(image)}"
    assert output("template", "warm", name).startswith(f"{name}: fetched ")
    assert len(registry.downloads(image.layers[-1].digest)) == 1
    create(tracker, templateID=name)
    assert len(registry.downloads(image.layers[-1].digest)) == 1
    assert "timeout" in call("POST", f"/templates/{quote(name, safe='')}/warm", 400, {"timeout": 5})["message"]


def empty_files(prefix: str, count: int, compression: str | None) -> Image:
    return Image((layer(*(file(f"{prefix}/{n % 50}/{n}") for n in range(count)), compression=compression),))


@pytest.mark.full
def test_a_disk_grows_for_inodes(registry: Registry) -> None:
    """A disk of 256 MiB has 65,536. Nobody counts the files of a plain tar beforehand."""
    crowded = busybox().plus(*empty_files("a", 40_000, None).layers, *empty_files("b", 27_000, None).layers)
    tight = busybox().plus(*crowded.layers[1:2], *empty_files("c", 5_000, None).layers)
    with Node(AENV_DISK_MB="256") as node:
        body = {"image": registry.push(crowded), "diskSizeMB": 256}
        assert "inodes for only 65536 files" in node.call("POST", "/v2/sandboxes", 400, body)["message"]
        for image, files in ((crowded, 67_000), (tight, 45_000)):
            sbx = node.create(f"docker://{registry.push(image)}")
            found, inodes = lines(sbx, "find /[abc] -type f | wc -l", "stat -f -c '%c %d' /")
            total, free = map(int, inodes.split())
            assert int(found) == files and free > total / 3


@pytest.mark.full
def test_e2bs_rule_for_users_is_a_setting(registry: Registry, tmp_path: Path) -> None:
    (tmp_path / "note").write_text("")
    template = Template(tmp_path).from_image(registry.push(busybox().plus(WorkingDir="/tmp")))
    template = template.copy("note", "first").run_cmd("echo more >> first").set_user("app").copy("note", "/second")
    with Node(AENV_BUILD_USER="e2b") as node:
        node.sdk.Template.build(template, "ported")
        assert lines(node.create("ported"), "stat -c %U /home/user/first /second") == ["user", "app"]


@pytest.mark.full
def test_nodes_on_one_store_give_a_name_to_one_thing(busybox_image: str) -> None:
    store = Path("/var/tmp", f"aenv-store.{uuid.uuid4().hex}")
    store.mkdir()
    store.chmod(0o777)
    try:
        with Node(AENV_STORE=str(store)) as one, Node(AENV_STORE=str(store)) as other:
            one.call("POST", "/v3/templates", 202, {"name": "unfinished"})
            one.build("finished", busybox_image)
            snapshots = f"/sandboxes/{other.create(f'docker://{busybox_image}').sandbox_id}/snapshots"
            for name in ("unfinished", "finished"):
                other.call("POST", snapshots, 409, {"name": name})
            one.call("DELETE", "/templates/unfinished", 204)
            other.call("POST", snapshots, 201, {"name": "unfinished", "waitFor": "store"})
            one.call("POST", "/v3/templates", 409, {"name": "unfinished"})
    finally:
        shutil.rmtree(store)
