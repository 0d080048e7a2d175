"""The `aenv` commands about images, builds and the store."""

import base64
import gzip
import json
import os
import uuid

import images
import pytest
from servers import PASSWORD, USERNAME
from test_cli import aenv, output
from test_cli_states import snapshot, start, tidy  # noqa: F401

pytestmark = pytest.mark.machine_only

DOCKERFILE = """\
ARG BASE
from $BASE
ARG WORD=default
ENV GREETING="$WORD  there" \\
    # The image's own variable, and a dollar sign.
    BOTH=$FROM_IMAGE:\\$FROM_IMAGE
WORKDIR /app
COPY --chown=app:extra --chmod=750 *.txt src ./
ADD bundle.tgz unpacked
COPY <<EOF note
$WORD
EOF
RUN echo "$WORD" >arg && echo marker-$((6 * 7))
USER app
EXPOSE 80
"""


@pytest.fixture(autouse=True)
def docker_config(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return tmp_path / "config.json"


def shell(sandbox, *commands):
    return output("exec", sandbox, "sh", "-ec", "\n".join(commands)).splitlines()


def failure(*arguments, **options):
    done = aenv(*arguments, **options)
    assert (done.returncode, done.stdout) == (1, b""), done.stderr
    return done.stderr.decode()


def listed(name):
    return [one for one in json.loads(output("template", "ls", "--json")) if name in one["names"]]


def test_pull_list_warm_and_remove(registry, builder):
    name = builder.name()
    image = registry.push(images.busybox().plus(images.layer(images.file("mark", name))), name=f"team/{name}:v1")
    pulled = aenv("pull", image, "--start-cmd", "touch /started; sleep 9999", "--ready-cmd", "test -e /started")
    assert pulled.stdout.decode() == f"{name}:v1\n", pulled.stderr
    assert b" done " in pulled.stderr and b"\x1b" not in pulled.stderr
    assert shell(start(f"{name}:v1"), "ls /started", "cat /mark") == ["/started", name]

    [row] = [line.split() for line in output("template", "ls").splitlines() if line.startswith(name)]
    assert (row[2], row[-1]) == ("ready", "v1")
    assert output("template", "warm", f"{name}:v1").startswith(f"{name}:v1: fetched ")
    assert "no-such-template" in failure("template", "rm", "no-such-template", name)
    assert name not in output("template", "ls", "--quiet").split()
    assert "was not found" in failure("pull", image.replace(":v1", ":v2"))


def test_pull_takes_an_archive_or_a_layout(builder, tmp_path):
    image, packed, unpacked = images.busybox().plus(Env=["KIND=local"]), builder.name(), builder.name()
    (tmp_path / f"{packed}.tar.gz").write_bytes(gzip.compress(image.archive(), 1))
    image.write_layout(tmp_path / "layout", "v1")
    assert output("pull", f"{packed}.tar.gz", cwd=tmp_path) == f"{packed}\n"
    assert output("pull", "layout", "--image", "v1", "--name", unpacked, cwd=tmp_path) == f"{unpacked}\n"
    assert [shell(start(name), "echo $KIND") for name in (packed, unpacked)] == [["local"], ["local"]]
    assert "cannot read missing.tar" in failure("pull", "missing.tar", cwd=tmp_path)


def test_push_and_start_with_credentials(private_registry, busybox_image, docker_config):
    sandbox, image = start("--image", busybox_image), private_registry.reference()
    shell(sandbox, "echo kept >/mark")
    state = snapshot(sandbox, "--wait=store")
    assert json.loads(output("snapshot", "ls", "--sandbox", sandbox, "--json"))[0]["durability"] == "store"

    login = ("--username", USERNAME, "--password-stdin")
    assert "credentials" in failure("push", state, image, *login, input=b"wrong")
    digest = output("push", state, image, *login, input=f"{PASSWORD}\r\n".encode())
    assert digest.strip() == images.digest_of(private_registry.manifest(image).body)

    assert "credentials" in failure("start", "--detach", "--image", image)
    auth = base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
    docker_config.write_text(json.dumps({"auths": {private_registry.address: {"auth": auth}}}))
    assert shell(start("--image", image), "cat /mark") == ["kept"]


def test_start_with_sizes_and_drives(registry, busybox_image):
    data = registry.push(images.scratch(images.file("mark", "data\n")))
    drives = ("--drive", f"{data},at=/ro", "--drive", f"{data},at=/rw,rw")
    sandbox = start("--image", busybox_image, "--cpus", "1", "--memory", "256M", *drives)
    commands = ("cat /ro/mark", "touch /ro/new 2>/dev/null || echo refused", "touch /rw/new", "nproc")
    assert shell(sandbox, *commands) == ["data", "refused", "1"]
    assert [one["memoryMB"] for one in json.loads(output("ls", "--json")) if one["sandboxID"] == sandbox] == [256]


def test_build_follows_the_dockerfile_and_caches_its_steps(registry, builder, tmp_path):
    files = {"a.txt": "a", "skipped.txt": "", "src/deep/b": "b", ".dockerignore": "skipped.*"}
    for path, text in {**files, "Dockerfile": "\ufeff" + DOCKERFILE.replace("\n", "\r\n")}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(text.encode())
    (tmp_path / "bundle.tgz").write_bytes(gzip.compress(images.tar(images.file("in/c", "c"))))
    name, word, base = builder.name(), f"it's-${uuid.uuid4().hex}", images.busybox().plus(Env=["FROM_IMAGE=base"])
    arguments = ("--name", name, "--build-arg", f"BASE={registry.push(base)}", "--build-arg", "WORD")

    def build(*more):
        done = aenv("build", tmp_path, *arguments, *more, env={**os.environ, "WORD": word})
        assert done.stdout.decode() == f"{name}\n", done.stderr
        return done.stderr.decode()

    log = build()
    assert "marker-42" in log and "no effect on a sandbox: EXPOSE" in log and "CACHED RUN" not in log
    commands = ('printf "%s\\n" "$GREETING" $BOTH ${WORD-unset}', "id -un", "cat arg note", "find . -type f | sort")
    assert shell(start(name), *commands, "stat -c '%U:%G %a' a.txt") == [
        *(f"{word}  there", "base:$FROM_IMAGE", "unset", "app", word, word),
        *("./a.txt", "./arg", "./deep/b", "./note", "./unpacked/in/c", "app:extra 750"),
    ]
    log = build("--tag", "again")
    assert "CACHED ADD bundle.tgz" in log and 'CACHED RUN echo "$WORD" >arg' in log and word not in log
    assert "again" in listed(name)[0]["tags"]
    assert "CACHED" not in build("--no-cache")


def test_a_failed_build_says_where_and_why(busybox_image, builder, tmp_path):
    base, name = builder.name(), builder.name()
    output("pull", busybox_image, "--name", base)

    def error(steps, *more):
        text = f"FROM template://{base}\n\n{steps}".encode()
        return failure("build", tmp_path, "-f", "-", "--name", name, *more, input=text).rpartition("aenv: ")[2]

    assert "line 3: COPY --parents is not supported" in error("COPY --parents a b")
    assert "line 3: absent was not found" in error("COPY absent b")
    assert not listed(name)
    failed = error("ENV A=1\nRUN echo why-$A; exit 3")
    assert "line 4: step 2 (RUN echo why-$A; exit 3) failed with exit code 3" in failed and "why-1" in failed
    assert "timed out after 1s" in error("RUN sleep 9999", "--step-timeout", "1")


def test_store_status_and_gc():
    status = json.loads(output("store", "status", "--json"))
    assert status["store"]["location"] in output("store", "status")
    assert status["cache"]["limitBytes"] > 0
    assert output("store", "gc", "--dry-run", "--min-age", "1h").startswith("Would free")
    collected = json.loads(output("store", "gc", "--json"))
    assert not collected["dryRun"] and collected["keptBytes"] > 0
