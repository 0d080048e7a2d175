"""The steps of a build, its log, its cache and its failures."""

import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from building import Builder, Built, lines, outcome, status_of, trigger
from e2b import BuildException, Sandbox, Template, wait_for_port
from raw import request
from serving import route
from states import Tracker, detail
from waiting import wait_until

DRAW = "cat /proc/sys/kernel/random/uuid"


def write(root: Path, files: dict[str, str]) -> Path:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o644)
    return root


def test_a_build_copies_runs_and_leaves_its_server_running(
    builder: Builder, tracker: Tracker, busybox_image: str, tmp_path: Path
) -> None:
    text = uuid.uuid4().hex
    template = (
        Template(write(tmp_path, {"page": text}))
        .from_image(busybox_image)
        .copy("page", "/www/")
        .run_cmd("tr a-z A-Z < /www/page > /www/upper")
        .set_start_cmd("sleep 1; exec httpd -f -p 8080 -h /www", wait_for_port(8080))
    )
    sbx = tracker.create(builder.build(template).name)
    headers = {**route(sbx, 8080), "X-Access-Token": detail(sbx)["envdAccessToken"]}
    assert request("GET", "/upper", headers=headers).body.decode() == text.upper()


@pytest.fixture(scope="module")
def stepped(busybox_image: str, tmp_path_factory: pytest.TempPathFactory) -> Iterator[tuple[Built, Sandbox]]:
    """One build with every kind of step, and a sandbox of it."""
    names = ["one.txt", "two.txt", "other.md", "ü b.md", "tree/top", "tree/deep/leaf", "tree/ignored.log", "tool"]
    context = write(tmp_path_factory.mktemp("context"), {name: name for name in names})
    (context / "tool").chmod(0o755)
    (context / "tree/link").symlink_to("top")
    (context / "tree/empty").mkdir()
    template = (
        Template(context, file_ignore_patterns=["**/*.log"])
        .from_image(busybox_image)
        .set_envs({"ROOT": "/srv", "WHO": "app", "RUN": uuid.uuid4().hex})
        .set_envs({"PATH": "$ROOT/bin:$PATH", "FORMS": r"${ROOT}x ${NONE:-default} ${WHO:+set} \$ROOT"})
        .set_workdir("$ROOT")
        .set_workdir("copied")
        .copy("one.txt", "renamed")
        .copy("ü b.md", "/tmp")
        .copy("tool", "$ROOT/bin/")
        .copy("tree", "folder", user="app")
        .copy("*.txt", "pattern/", user="1234:extra", mode=0o600)
        .run_cmd("echo to-stdout; echo to-stderr >&2; echo $(whoami) $PWD $WHO > /tmp/as-root; sleep 9999 &")
        .set_user("$WHO")
        .run_cmd("whoami > /tmp/as-app")
        .run_cmd("whoami > /tmp/as-asked", user="root")
        .set_start_cmd(
            f"echo $(whoami) $PWD $WHO > /dev/shm/start; sleep 1; {DRAW} > /dev/shm/drawn; exec tail -f /dev/null",
            "test -s /dev/shm/drawn",
        )
    )
    with Builder() as builder, Tracker() as tracker:
        built = builder.build(template)
        yield built, tracker.create(built.name)


@pytest.mark.machine_only
def test_env_workdir_and_user_reach_later_steps_and_sandboxes(stepped: tuple[Built, Sandbox]) -> None:
    _, sbx = stepped
    assert lines(sbx, "cat /tmp/as-root /tmp/as-app /tmp/as-asked") == ["root /srv/copied app", "app", "root"]
    assert lines(sbx, "whoami", "pwd", 'echo "$FORMS"', "which tool") == [
        "app",
        "/srv/copied",
        "/srvx default set $ROOT",
        "/srv/bin/tool",
    ]


@pytest.mark.machine_only
def test_copy_takes_files_folders_and_patterns(stepped: tuple[Built, Sandbox]) -> None:
    _, sbx = stepped
    listing = "find . ../bin /tmp/*.md -type f | sort | while read -r f; do stat -c '%n %u:%g %a' \"$f\"; done"
    assert lines(sbx, listing) == [
        "../bin/tool 0:0 755",
        "./folder/deep/leaf 1000:1000 644",
        "./folder/top 1000:1000 644",
        "./pattern/one.txt 1234:2000 600",
        "./pattern/two.txt 1234:2000 600",
        "./renamed 0:0 644",
        "/tmp/ü b.md 0:0 644",
    ]
    assert lines(sbx, "readlink folder/link", "stat -c '%F %u' folder/empty", "cat renamed") == [
        "top",
        "directory 1000",
        "one.txt",
    ]


@pytest.mark.machine_only
def test_the_start_command_ran_once_and_no_step_outlives_itself(
    stepped: tuple[Built, Sandbox], tracker: Tracker
) -> None:
    built, sbx = stepped
    assert sbx.files.read("/dev/shm/start") == "app /srv/copied app\n"
    assert sbx.files.read("/dev/shm/drawn") == tracker.create(built.name).files.read("/dev/shm/drawn")
    processes = lines(sbx, "ps -o args")
    assert "tail -f /dev/null" in processes and "sleep 9999" not in processes


@pytest.mark.machine_only
def test_the_log_has_each_step_and_its_output_in_order(stepped: tuple[Built, Sandbox]) -> None:
    built, _ = stepped
    steps = [found.groups() for line in built.log if (found := re.match(r"\[(\d+)/13\] (\w+)", line))]
    kinds = ["ENV", "ENV", "WORKDIR", "WORKDIR", "COPY", "COPY", "COPY", "COPY", "COPY", "RUN", "USER", "RUN", "RUN"]
    assert steps == [(str(number), kind) for number, kind in enumerate(kinds, 1)]
    output = built.log.index("to-stdout")
    assert built.log[output - 1].startswith("[10/13] RUN echo") and built.log[output + 1] == "to-stderr"
    assert status_of(built.info)["durability"] == "store"


@pytest.mark.machine_only
def test_a_dockerfile_with_a_bom_and_crlf(
    builder: Builder, tracker: Tracker, busybox_image: str, tmp_path: Path
) -> None:
    dockerfile = f"""\ufeffFROM {busybox_image}
ARG VERSION=1.0
ENV GREETING="hello  there" APP=/opt/app-$VERSION
WORKDIR $APP
COPY --chown=app:extra --chmod=750 src/ ./
RUN echo "$GREETING" > greeting && \\
    ./run.sh > ran
RUN ["sh", "-c", "echo exec form > exec"]
USER 1000
"""
    write(tmp_path, {"src/run.sh": "#!/bin/sh\necho script\n", "Dockerfile": dockerfile.replace("\n", "\r\n")})
    sbx = tracker.create(builder.build(Template(tmp_path).from_dockerfile(str(tmp_path / "Dockerfile"))).name)
    assert lines(sbx, "whoami", "pwd", "stat -c '%U:%G %a' run.sh", "cat greeting ran exec") == [
        *("app", "/opt/app-1.0", "app:extra 750"),
        *("hello  there", "script", "exec form"),
    ]


@pytest.mark.machine_only
def test_a_dockerfile_without_a_user_gets_the_one_that_the_sdk_presumes(
    builder: Builder, tracker: Tracker, busybox_image: str, tmp_path: Path
) -> None:
    write(tmp_path, {".hidden": "", "secret": "", "sub/kept": "", ".dockerignore": "secret\n.dockerignore\n"})
    sbx = tracker.create(builder.build(Template(tmp_path).from_dockerfile(f"FROM {busybox_image}\nCOPY . /app")).name)
    assert lines(sbx, "whoami", "pwd", "touch writable", "find /app -type f | sort") == [
        *("user", "/home/user"),
        *("/app/.hidden", "/app/sub/kept"),
    ]


@pytest.mark.machine_only
def test_steps_are_cached_up_to_the_first_change(
    builder: Builder, tracker: Tracker, busybox_image: str, tmp_path: Path
) -> None:
    first, last = f"{DRAW} > /first # {uuid.uuid4().hex}", f"{DRAW} > /last"

    def build(text: str, skip_last: bool = False, **options: Any) -> tuple[list[str], list[str]]:
        template = Template(write(tmp_path, {"input": f"{text}\n"})).from_image(busybox_image)
        template = template.run_cmd(first).copy("input", "/")
        built = builder.build((template.skip_cache() if skip_last else template).run_cmd(last), **options)
        with tracker.create(built.name) as sbx:
            *drawn, copied = lines(sbx, "cat /first /last /input")
        assert copied == text
        return [step.split()[0] for step in built.cached], drawn

    cached, original = build("a")
    assert cached == []
    assert build("a") == (["RUN", "COPY", "RUN"], original)
    cached, drawn = build("b")
    assert cached == ["RUN"] and drawn[0] == original[0] and drawn[1] != original[1]
    cached, drawn = build("a", skip_last=True)
    assert cached == ["RUN", "COPY"] and drawn[0] == original[0] and drawn[1] != original[1]
    cached, drawn = build("a", skip_cache=True)
    assert cached == [] and drawn[0] != original[0]


@pytest.mark.machine_only
def test_a_step_sees_only_the_disk_of_the_one_before(builder: Builder, tracker: Tracker, busybox_image: str) -> None:
    template = (
        Template()
        .from_image(busybox_image)
        .run_cmd(["touch /dev/shm/left", "hostname left", "mkdir /m", f"mount -t tmpfs {uuid.uuid4().hex} /m"])
        .run_cmd("(ls /dev/shm; hostname) > /m/seen")
    )
    assert "left" not in tracker.create(builder.build(template).name).files.read("/m/seen")


@pytest.mark.machine_only
def test_a_failed_step_gives_its_number_command_and_output(builder: Builder, busybox_image: str) -> None:
    name, good, bad = builder.name(), f"true {uuid.uuid4().hex}", "seq 5000; echo $((6 * 7)) broke >&2; exit 3"
    template = Template().from_image(busybox_image).run_cmd(good).run_cmd(bad).run_cmd("echo never")
    with pytest.raises(BuildException) as failure:
        builder.build(template, name)
    assert str(failure.value).startswith(f"step 2 (RUN {bad}) failed with exit code 3")
    assert str(failure.value).rstrip().endswith("4999\n5000\n42 broke")
    assert not Template.exists(name)

    again = Template.build_in_background(template, name)
    status = outcome(again)
    assert (status["status"], status["reason"]["step"]) == ("error", "2")
    assert f"[1/3] CACHED RUN {good}" in [entry["message"] for entry in status["logEntries"]]


@pytest.mark.machine_only
def test_a_hung_step_streams_its_output_and_times_out(builder: Builder, busybox_image: str) -> None:
    build, command = builder.request(), "echo begun; sleep 9999"
    trigger(build, fromImage=busybox_image, steps=[{"type": "RUN", "args": [command]}], stepTimeoutSeconds=5)
    seen = []

    def has_begun() -> bool:
        seen.append(Template.get_build_status(build))
        return "begun" in [entry.message for entry in seen[-1].log_entries]

    wait_until(has_begun)
    assert seen[-1].status == "building" and not Template.exists(build.name)
    reason = outcome(build)["reason"]
    assert reason["step"] == "1" and reason["message"].startswith(f"step 1 (RUN {command}) timed out after 5s")


@pytest.mark.machine_only
@pytest.mark.parametrize(
    ("body", "step", "words"),
    [
        ({"steps": [{"type": "RUN", "args": ["true", "stranger"]}]}, "1", "stranger"),
        ({"startCmd": "echo $((6 * 7)) crashed; exit 7", "readyCmd": "false"}, "finalize", "7.*42 crashed"),
        ({"startCmd": "sleep 9999", "readyCmd": "false", "stepTimeoutSeconds": 2}, "finalize", "ready.*2s"),
    ],
    ids=["unknown user", "failed start", "never ready"],
)
def test_other_failures_name_their_cause(
    builder: Builder, busybox_image: str, body: dict[str, Any], step: str, words: str
) -> None:
    build = builder.request()
    trigger(build, fromImage=busybox_image, **body)
    reason = outcome(build)["reason"]
    assert reason["step"] == step and re.search(words, reason["message"], re.DOTALL), reason
