"""Drives from images. Most tests use one set, of one size, since each other one costs the node a boot."""

import json
from typing import Any

import pytest
from building import CREATE_SECONDS, Builder, create, lines, push, refusal
from e2b import Sandbox, Template, wait_for_file
from images import file, folder, scratch
from servers import Registry
from states import Tracker, roll_back

Drives = list[dict[str, Any]]
NOTE = "/mnt/work space/note"


@pytest.fixture(scope="module")
def drives(registry: Registry) -> Drives:
    data = registry.push(scratch(file("name", "data\n")))
    work = registry.push(scratch(file("note", "work\n"), folder("own", uid=1000)))
    return [
        {"image": data, "mountPath": "/data", "sizeMB": 256},
        {"image": work, "mountPath": "/mnt/work space", "readOnly": False, "sizeMB": 256},
        {"image": data, "sizeMB": 256},
    ]


@pytest.fixture
def sbx(tracker: Tracker, busybox_image: str, drives: Drives) -> Sandbox:
    return create(tracker, image=busybox_image, drives=drives)


def on_drives(sandbox: Sandbox) -> list[str]:
    """Read from the devices, and not from what the guest remembers of them."""
    return lines(sandbox, "sync", "echo 3 > /proc/sys/vm/drop_caches", f"cat /data/name '{NOTE}'", user="root")


def test_drives_follow_a_snapshot_and_a_fork(tracker: Tracker, sbx: Sandbox) -> None:
    lines(sbx, f"echo synced > '{NOTE}'", "sync", f"echo unsynced >> '{NOTE}'", "! touch /data/new")
    snapshot = sbx.create_snapshot().snapshot_id
    [child] = tracker.fork(sbx)
    child.files.write(NOTE, "child\n")
    assert on_drives(child) == ["data", "child"]
    assert on_drives(sbx) == on_drives(tracker.create(snapshot)) == ["data", "synced", "unsynced"]


@pytest.mark.machine_only
def test_drives_come_in_order_and_are_mounted_where_asked(sbx: Sandbox) -> None:
    mounts = [line.split() for line in lines(sbx, "grep '^/dev/vd[b-z]' /proc/mounts")]
    assert [(device, path, options[:2]) for device, path, _, options, *_ in mounts] == [
        ("/dev/vdb", "/data", "ro"),
        ("/dev/vdc", "/mnt/work\\040space", "rw"),
    ]
    assert lines(sbx, "ls /sys/block | grep vd", "blockdev --getsize64 /dev/vdc") == [
        *("vda", "vdb", "vdc", "vdd"),
        str(256 << 20),
    ]
    assert lines(sbx, "mkdir /third", "mount -t ext4 -o ro /dev/vdd /third", "cat /third/name") == ["data"]


@pytest.mark.machine_only
def test_root_cannot_write_to_a_read_only_drive(sbx: Sandbox) -> None:
    attempts = [
        "echo changed > /data/name",
        "mount -o remount,rw /data && echo changed > /data/name",
        "blockdev --setrw /dev/vdb; dd if=/dev/zero of=/dev/vdb bs=4096 count=1 conv=fsync",
    ]
    assert lines(sbx, *(f"({attempt}) || echo refused" for attempt in attempts)) == ["refused"] * 3
    assert on_drives(sbx) == ["data", "work"]


@pytest.mark.machine_only
def test_a_writable_drive_is_private_and_has_its_size(
    tracker: Tracker, sbx: Sandbox, busybox_image: str, drives: Drives
) -> None:
    sbx.files.write(NOTE, "changed\n")
    fill = ["fallocate -l 150M own/fits", "fallocate -l 150M own/more || echo full"]
    assert lines(sbx, *fill, cwd="/mnt/work space", user="app") == ["full"]
    assert on_drives(sbx) == ["data", "changed"]
    assert on_drives(create(tracker, image=busybox_image, drives=drives)) == ["data", "work"]


@pytest.mark.machine_only
def test_drives_follow_a_pause_a_rollback_and_a_boot(sbx: Sandbox) -> None:
    sbx.files.write(NOTE, "first\n")
    snapshot = sbx.create_snapshot().snapshot_id
    sbx.files.write(NOTE, "second\n")
    sbx.pause()
    assert on_drives(sbx.connect()) == ["data", "second"]
    roll_back(sbx, snapshot)
    assert on_drives(sbx) == ["data", "first"]
    sbx.files.write(NOTE, "third\n")
    sbx.pause(keep_memory=False)
    assert on_drives(sbx.connect(request_timeout=CREATE_SECONDS)) == ["data", "third"]


@pytest.mark.machine_only
def test_a_template_takes_drives_from_metadata_and_keeps_its_start_command(
    builder: Builder, tracker: Tracker, busybox_image: str, drives: Drives
) -> None:
    template = Template().from_image(busybox_image).set_envs({"KEPT": "yes"})
    built = builder.build(template.set_start_cmd("touch /dev/shm/up; exec sleep 9999", wait_for_file("/dev/shm/up")))
    login = {"imageRegistry": {"type": "registry", "username": "someone", "password": "not for listings"}}
    metadata = {"aenv.drives": json.dumps([{**drive, **login} for drive in drives])}
    sbx = tracker.create(built.name, metadata=metadata, request_timeout=CREATE_SECONDS)
    assert json.loads(sbx.get_info().metadata["aenv.drives"]) == drives
    assert on_drives(sbx) == ["data", "work"]
    assert lines(sbx, "echo $KEPT", "ls /dev/shm", "ps | grep -c '[s]leep 999[9]'") == ["yes", "up", "1"]


@pytest.mark.machine_only
def test_a_drive_needs_no_size_and_may_be_a_pushed_image(
    builder: Builder, tracker: Tracker, registry: Registry, busybox_image: str, drives: Drives
) -> None:
    pushed = push(builder.build(Template().from_image(busybox_image)).name, registry.reference())["image"]
    wanted = [{"image": drives[0]["image"], "mountPath": "/data"}, {"image": pushed, "mountPath": "/pushed"}]
    sbx = create(tracker, templateID="base", drives=wanted)
    assert lines(sbx, "/pushed/bin/busybox cat /data/name") == ["data"]


@pytest.mark.machine_only
def test_bad_drives_are_refused(tracker: Tracker, busybox_image: str) -> None:
    drive = {"image": busybox_image}
    for bad, status, words in [
        ([drive] * 9, 400, "8"),
        ([{"mountPath": "/data"}], 400, "image"),
        ([{**drive, "mountPath": "relative"}], 400, "mountPath"),
        ([{**drive, "mountPath": "/"}], 400, "mountPath"),
        ([{**drive, "mountPath": "/data"}] * 2, 400, "earlier drive"),
        ([drive, {**drive, "sizeMB": 0}], 400, "drive 2"),
        ([{"image": busybox_image.replace(":latest", ":absent")}], 404, "absent"),
    ]:
        assert words in refusal(tracker, status, image=busybox_image, drives=bad)
    assert "aenv.drives" in refusal(tracker, 400, templateID="base", metadata={"aenv.drives": "[{"})
    snapshot = create(tracker, image=busybox_image).create_snapshot().snapshot_id
    for change in ({"drives": [drive]}, {"memoryMB": 512}):
        assert "snapshot" in refusal(tracker, 400, templateID=snapshot, **change)
