"""The life of an installed node, step by step. Each test begins where the one before it ended."""

import http.client
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import e2b
import pytest

URL = "http://127.0.0.1:8000"
SERVER, DAEMON = "aenv", "uvm-ublk-daemon"
INSTALL = "/media/lab/first/install.sh --firecracker /media/lab/firecracker"
DOCKER_RUN = (
    "docker run -d --name aenv --privileged -v /dev:/dev -v aenv:/var/lib/aenv -p 8000:8000 --stop-timeout 1200"
)
# The lab takes half an hour to build the default templates. With `few`, and in the container, `base` is an image with
# no programs.
IS_SHORT = os.environ.get("AENV_LAB_TESTS") == "few"
TIMEOUT = 7200


def host(script, status=0):
    done = subprocess.run(
        [os.environ["AENV_ON_HOST"], f"set -e; exec 2>&1; {script}"], stdout=subprocess.PIPE, text=True, check=False
    )
    assert done.returncode == status, f"{script}\n{done.stdout}"
    return done.stdout


def until(step, seconds=600):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(AssertionError, OSError, http.client.HTTPException):
            return step()
        time.sleep(2)
    return step()


def ready():
    connection = http.client.HTTPConnection(URL.removeprefix("http://"), timeout=60)
    connection.request("GET", "/ready")
    answer = connection.getresponse()
    assert answer.status == 204, answer.read()


def use_key(key):
    os.environ.update(E2B_API_URL=URL, E2B_SANDBOX_URL=URL, E2B_API_KEY=key.strip())


class Episode:
    """A sandbox with a process that counts in its memory and on its disk."""

    def __init__(self):
        self.sandbox, self.count = e2b.Sandbox.create(timeout=TIMEOUT, request_timeout=600), 0
        counter = "while read -r _; do echo $((++count)) >>count; sync count; done"
        process = self.sandbox.commands.run(counter, background=True, stdin=True, timeout=0)
        self.pid = process.pid
        process.disconnect()
        self.goes_on()

    def goes_on(self):
        assert self.sandbox.get_info().state == "running"
        self.count += 1
        self.sandbox.commands.send_stdin(self.pid, "\n")
        until(self.has_counted, 120)

    def has_counted(self):
        assert self.sandbox.files.exists("count")
        assert self.sandbox.files.read("count").split() == [str(number + 1) for number in range(self.count)]

    def resumes(self):
        assert self.sandbox.get_info().state == "paused"
        self.sandbox.connect(timeout=TIMEOUT, request_timeout=600)
        self.goes_on()


@pytest.fixture(scope="module")
def episode():
    return Episode()


def vmms():
    return host("pgrep -x firecracker || true").split()


def main_pid(unit):
    return host(f"systemctl show --value -p MainPID {unit}").strip()


def leftovers():
    return host(
        "ls -d /dev/ublk[bc][0-9]* /sys/fs/cgroup/aenv-* /run/aenv/* /run/udev/rules.d/*aenv* 2>/dev/null || true"
    )


def test_a_damaged_release_changes_nothing():
    until(lambda: host("systemctl is-system-running --wait || true"))
    assert "does not have the checksum" in host(f"{INSTALL} --sha256 {'0' * 64}", status=1)
    host("! id aenv && test ! -e /usr/lib/aenv")


def test_the_archive_installs_and_a_second_run_changes_nothing():
    host("cp -aT /media/lab/cache /var/cache/aenv")
    assert "sudo systemctl start aenv" in host(INSTALL)
    files = "stat -c '%n %i %Y' /usr/lib/aenv/* /var/lib/aenv/guest/* /var/lib/aenv/server/api-key"
    before = host(files)
    host(INSTALL)
    assert host(files) == before
    assert host("stat -c '%U %a' /var/lib/aenv/server/api-key") == "aenv 600\n"
    assert host("cat /sys/module/ublk_drv/parameters/ublks_max") in ("16384\n", "")


def test_a_mistake_in_the_settings_is_in_the_journal():
    host("cp /etc/aenv/aenv.toml /root/; echo 'lisen = 1' >/etc/aenv/aenv.toml")
    host(f"systemctl start {SERVER}", status=1)
    assert 'line 1: there is no key "lisen"; did you mean "listen"?' in host(f"journalctl -u {DAEMON}")
    host(
        f"""systemctl stop {SERVER}; sed 's/^#listen.*/listen = "0.0.0.0:8000"/' /root/aenv.toml >/etc/aenv/aenv.toml"""
    )


def test_it_starts_and_runs_the_example():
    if IS_SHORT:
        host("""echo 'images_dir = "/media/lab/small"' >>/etc/aenv/aenv.toml""")
    host(f"systemctl start {SERVER}; cat /var/lib/aenv/server/api-key | aenv auth")
    until(ready, 3000)
    assert re.search(r"node vmm +firecracker.*\n.*node disks +ublk", host("aenv doctor"))
    use_key(host("cat /var/lib/aenv/server/api-key"))
    if IS_SHORT:
        pytest.skip("!!! THE EXAMPLE WAS NOT RUN: it needs the default templates !!!")
    example = Path(__file__).parents[2] / "examples/hello.py"
    assert subprocess.check_output([sys.executable, example], text=True).startswith("45\n")


def test_the_server_is_hardened_and_logs_ids_as_fields(episode):
    print(rating := host(f"systemd-analyze security --threshold 20 {SERVER} | tail -n 1"))
    assert float(re.search(r": ([0-9.]+) ", rating)[1]) <= 2
    assert "REQUEST_ID=" in host(f"journalctl -o verbose SANDBOX_ID={episode.sandbox.sandbox_id}")


@pytest.mark.parametrize(
    "steps",
    [
        f"systemctl restart {SERVER}",
        f"systemctl restart {DAEMON}",
        f"systemctl stop {SERVER}; systemctl start {SERVER}",
        f"systemctl stop {DAEMON}; systemctl start {DAEMON}",
        f"systemctl stop {SERVER} {DAEMON}; systemctl start {SERVER}",
    ],
)
def test_no_guest_is_lost_by(episode, steps):
    before = vmms()
    host(f"systemctl reset-failed; {steps}")
    until(ready)
    episode.goes_on()
    assert set(before) & set(vmms())


def test_the_watchdog_replaces_services_that_hang(episode):
    before = {main_pid(SERVER), main_pid(DAEMON)}
    host(f"kill -STOP {' '.join(before)}")

    def are_new():
        assert not {main_pid(SERVER), main_pid(DAEMON)} & {*before, "0"}

    until(are_new)
    until(ready)
    episode.goes_on()
    assert host("journalctl -g 'Watchdog timeout'").count("Watchdog timeout") == 2


def test_the_package_upgrades_under_a_running_sandbox(episode):
    before = {main_pid(SERVER), main_pid(DAEMON)}
    host("/media/lab/second/install.sh /media/lab/second/*.deb")
    assert host("dpkg-query -W aenv").endswith("-2\n") and not {main_pid(SERVER), main_pid(DAEMON)} & before
    until(ready)
    episode.goes_on()


@pytest.mark.parametrize("before", ["true", f"systemctl stop {SERVER} {DAEMON}"], ids=["running", "stopped"])
def test_a_reboot_pauses_and_loses_nothing(episode, before):
    host(before)
    boot = host("cat /proc/sys/kernel/random/boot_id; systemd-run --quiet --on-active=1 systemctl reboot")

    def has_booted():
        assert host("cat /proc/sys/kernel/random/boot_id") != boot

    until(has_booted)
    until(ready)
    episode.resumes()


def test_removing_it_keeps_the_sandboxes_for_the_next_install(episode):
    host(f"{INSTALL} --uninstall; test ! -e /usr/lib/aenv")
    assert (vmms(), leftovers()) == ([], "")
    host(f"{INSTALL}; systemctl is-enabled {SERVER}; systemctl start {SERVER}")
    until(ready)
    episode.resumes()


def test_a_purge_leaves_nothing():
    host(f"{INSTALL} --uninstall --purge; ! id aenv")
    assert (vmms(), leftovers(), host("find /etc /usr /var -name '*aenv*' -not -path '/var/lib/systemd/*'")) == (
        [],
        "",
        "",
    )


def test_the_container_serves_and_pauses_when_it_is_stopped():
    host("systemctl unmask docker containerd docker.socket; systemctl start docker")
    host("docker load -i /media/lab/first/*-container.tar")
    host(f"{DOCKER_RUN} -e AENV_IMAGES_DIR=/images -v /media/lab/small:/images:ro aenv")
    until(ready, 3000)
    use_key(host("docker exec aenv cat /var/lib/aenv/server/api-key"))
    episode = Episode()
    assert vmms()
    assert host("docker stop aenv >/dev/null; docker inspect -f '{{.State.ExitCode}}' aenv") == "0\n", host(
        "docker logs aenv"
    )
    assert (vmms(), leftovers()) == ([], "")
    host("docker start aenv")
    until(ready)
    episode.resumes()
