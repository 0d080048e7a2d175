"""Images from a registry: how they run, what they share, and pushing a disk back."""

import gzip
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
from building import CREATE_SECONDS, Builder, create, lines, outcome, push, refusal, start_image, trigger
from e2b import BuildException, PtySize, Sandbox, Template
from images import (
    BUSYBOX,
    Layer,
    busybox,
    debian,
    digest_of,
    file,
    folder,
    hard_link,
    layer,
    scratch,
    symlink,
    tar,
    unique,
    zstd,
)
from raw import request
from servers import PASSWORD, USERNAME, Registry, free_port
from states import Tracker, call, detail

CREDENTIALS = {"type": "registry", "username": USERNAME, "password": PASSWORD}
MIB = 1 << 20


def on_terminal(sandbox: Sandbox, line: str) -> str:
    terminal = sandbox.pty.create(PtySize(rows=24, cols=200), timeout=0)
    sandbox.pty.send_stdin(terminal.pid, f"{line}; exit 0\n".encode())
    shown: list[bytes] = []
    terminal.wait(on_pty=shown.append)
    return b"".join(shown).decode()


def test_a_busybox_image_is_pulled_and_runs_as_root(builder: Builder, tracker: Tracker, busybox_image: str) -> None:
    sbx = tracker.create(builder.build(Template().from_image(busybox_image)).name)
    assert lines(sbx, "id -u", "pwd", "echo $HOME", "id -u user") == ["0", "/", "/root", "1001"]
    assert sbx.files.read("/bin/busybox", format="bytes") == BUSYBOX.read_bytes()


@pytest.fixture(scope="module")
def configured(registry: Registry) -> Iterator[Sandbox]:
    """Its user has no account, and its working directory is in the second layer."""
    image = busybox().plus(
        layer(folder("srv"), folder("srv/work", uid=1234, gid=5678)),
        Env=["PATH=/opt/tools:/bin", "ODD=a=b  $c 'ü'", "EMPTY=", "LAID_OVER=image"],
        User="1234:5678",
        WorkingDir="/srv/work",
    )
    with Tracker() as tracker:
        yield start_image(tracker, registry.push(image), envs={"LAID_OVER": "sandbox"})


@pytest.mark.machine_only
def test_commands_get_the_settings_of_the_image(configured: Sandbox) -> None:
    printed = lines(configured, "id -u", "id -g", "pwd", 'printf "%s\\n" "$PATH" "$ODD" "${EMPTY-unset}" $LAID_OVER')
    assert printed == ["1234", "5678", "/srv/work", "/opt/tools:/bin", "a=b  $c 'ü'", "", "sandbox"]


@pytest.mark.machine_only
def test_a_command_overrides_them(configured: Sandbox) -> None:
    assert lines(configured, "id -G", "pwd", "echo $HOME", user="app") == ["1000 2000", "/srv/work", "/home/app"]
    assert lines(configured, "pwd", "echo $ODD", cwd="/tmp", envs={"ODD": "own"}) == ["/tmp", "own"]


@pytest.mark.machine_only
def test_a_terminal_gets_them(configured: Sandbox) -> None:
    shown = on_terminal(configured, 'echo "<$(id -u):$(id -g) $PWD $PATH $ODD>"')
    assert "<1234:5678 /srv/work /opt/tools:/bin a=b  $c 'ü'>" in shown


@pytest.mark.machine_only
def test_files_get_them(configured: Sandbox) -> None:
    configured.files.write("/srv/work/new/note", "text")
    # As on E2B, only the empty path means the working directory. A relative one starts at the home.
    assert [entry.path for entry in configured.files.list("")] == ["/srv/work/new"]
    assert lines(configured, "stat -c %u:%g new new/note", "cat new/note") == ["1234:5678", "1234:5678", "text"]


@pytest.mark.machine_only
def test_the_path_of_the_image_outlasts_debians_login_shell(tracker: Tracker, registry: Registry) -> None:
    path = "/opt/venv/bin:/usr/bin"
    tool = layer(file("opt/venv/bin/python3", "#!/bin/sh\necho from the venv\n", 0o755))
    sbx = start_image(tracker, registry.push(debian().plus(tool, Env=[f"PATH={path}"], User="1000")))
    assert lines(sbx, "echo $PATH", "python3", "echo $USER $HOME", "pwd") == [
        path,
        "from the venv",
        "user /home/user",
        "/",
    ]
    assert lines(sbx, "echo $PATH", user="root") == [path]
    assert f"<{path} from the venv>" in on_terminal(sbx, 'echo "<$PATH $(python3)>"')
    assert registry.downloads(debian().layers[0].digest) == []


@pytest.mark.machine_only
def test_a_distroless_image_needs_no_shell_and_no_accounts(tracker: Tracker, registry: Registry) -> None:
    image = scratch(
        file("app/uname", BUSYBOX.read_bytes(), 0o755),
        folder("work", uid=65532),
        User="65532",
        WorkingDir="/work",
    )
    sbx = start_image(tracker, registry.push(image))
    assert lines(sbx, "/app/uname -m", "echo written > out") == ["x86_64"]
    assert sbx.files.read("/work/out") == "written\n"
    assert "Uid:\t65532\t" in sbx.commands.run('while read -r l; do echo "$l"; done < /proc/self/status').stdout
    assert "<x86_64>" in on_terminal(sbx, 'echo "<$(/app/uname -m)>"')


@pytest.mark.machine_only
def test_layers_of_every_compression_apply_in_order(tracker: Tracker, registry: Registry) -> None:
    lower = layer(
        *(file(f"t/{path}", "lower") for path in ("kept", "gone", "opaque/old", "tree/deep/leaf", "was-file")),
        file("t/first", "linked", 0o4750, uid=70000, gid=70001),
        hard_link("t/second", "t/first", 0o4750, uid=70000, gid=70001),
        file("t/noted", xattrs={"user.note": "kept"}),
        symlink("t/link", "kept"),
        compression="zstd",
    )
    middle = layer(
        file("t/.wh.gone"),
        file("t/.wh.tree"),
        file("t/opaque/new", "middle"),
        file("t/opaque/.wh..wh..opq"),
        folder("t/was-file"),
        compression="gzip",
    )
    sbx = start_image(
        tracker, registry.push(busybox().plus(lower, middle, layer(file("t/kept", "top"), compression=None)))
    )
    found = "./first ./kept ./link ./noted ./opaque ./opaque/new ./second ./was-file"
    assert lines(sbx, "find . -mindepth 1 | sort", cwd="/t") == found.split()
    assert lines(
        sbx,
        "cat link; echo",
        "stat -c %F was-file",
        "stat -c '%h %a %u:%g %Y' second",
        "getfattr -n user.note noted | grep =",
        cwd="/t",
    ) == ["top", "directory", "2 4750 70000:70001 1700000000", 'user.note="kept"']


@pytest.mark.machine_only
def test_an_index_gives_its_amd64_image_and_only_a_new_layer_is_downloaded(
    tracker: Tracker, registry: Registry, busybox_image: str
) -> None:
    start_image(tracker, busybox_image)
    arm, amd = (busybox().plus(layer(file("arch", name), unique())) for name in ("arm64", "amd64"))
    reference = registry.push(replace(arm, architecture="arm64"), amd)
    assert start_image(tracker, reference).files.read("/arch") == "amd64"
    blobs = [one.path.rpartition("/")[2] for one in registry.served(reference) if "/blobs/" in one.path]
    assert sorted(blobs) == sorted([amd.config.digest, amd.layers[1].digest])


@pytest.mark.machine_only
def test_concurrent_creates_share_one_conversion(tracker: Tracker, registry: Registry) -> None:
    # Whatever a conversion makes has a change time of its own, which a second one would not repeat.
    image = busybox().plus(layer(unique()))
    reference = registry.push(image)
    with ThreadPoolExecutor(6) as pool:
        sandboxes = list(pool.map(lambda _: start_image(tracker, reference), range(6)))
    assert len(tracker.listed()) == 6
    assert len({tuple(lines(sbx, "cat /unique; echo", "stat -c %z /unique")) for sbx in sandboxes}) == 1
    assert len(registry.downloads(image.layers[1].digest)) == 1


@pytest.mark.machine_only
def test_a_create_names_an_image_by_field_by_digest_or_in_metadata(tracker: Tracker, busybox_image: str) -> None:
    by_digest = f"{busybox_image.removesuffix(':latest')}@{busybox().manifest.digest}"
    by_metadata = tracker.create(metadata={"aenv.image": busybox_image, "size": "md"}, request_timeout=CREATE_SECONDS)
    assert by_metadata.get_info().metadata == {**tracker.metadata, "aenv.image": busybox_image, "size": "md"}
    for sbx in (by_metadata, create(tracker, image=busybox_image), create(tracker, image=by_digest)):
        assert "extra:x:2000:app\n" in sbx.files.read("/etc/group")


@pytest.mark.machine_only
def test_a_create_chooses_its_sizes(tracker: Tracker, busybox_image: str) -> None:
    sizes = {"cpuCount": 2, "memoryMB": 512, "diskSizeMB": 20480}
    metadata = {f"aenv.{name}": str(size) for name, size in sizes.items()}
    for sbx in (
        create(tracker, image=busybox_image, **sizes),
        start_image(tracker, busybox_image, metadata=metadata),
        tracker.create(
            cpu_count=2, memory_mb=512, metadata={"aenv.diskSizeMB": "20480"}, request_timeout=CREATE_SECONDS
        ),
    ):
        assert detail(sbx).items() >= sizes.items()
        cpus, memory = lines(sbx, "nproc", "grep MemTotal /proc/meminfo", "fallocate -l 15G /tmp/large")
        assert cpus == "2" and 400 << 10 < int(memory.split()[1]) <= 512 << 10
    assert lines(start_image(tracker, busybox_image), "nproc", "fallocate -l 15G /tmp/large || echo full") == [
        "1",
        "full",
    ]


@pytest.mark.machine_only
def test_an_uploaded_archive_is_an_image(builder: Builder, tracker: Tracker) -> None:
    archive = gzip.compress(busybox().plus(Env=[f"FROM={(mark := uuid.uuid4().hex)}"]).archive(), compresslevel=1)
    build, content = builder.request(), hashlib.sha256(archive).hexdigest()
    link = urlsplit(call("GET", f"/templates/{build.template_id}/files/{content}", 201)["url"])
    assert request("PUT", f"{link.path}?{link.query}", archive, headers={}).status // 100 == 2
    trigger(build, fromArchive=content)
    assert outcome(build)["status"] == "ready"
    assert lines(tracker.create(build.name), "echo $FROM") == [mark]


def layers_of(registry: Registry, reference: str) -> list[dict]:
    return registry.manifest(reference).json()["layers"]


def bytes_read(registry: Registry, reference: str) -> int:
    """Of the layers of a pushed image, none of which may have been asked for whole."""
    digests = tuple(found["digest"] for found in layers_of(registry, reference))
    reads = [one for one in registry.served(reference) if one.method == "GET" and one.path.endswith(digests)]
    assert {one.status for one in reads} == {206}
    return sum(one.bytes for one in reads)


def test_a_pushed_snapshot_has_its_unsynced_writes(tracker: Tracker, registry: Registry, busybox_image: str) -> None:
    source, reference, text = start_image(tracker, busybox_image), registry.reference(), uuid.uuid4().hex
    lines(source, f"echo {text} > /unsynced", "rm /bin/vi")
    snapshot = source.create_snapshot().snapshot_id
    source.files.write("/later", "not in the snapshot")
    assert push(snapshot, reference)["digest"] == digest_of(registry.manifest(reference).body)

    sbx = start_image(tracker, reference)
    assert lines(sbx, "cat /unsynced", "ls /later /bin/vi || true") == [text]
    assert bytes_read(registry, reference) > 0


@pytest.mark.machine_only
def test_a_pushed_template_starts_without_a_download(builder: Builder, tracker: Tracker, registry: Registry) -> None:
    ballast = os.urandom(32 * MIB)
    image = busybox().plus(
        layer(file("ballast", ballast), compression=None), Env=["A=b"], User="app", WorkingDir="/tmp"
    )
    template, reference = builder.build(Template().from_image(registry.push(image))).name, registry.reference()
    pushed, layers = push(template, reference), layers_of(registry, reference)
    assert (pushed["image"], pushed["layers"]) == (reference, len(layers))
    assert pushed["uploadedBytes"] == sum(found["size"] for found in layers) > len(ballast)
    assert push(template, reference) == {**pushed, "uploadedBytes": 0}
    Template.delete(template)

    sbx = start_image(tracker, reference)
    assert lines(sbx, "echo $A $(whoami) $PWD") == ["b app /tmp"]
    assert bytes_read(registry, reference) < len(ballast) / 2
    assert digest_of(sbx.files.read("/ballast", format="bytes")) == digest_of(ballast)
    assert bytes_read(registry, reference) > len(ballast)


@pytest.mark.machine_only
def test_a_pushed_image_is_built_on_and_pushed_again(
    builder: Builder, tracker: Tracker, registry: Registry, busybox_image: str
) -> None:
    references = [busybox_image]
    for word in ("one", "two"):
        built = builder.build(Template().from_image(references[-1]).run_cmd(f"echo {word} >> /words"))
        references.append(push(built.name, registry.reference())["image"])
    assert layers_of(registry, references[2])[:-1] == layers_of(registry, references[1])
    assert lines(start_image(tracker, references[2]), "cat /words") == ["one", "two"]


@pytest.mark.machine_only
def test_a_private_registry_wants_credentials_every_time(
    builder: Builder, tracker: Tracker, private_registry: Registry
) -> None:
    reference = private_registry.push(busybox().plus(layer(file("private", "yes"), unique())))
    wrong = {**CREDENTIALS, "password": "not-the-password"}
    template = builder.build(Template().from_image(reference, USERNAME, PASSWORD))
    sbx = create(tracker, image=reference, imageRegistry=CREDENTIALS)
    assert sbx.files.read("/private") == "yes"
    assert PASSWORD not in json.dumps([template.log, detail(sbx)])

    # The node has the image by now.
    for given in ({}, {"imageRegistry": wrong}):
        message = refusal(tracker, 400, image=reference, **given)
        assert "credentials" in message and wrong["password"] not in message
        assert "credentials" in push(template.name, private_registry.reference(), 400, **given)["message"]
    with pytest.raises(BuildException, match="credentials"):
        builder.build(Template().from_image(reference, USERNAME, wrong["password"]))

    pushed = push(template.name, private_registry.reference(), imageRegistry=CREDENTIALS)["image"]
    assert create(tracker, image=pushed, imageRegistry=CREDENTIALS).files.read("/private") == "yes"


@pytest.mark.machine_only
def test_a_damaged_layer_is_refused_until_it_is_mended(tracker: Tracker, registry: Registry) -> None:
    top = layer(file("data", "whole"), unique(), compression=None)
    reference = registry.push(busybox().plus(top))
    stored = registry.blob_file(top.digest)
    stored.write_bytes(top.data.replace(b"whole", b"wrong"))
    message = refusal(tracker, 400, image=reference)
    assert "digest" in message and top.digest[7:19] in message
    stored.write_bytes(top.data[:1000])
    assert "truncated" in refusal(tracker, 400, image=reference)
    stored.write_bytes(top.data)
    assert start_image(tracker, reference).files.read("/data") == "whole"


def bomb() -> Layer:
    """2 GiB of zeros in one file. It has to be refused before its diff id could be checked."""
    info, _ = file("zeros", size=2048 * MIB)
    frames = zstd(info.tobuf()) + zstd(bytes(16 * MIB)) * 128 + zstd(bytes(1024))
    return replace(layer(unique(), compression="zstd"), data=frames)


BAD_LAYERS = {
    "wrong diff id": (lambda: replace(layer(unique()), diff_id=digest_of(tar(unique()))), "digest"),
    "path out of the root": (lambda: layer(file("tmp/../../outside")), "outside.*escapes"),
    "hard link out of the root": (lambda: layer(hard_link("link", "../outside")), "outside.*escapes"),
    "bomb": (bomb, "decompression bomb"),
}


@pytest.mark.machine_only
@pytest.mark.parametrize("fault", BAD_LAYERS)
def test_a_bad_layer_is_refused(tracker: Tracker, registry: Registry, fault: str) -> None:
    make, words = BAD_LAYERS[fault]
    reference = registry.push(busybox().plus(make()))
    assert re.search(words, refusal(tracker, 400, image=reference))


@pytest.mark.machine_only
def test_settings_that_cannot_work_are_refused(tracker: Tracker, registry: Registry) -> None:
    assert "ghost" in refusal(tracker, 400, image=registry.push(busybox().plus(User="ghost")))
    assert "/etc/passwd" in refusal(tracker, 400, image=registry.push(busybox().plus(WorkingDir="/etc/passwd")))
    assert "at least 10240 MiB" in refusal(tracker, 400, templateID="base", diskSizeMB=1024)


@pytest.mark.machine_only
def test_another_architecture_is_refused_before_any_download(tracker: Tracker, registry: Registry) -> None:
    arm, power = (replace(scratch(unique()), architecture=name) for name in ("arm64", "ppc64le"))
    for offered in ([arm], [arm, power]):
        message = refusal(tracker, 400, image=registry.push(*offered))
        assert all(word in message for word in ("architecture", *(image.architecture for image in offered)))
    assert registry.downloads(arm.layers[0].digest) == []


@pytest.mark.machine_only
def test_an_image_that_cannot_be_had_is_named(builder: Builder, tracker: Tracker, busybox_image: str) -> None:
    repository = busybox_image.removesuffix(":latest")
    message = refusal(tracker, 404, image=f"{repository}:no-such-tag")
    assert "no-such-tag" in message and "was not found" in message
    assert "was not found" in refusal(tracker, 404, image=f"{repository}@{digest_of(b'')}")
    assert "Upper Case" in refusal(tracker, 400, image=f"{repository}/Upper Case")
    down = f"127.0.0.1:{free_port()}"
    assert down in refusal(tracker, 503, image=f"{down}/any")

    build = builder.request()
    trigger(build, fromImage=f"{repository}:no-such-tag")
    reason = outcome(build)["reason"]
    assert reason["step"] == "base" and "no-such-tag" in reason["message"] and "was not found" in reason["message"]
