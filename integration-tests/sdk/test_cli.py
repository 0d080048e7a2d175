"""The `aenv` command, as found on PATH."""

import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import termios
from pathlib import Path

import pytest
from raw import request
from waiting import wait_until


def aenv(*arguments, **options):
    options.setdefault("input", b"")
    return subprocess.run(["aenv", *arguments], capture_output=True, check=False, **options)


def ends_in_two_hours(row):
    """The lab's clock may be a second ahead."""
    return " 1h 59m" in row or " 2h" in row


def output(*arguments, **options):
    done = aenv(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def test_auth_checks_and_saves_the_key_and_env_prints_it(tmp_path):
    url, key = os.environ["E2B_API_URL"], os.environ["E2B_API_KEY"]
    fresh = {"PATH": os.environ["PATH"], "XDG_CONFIG_HOME": str(tmp_path)}
    assert b"aenv auth" in aenv("ls", env=fresh).stderr
    output("auth", "--url", url + "/", input=f"\ufeff{key}\r\n".encode(), env=fresh)
    assert (tmp_path / "aenv/credentials.json").stat().st_mode & 0o777 == 0o600

    refused = aenv("auth", "--url", url, input=b"e2b_wrong\n", env=fresh)
    assert refused.returncode == 1 and b"not this node's" in refused.stderr
    assert b"cannot reach" in aenv("auth", "--url", "http://127.0.0.1:1", input=b"any", env=fresh).stderr

    script = 'eval "$(aenv env)"; echo "$E2B_API_URL $E2B_SANDBOX_URL $E2B_VOLUME_API_URL $E2B_API_KEY"'
    assert subprocess.check_output(["sh", "-c", script], env=fresh, text=True) == f"{url} {url} {url} {key}\n"


def test_env_tls_makes_clients_trust_the_node(sbx, tmp_path):
    (tmp_path / "system.pem").write_text("# the system's roots\n")
    plain = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path), "SSL_CERT_FILE": str(tmp_path / "system.pem")}
    secure = plain["E2B_API_URL"].replace("http", "https")
    assert b"aenv env --tls" in aenv("ls", env={**plain, "E2B_API_URL": secure}).stderr

    # The second time is over TLS, and starts from the first one's bundle.
    script = 'set -e; for _ in 1 2; do lines=$(aenv env --tls); eval "$lines"; done; env -0'
    printed = subprocess.check_output(["sh", "-c", script], env=plain, text=True)
    tls = dict(line.split("=", 1) for line in printed.split("\0") if line)
    assert tls["E2B_API_URL"] == tls["E2B_VOLUME_API_URL"] == secure and "E2B_SANDBOX_URL" not in tls
    assert tls["E2B_DOMAIN"] == sbx.sandbox_domain and tls["NODE_EXTRA_CA_CERTS"] == tls["SSL_CERT_FILE"]
    bundle = Path(tls["SSL_CERT_FILE"]).read_bytes()
    assert bundle.startswith(b"# the system's roots") and bundle.count(request("GET", "/ca.pem").body) == 1
    assert output("exec", sbx.sandbox_id, "cat", input=b"secret", env=tls) == "secret"


def test_logs_follow_a_sandbox_to_its_end_and_show_each_entry_once():
    sandbox = output("start", "--detach").strip()
    with subprocess.Popen(["aenv", "logs", "--follow", "--json", sandbox], stdout=subprocess.PIPE) as cli:
        try:
            followed = [cli.stdout.readline()]
            output("pause", sandbox)
            output("resume", sandbox)
            output("exec", sandbox, "true")
            stored = request("GET", f"/v2/sandboxes/{sandbox}/logs?direction=forward").json()["logs"]
            followed += [cli.stdout.readline() for _ in stored[1:]]
            assert stored[0]["message"] in output("logs", sandbox).splitlines()[0]
        finally:
            output("delete", sandbox)
        followed += cli.stdout.readlines()
    assert cli.returncode == 0 and len(set(followed)) == len(followed) > 2
    assert [json.loads(line)["message"] for line in followed[: len(stored)]] == [one["message"] for one in stored]


def test_start_ls_timeout_and_delete():
    sandbox = output("start", "base", "--detach", "--timeout", "10m").strip()

    def ends_at():
        return next(one["endAt"] for one in json.loads(output("ls", "--json")) if one["sandboxID"] == sandbox)

    first = ends_at()
    output("timeout", sandbox, "2h")
    assert ends_at() > first
    [row] = [line for line in output("ls").splitlines() if line.startswith(sandbox)]
    assert row.split()[1:3] == ["base", "running"] and ends_in_two_hours(row)

    deleted = aenv("delete", "no/such?id", sandbox)
    assert deleted.returncode == 1 and b"no/such?id was not found" in deleted.stderr
    assert sandbox not in output("ls", "--quiet")


def test_exec_passes_words_input_and_status_unchanged(sbx):
    assert output("exec", sbx.sandbox_id, "printf", "%s|", "a b", "$HOME;", "", "--user") == "a b|$HOME;||--user|"
    failed = aenv(
        "exec", "-u", "root", "-w", "/etc", "-e", "A=b=c", sbx.sandbox_id, "sh", "-c", "id -u; pwd; echo $A >&2; exit 7"
    )
    assert (failed.returncode, failed.stdout, failed.stderr) == (7, b"0\n/etc\n", b"b=c\n")
    data = bytes(range(256)) * 2048
    assert aenv("exec", sbx.sandbox_id, "cat", input=data).stdout == data
    assert output("exec", "-n", sbx.sandbox_id, "cat", input=b"unread") == ""
    assert aenv("exec", sbx.sandbox_id, "no-such-program").returncode == 127


def test_interrupting_exec_ends_the_command(sbx):
    with subprocess.Popen(
        ["aenv", "exec", sbx.sandbox_id, "sh", "-c", "echo; exec sleep 1000"], stdout=subprocess.PIPE
    ) as cli:
        cli.stdout.readline()
        cli.send_signal(signal.SIGINT)
        assert cli.wait() == 130
    wait_until(lambda: not sbx.commands.list())


def test_start_opens_a_shell_and_ends_the_sandbox_with_it():
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("HHHH", 31, 113, 0, 0))
    cooked = termios.tcgetattr(theirs)
    screen = b""

    def type_and_wait(keys, text):
        nonlocal screen
        os.write(ours, keys)
        while text not in screen:
            screen += os.read(ours, 4096)

    with subprocess.Popen(["aenv", "start", "base"], stdin=theirs, stdout=theirs, stderr=theirs) as cli:
        type_and_wait(b"", b"user@sandbox")
        type_and_wait(b"stty size; sh -c 'echo $((6 * 7))s; exec sleep 1000'\r", b"42s")
        assert b"31 113" in screen
        screen = screen[:40]
        type_and_wait(b"\x03", b"user@sandbox")
        os.write(ours, b"exit 5\r")
        assert cli.wait() == 5
    assert termios.tcgetattr(theirs) == cooked
    assert request("GET", f"/sandboxes/{screen.split()[1].decode()}").status == 404


def test_start_reads_a_script_from_a_pipe():
    assert output("start", input=b"echo $((6 * 7))\n") == "42\n"


def test_connect_resumes_a_sandbox_and_pauses_it_again(tracker):
    sbx = tracker.create()
    output("pause", sbx.sandbox_id)
    done = aenv("connect", "-u", "root", sbx.sandbox_id, input=b"id -u; exit 3\n")
    assert (done.returncode, done.stdout) == (3, b"0\n") and b"Resumed" in done.stderr
    assert sbx.get_info().state == "paused"


def test_bash_completes_commands_and_options():
    script = """source <(aenv completions bash)
    offer() { COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _aenv aenv "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}"; }
    offer aenv dow; offer aenv logs --fo"""
    assert subprocess.check_output(["bash", "-c", script], text=True) == "download\n--follow\n"


def test_doctor_gives_a_fix_for_whatever_is_missing():
    checks = {check["name"]: check for check in json.loads(output("doctor", "--json"))}
    assert {"kvm", "ublk", "fuse", "cgroups", "firecracker", "qemu", "node vmm", "template base"} <= checks.keys()
    assert all(check["found"] and (check["verdict"] == "ok") == (check["fix"] is None) for check in checks.values())

    down = aenv("doctor", env={**os.environ, "E2B_API_URL": "http://127.0.0.1:1"})
    assert down.returncode == 1 and b"FAIL  node" in down.stdout


def test_bench_reports_percentiles_and_leaves_no_sandbox():
    before = output("ls", "--quiet")
    report = json.loads(output("bench", "--only", "create", "--count", "2", "--concurrency", "2", "--json"))
    whole = report["create_to_first_result"]
    assert 0 < report["create"]["p50_ms"] < whole["p50_ms"] <= whole["p99_ms"]
    assert "create to first result" in output("bench", "--only", "create", "--count", "1")
    page = output("bench", "--only", "create", "--count", "1", "--report")
    assert "| Kernel | Linux " in page and "| create to first result | " in page and "under 60: " in page
    if report["stages"]:
        assert {"identity", "catalog"} <= {stage["name"] for stage in report["stages"][0]["stages"]}
        assert "| create | create | " in page
    assert ("CPU is emulated" in page) == report["node"]["emulated"]
    assert output("ls", "--quiet") == before


@pytest.mark.parametrize(
    "arguments", [("start", "missing", "-d"), ("exec", "nothing", "true"), ("timeout", "nothing", "1")]
)
def test_errors_are_one_line(arguments):
    done = aenv(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)
    assert arguments[1].encode() in done.stderr
