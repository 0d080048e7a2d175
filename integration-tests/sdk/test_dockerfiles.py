"""Dockerfiles build what Docker builds, through `aenv` and through the API."""

import gzip
import hashlib
import os
import subprocess
import time
import urllib.request
import uuid

import images
import pytest
from build_parity import CASES, DATA, OPTIONS, PORT, REPORT, SECRET, recorded, serving, write_context
from building import lines, outcome, trigger
from node_host import on_node
from states import call
from test_cli import aenv

machine_only = pytest.mark.machine_only
DRAW = "cat /proc/sys/kernel/random/uuid"


@pytest.fixture
def build(builder, tmp_path):
    """Builds the context in `tmp_path`, and returns the template's name and the log."""

    def build(dockerfile=None, *options, succeeds=True, **variables):
        if dockerfile is not None:
            (tmp_path / "Dockerfile").write_text(dockerfile)
        name = builder.name()
        done = aenv("build", "--name", name, *options, cwd=tmp_path, env={**os.environ, **variables})
        assert done.returncode == (0 if succeeds else 1), done.stderr.decode()
        return name, done.stderr.decode()

    return build


# The lab does not reach the server of the downloads.
@pytest.mark.slow_in_lab
@pytest.mark.parametrize("case", [pytest.param(case, marks=[machine_only] * (case == "add")) for case in CASES])
def test_a_build_gives_what_docker_gives(case, build, tracker, registry, busybox_image, tmp_path):
    write_context(tmp_path, case, busybox_image, registry.push(DATA))
    with serving(tmp_path / "served"):
        name, _ = build(None, *OPTIONS)
        _, again = build(None, *OPTIONS)
    assert tracker.create(name).commands.run(REPORT, timeout=300).stdout.splitlines() == recorded()[case]
    steps = [line for line in again.splitlines() if any(word in line for word in (" RUN ", " COPY ", " ADD "))]
    assert steps and all(" CACHED " in line for line in steps) and "CACHED snapshot" in again


@machine_only
def test_a_secret_reaches_no_layer_snapshot_key_or_log(build, tracker, busybox_image):
    dockerfile = f"""FROM {busybox_image}
        RUN --mount=type=secret,id=file,required --mount=type=secret,id=VARIABLE,env=KEY \\
            echo "{uuid.uuid4()} $(cat /run/secrets/file) and $KEY" && {DRAW} >/drawn
        RUN echo "${{KEY-unset}}" $(ls /run) >/later"""
    options = ("--secret", "id=file,env=FIRST", "--secret", "id=VARIABLE")
    first, second = (SECRET + uuid.uuid4().hex for _ in range(2))
    began = int(time.time()) - 1
    name, log = build(dockerfile, *options, FIRST=first, VARIABLE=second)
    assert "*** and ***" in log
    drawn = lines(tracker.create(name), "cat /drawn /later")
    assert drawn[1] == "unset"
    again, _ = build(None, *options, FIRST="another", VARIABLE="value")
    assert lines(tracker.create(again), "cat /drawn /later") == drawn

    # The node's recent files are uncompressed, as the number that the step wrote shows.
    # A sparse tar leaves out their holes, which are slow to search.
    search = 'find "$AENV_HOME" -type f -newermt "$1" -print0 | tar -cS --null -T - 2>/dev/null | grep -aoF "$2"'
    found = on_node("sh", "-c", search, "sh", f"@{began}", "\n".join((drawn[0], first, second)))
    assert set(found.split()) == {drawn[0]}
    assert 'requires the secret "file"' in build(None, succeeds=False)[1]


@machine_only
def test_a_cache_mount_outlives_its_build_until_no_cache(build, tracker, busybox_image):
    dockerfile = f"""FROM {busybox_image}
        ARG WORD
        RUN --mount=type=cache,id={uuid.uuid4()},target=/cache echo $WORD >>/cache/words && echo words: $(cat /cache/words)"""
    logs = [
        build(dockerfile, "--build-arg", f"WORD={word}", *more)[1] for word, *more in ("a", "b", ("c", "--no-cache"))
    ]
    assert [log.rpartition("words: ")[2].splitlines()[0] for log in logs] == ["a", "a b", "c"]


@machine_only
def test_add_and_run_reach_only_what_they_may(build, busybox_image, tmp_path):
    (tmp_path / "file").write_text("text")
    url, closed = f"http://trainer.internal:{PORT}", f"http://127.0.0.1:{PORT}/file"

    def failure(step):
        return build(f"FROM {busybox_image}\n{step}", succeeds=False)[1].rpartition("aenv: ")[2]

    with serving(tmp_path):
        assert "Dockerfile, line 2: step 1 (ADD" in (refused := failure(f"ADD {closed} /"))
        assert "closed to guests" in refused and "closed to guests" in failure(f"ADD {url}/redirect?{closed} /")
        assert "404" in failure(f"ADD {url}/missing /")
        assert hashlib.sha256(b"text").hexdigest() in failure(f"ADD --checksum=sha256:{'0' * 64} {url}/file /")
        fetch = f"wget -q -T 5 {url}/file"
        assert "line 3: step 2" in failure(f"RUN {fetch} && rm file\nRUN --network=none {fetch}")
    assert "find /absent in the source" in failure(f"COPY --from={busybox_image} /absent /")


@machine_only
def test_the_api_takes_a_dockerfile_and_any_tar_as_its_context(builder, tracker, busybox_image):
    base = builder.name()
    assert aenv("pull", busybox_image, "--name", base).returncode == 0
    files = {"./src/a": "a", "./src/b.log": "", ".dockerignore": "**/*.log"}
    context = gzip.compress(images.tar(*(images.file(name, text) for name, text in files.items())))
    build, digest = builder.request(), hashlib.sha256(context).hexdigest()
    link = call("GET", f"/templates/{build.template_id}/files/{digest}", 201)["url"]
    urllib.request.urlopen(urllib.request.Request(link, context, method="PUT")).close()

    text = f"FROM template://{base} AS one\nARG TO\nCOPY src $TO\nFROM template://{base}\nCOPY --from=one /in /in"
    assert "line 2: " in trigger(build, 400, fromDockerfile={"text": "FROM a\nTYPO"})["message"]
    assert "no other base" in trigger(build, 400, fromDockerfile={"text": text}, fromImage="a")["message"]
    trigger(build, fromDockerfile={"text": text, "context": digest, "buildArgs": {"TO": "/in"}})
    assert outcome(build)["status"] == "ready", outcome(build)
    assert lines(tracker.create(build.name), "ls /in") == ["a"]


@machine_only
def test_check_needs_no_node_and_no_other_file(tmp_path):
    def check(text, *options):
        (tmp_path / "Dockerfile").write_text(text)
        bare = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
        done = subprocess.run(
            ["aenv", "build", tmp_path, "--check", *options], env=bare, capture_output=True, check=False
        )
        return done.returncode, done.stderr.decode()

    # Opening this would wait for ever.
    os.mkfifo(tmp_path / ".dockerignore")
    text = "FROM unreachable.test/a AS a\nCOPY absent /\nFROM a\nRUN --mount=type=ssh true\n"
    assert check(text, "--target", "a") == (0, "")
    status, message = check(text)
    assert status == 1 and "Dockerfile, line 4: a mount of type ssh is not supported" in message
