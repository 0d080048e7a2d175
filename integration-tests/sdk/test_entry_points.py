"""An image's services start as they do under a task harness."""

import uuid

import images
import pytest
from build_parity import PORT, serving
from building import create, lines, refusal, start_image
from e2b import Template
from test_cli import aenv

pytestmark = pytest.mark.machine_only
# It sets something up, slowly, and then runs its command.
ENTRY = '#!/bin/sh\nsleep 1; echo "$(id -un) $PWD $KIND $*" >/tmp/entered; exec "$@"\n'
STARTED = "cat /tmp/entered /tmp/cmd 2>/dev/null || true"


@pytest.fixture(scope="module")
def image(registry):
    settings = {"Entrypoint": ["/entry"], "Cmd": ["touch", "/tmp/cmd"], "User": "app", "WorkingDir": "/home/app"}
    return registry.push(
        images.busybox().plus(images.layer(images.file("entry", ENTRY, 0o755)), Env=["KIND=a"], **settings)
    )


def made(builder, command, *arguments, **options):
    """Returns the template's name and the log."""
    done = aenv(command, *arguments, "--name", name := builder.name(), **options)
    assert done.returncode == 0, done.stderr
    return name, done.stderr.decode()


def built(builder, tmp_path, dockerfile, *options):
    return made(builder, "build", tmp_path, "-f", "-", *options, input=dockerfile.encode())


def test_the_entry_point_runs_with_a_command_that_waits_unless_it_is_turned_off(image, builder, tracker, tmp_path):
    entered = ["app /home/app a sh -c sleep infinity"]
    pulled, _ = made(builder, "pull", image)
    assert lines(tracker.create(pulled), STARTED, "ps | grep -c 'sleep infinit[y]'") == [*entered, "1"]
    assert lines(start_image(tracker, image), STARTED) == entered
    inheriting, _ = built(builder, tmp_path, f"FROM template://{pulled}\nENV KIND=b")
    assert lines(tracker.create(inheriting), STARTED) == [entered[0].replace(" a ", " b ")]

    assert lines(tracker.create(made(builder, "pull", image, "--no-entrypoint")[0]), STARTED) == []
    assert lines(start_image(tracker, image, metadata={"aenv.entrypoint": "false"}), STARTED) == []
    assert lines(tracker.create(builder.build(Template().from_image(image)).name), STARTED) == []
    replaced, log = made(builder, "pull", image, "--start-cmd", "true")
    assert lines(tracker.create(replaced), STARTED) == [] and "takes the place of the image's entry point" in log
    assert "goes only with an image" in refusal(tracker, 400, templateID=pulled, entrypoint=False)


def test_the_snapshot_waits_for_a_health_check_and_survives_a_failing_one(busybox_image, builder, tracker, tmp_path):
    start = f"FROM {busybox_image}\nENV NEW={uuid.uuid4()}\nENTRYPOINT sleep 2; echo up >/up; exec httpd -f -p 80\n"
    name, log = built(builder, tmp_path, start + "HEALTHCHECK CMD wget -qO- localhost/up")
    assert "health check has passed" in log and lines(tracker.create(name), "wget -qO- localhost/up") == ["up"]
    _, log = built(builder, tmp_path, start + "HEALTHCHECK --interval=1s --retries=2 CMD echo no server; false")
    assert "has not passed" in log and "no server" in log.rpartition("has not passed")[2]
    _, log = built(builder, tmp_path, start + "ENTRYPOINT exit 3\nHEALTHCHECK CMD false")
    assert "exited with code 3" in log and "has not passed" in log
    assert "did not start" in built(builder, tmp_path, start + 'ENTRYPOINT ["/absent"]')[1]


def test_a_creates_entry_point_runs_under_that_creates_policy(registry, tracker, tmp_path):
    (tmp_path / "page").write_text("online")
    fetch = f"wget -qO /got -T 5 trainer.internal:{PORT}/page || echo offline >/got"
    script = f'{fetch}; cat /proc/sys/kernel/random/uuid >/drawn; exec "$@" # {uuid.uuid4()}'
    image = registry.push(images.busybox().plus(Entrypoint=["sh", "-c", script, "sh"]))

    def started(**body):
        return lines(create(tracker, image=image, **body), 'echo "$(cat /got)"', "cat /drawn")

    with serving(tmp_path):
        online, offline = started(), started(allow_internet_access=False)
        assert (online[0], offline[0]) == ("online", "offline")
        assert (started(), started(allow_internet_access=False)) == (online, offline)


def test_a_create_may_have_the_entry_point_run_again_with_its_variables(image, builder, tracker):
    pulled, _ = made(builder, "pull", image)

    def kind(**body):
        return lines(create(tracker, envVars={"KIND": "own"}, **body), STARTED)[0].split()[2]

    assert [kind(templateID=pulled), kind(templateID=pulled, rerunEntrypoint=True)] == ["a", "own"]
    assert [kind(image=image), kind(image=image, rerunEntrypoint=True)] == ["a", "own"]
    assert "turns off" in refusal(tracker, 400, image=image, entrypoint=False, rerunEntrypoint=True)
