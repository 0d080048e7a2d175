"""The `aenv` commands that keep a sandbox's state and go back to it."""

import json
import signal
import subprocess
import uuid

import pytest
from raw import request
from test_cli import aenv, ends_in_two_hours, output
from waiting import wait_until

# Kept in memory alone, and on the disk.
MEMORY, DISK = "/dev/shm/mark", "/var/tmp/mark"
# The sandboxes of the test that is running.
made: list[str] = []


@pytest.fixture(autouse=True)
def tidy():
    yield
    while made:
        sandbox = made.pop()
        output("delete", sandbox)
        if snapshots := output("snapshot", "ls", "--sandbox", sandbox, "--quiet").split():
            output("snapshot", "rm", *snapshots)


def start(*arguments):
    made.append(output("start", "--detach", "--timeout", "30m", *arguments).strip())
    return made[-1]


def snapshot(*arguments):
    return output("snapshot", "create", *arguments).strip()


def lineage(of):
    return {entry["id"] for entry in json.loads(output("tree", of, "--json"))}


def mark(sandbox, text):
    output("exec", sandbox, "sh", "-c", f"echo {text} | tee {MEMORY} {DISK}")


def marks(sandbox):
    return output("exec", sandbox, "sh", "-c", f"cat {MEMORY} || echo gone; cat {DISK}").split()


def row(sandbox):
    [line] = [line for line in output("ls").splitlines() if line.startswith(sandbox)]
    return line


def test_pause_and_resume():
    sandbox = start()
    mark(sandbox, "one")
    paused = aenv("pause", "nothing", sandbox)
    assert paused.returncode == 1 and b"nothing was not found" in paused.stderr
    assert row(sandbox).split()[2] == "paused" and row(sandbox).endswith("never")
    assert aenv("pause", sandbox).returncode == 1

    output("resume", sandbox, "--timeout", "2h")
    assert row(sandbox).split()[2] == "running" and ends_in_two_hours(row(sandbox))
    assert marks(sandbox) == ["one", "one"]
    assert aenv("resume", sandbox).returncode == 1


@pytest.mark.parametrize(("pause", "resume"), [(["--disk-only"], []), ([], ["--reboot"])])
def test_a_resume_from_the_disk_alone_boots(pause, resume):
    sandbox = start()
    mark(sandbox, "one")
    if resume:
        output("exec", sandbox, "sync")
    output("pause", sandbox, *pause)
    output("resume", sandbox, *resume)
    assert marks(sandbox) == ["gone", "one"]


def test_exec_resumes_a_paused_sandbox_and_leaves_a_running_ones_timeout():
    sandbox = start()
    output("pause", sandbox)
    woken = aenv("exec", sandbox, "echo", "awake")
    assert (woken.returncode, woken.stdout) == (0, b"awake\n") and b"Resumed" in woken.stderr

    output("resume", sandbox, "--timeout", "4m")
    end = request("GET", f"/sandboxes/{sandbox}").json()["endAt"]
    assert aenv("exec", sandbox, "true").stderr == b""
    assert request("GET", f"/sandboxes/{sandbox}").json()["endAt"] == end


def test_start_sets_what_a_timeout_and_traffic_do():
    sandbox = start("--pause-on-timeout", "--resume-on-traffic")
    assert request("GET", f"/sandboxes/{sandbox}").json()["lifecycle"] == {"onTimeout": "pause", "autoResume": True}
    output("timeout", sandbox, "1")
    wait_until(lambda: row(sandbox).split()[2] == "paused")


def test_a_pause_cuts_a_shell_off_and_keeps_its_sandbox():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(["aenv", "start"], bufsize=0, **pipes) as cli:
        sandbox = cli.stderr.readline().split()[1].decode()
        made.append(sandbox)
        cli.stdin.write(b"echo\n")
        cli.stdout.readline()
        output("pause", sandbox)
        assert cli.wait() == 1
    assert row(sandbox).split()[2] == "paused"


def test_snapshots_are_named_listed_started_from_rolled_back_to_and_deleted():
    sandbox, name = start(), f"team/{uuid.uuid4().hex}:v1"
    mark(sandbox, "one")
    first = snapshot(sandbox, "--name", name, "--wait")
    mark(sandbox, "two")
    second = snapshot(sandbox, "--disk-only")

    listed = json.loads(output("snapshot", "ls", "--sandbox", sandbox, "--json"))
    assert [(one["snapshotID"], one["names"], one["memory"]) for one in listed] == [
        (second, [], False),
        (first, [name], True),
    ]
    assert listed[1]["durability"] in ("disk", "store")
    _, newer, older = output("snapshot", "ls", "--sandbox", sandbox).splitlines()
    assert newer.split()[:3] == [second, sandbox, "disk-only"] and older.endswith(name)

    assert marks(start(name)) == ["one", "one"]
    output("rollback", sandbox, name)
    assert marks(sandbox) == ["one", "one"]

    removed = aenv("snapshot", "rm", name, "no/such?name", second)
    assert removed.returncode == 1 and removed.stderr.count(b"\n") == 1
    assert output("snapshot", "ls", "--sandbox", sandbox, "--quiet") == ""


def test_fork_prints_its_children_and_tree_draws_them():
    parent = start()
    mark(parent, "one")
    before = snapshot(parent)
    children = output("fork", parent, "-n", "2", "--timeout", "2h").splitlines()
    made.extend(children)
    assert len({parent, *children}) == 3 and ends_in_two_hours(row(children[0]))
    mark(children[0], "two")
    assert marks(children[1]) == ["one", "one"]

    entries = json.loads(output("tree", before, "--json"))
    assert [entry["kind"] for entry in entries] == ["template", "snapshot", "fork", "sandbox", "sandbox", "sandbox"]
    rows = [line.split() for line in output("tree", before).splitlines()[1:]]
    assert [words[0] for words in rows] == ["*", "*", "*", "├─*", "├─*", "└─*"]
    assert [words[1] for words in rows] == [entry["id"] for entry in entries]
    assert rows[1][3].startswith("+") and rows[1][4] in ("KiB", "MiB")


def test_bench_takes_the_state_measures_and_leaves_nothing():
    template = snapshot(start())
    before = lineage(template)
    sizes = ["--rounds=1", "--heavy-rounds=1", "--children=2", "--chain=2", "--steps=3", "--write-mib=4"]
    report = json.loads(
        output("bench", template, "--only", "capture,restore,fork,chain,steps,writes", *sizes, "--json")
    )
    assert "create" not in report and report["capture"]["pause"]["p50_ms"] > 0
    for times in (report["restore"]["resume"], report["chain"]["end"]["rollback"], report["fork"]):
        assert 0 < times["answer"]["p50_ms"] < times["first_result"]["p50_ms"]
    assert [added >= 8 << 20 for added in report["steps"]["added_bytes"]] == [True] * 3
    assert len(report["ratios"]) == 6 and all(ratio["value"] > 0 for ratio in report["ratios"])
    assert "at most 1.2" in output("bench", template, "--only", "steps", "--steps", "2", "--step-mib", "1")
    assert lineage(template) == before


def test_an_interrupted_bench_leaves_nothing():
    template = snapshot(start())
    before = lineage(template)
    with subprocess.Popen(["aenv", "bench", template, "--only", "chain"]) as cli:
        try:
            wait_until(lambda: len(lineage(template) - before) > 1)
        finally:
            cli.send_signal(signal.SIGINT)
        assert cli.wait() == 130
    assert lineage(template) == before


def test_a_failed_bench_leaves_nothing():
    sandbox = start()
    # In the way of the second step, by when the first has its snapshot.
    output("exec", sandbox, "mkdir", "/dev/shm/step-2")
    template = snapshot(sandbox)
    before = lineage(template)
    failed = aenv("bench", template, "--only", "steps", "--step-mib", "1")
    assert failed.returncode == 1 and b"Is a directory" in failed.stderr
    assert lineage(template) == before


@pytest.mark.parametrize("command", ["pause", "resume", "fork", "snapshot create", "snapshot rm", "rollback", "tree"])
def test_errors_are_one_line(command):
    done = aenv(*command.split(), *["nothing"] * (2 if command == "rollback" else 1))
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)
    assert b"nothing" in done.stderr
