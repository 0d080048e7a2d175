"""What real tasks need of a guest: systemd, Docker, iptables, FUSE and tmux.

The tests marked `full` need the image that integration-tests/systemd-image.sh makes.
"""

from collections.abc import Iterator
from contextlib import suppress

import images
import pytest
from building import CREATE_SECONDS, Builder, lines, start_image
from e2b import Sandbox, Template
from images import Image, file, folder, layer, symlink
from servers import Registry
from states import Tracker, is_gone, post
from waiting import wait_until

pytestmark = pytest.mark.machine_only
NAME_SERVER = "nameserver 198.19.255.53"
UNITS = "etc/systemd/system"
COUNT_BOOTS = "[Service]\nType=oneshot\nExecStart=/bin/sh -c 'cat /proc/sys/kernel/hostname >>/boots'\n"


def test_any_user_has_the_devices_and_the_ports(sbx: Sandbox) -> None:
    assert lines(
        sbx,
        "exec 3<>/dev/fuse 4<>/dev/net/tun",
        "grep -o '^tun ' /proc/modules",
        "cat /proc/sys/net/ipv4/ip_unprivileged_port_start /etc/resolv.conf",
        "ip route show default | cut -d' ' -f3",
    ) == ["tun ", "0", NAME_SERVER, "198.19.255.1"]


def test_a_systemd_that_is_not_the_images_init_stays_off(tracker: Tracker, registry: Registry) -> None:
    pulled_in = layer(
        file("lib/systemd/systemd", "#!/bin/sh\n", 0o755),
        symlink("etc/resolv.conf", "../run/systemd/resolve/stub-resolv.conf"),
    )
    sandbox = start_image(tracker, registry.push(images.busybox().plus(pulled_in)))
    assert lines(sandbox, "cat /proc/1/comm /etc/resolv.conf") == ["init", NAME_SERVER]


@pytest.fixture(scope="module")
def systemd_image(registry: Registry) -> str:
    own = layer(
        file(f"{UNITS}/count.service", COUNT_BOOTS),
        symlink(f"{UNITS}/multi-user.target.wants/count.service", "../count.service"),
        folder("run/of-a-package", 0o750, uid=33),
        file("tmp/kept", "kept\n"),
        # As Ubuntu has it.
        file("usr/lib/tmpfiles.d/tmp.conf", "D /tmp 1777 root root 30d\n"),
        file("etc/fstab", "LABEL=elsewhere /mnt ext4 defaults 0 2\n"),
        file("etc/.wh.machine-id"),
        file("busybox.tar", images.tar(file("busybox", images.BUSYBOX.read_bytes(), 0o755))),
    )
    return registry.push(Image((images.systemd_layer(), own)))


@pytest.fixture(scope="module")
def template(systemd_image: str) -> Iterator[str]:
    with Builder() as builder:
        recipe = Template().from_image(systemd_image).run_cmd("cat /proc/1/comm >/init-of-step", user="root")
        yield builder.build(recipe.set_user("root"), memory_mb=1024).name


@pytest.fixture(scope="module")
def booted(template: str) -> Iterator[Sandbox]:
    with Tracker() as tracker:
        yield tracker.create(template)


@pytest.mark.full
def test_a_sandbox_starts_with_the_enabled_units_running(booted: Sandbox) -> None:
    assert lines(
        booted,
        "cat /init-of-step /proc/1/comm /boots",
        "systemctl is-active docker",
        "systemctl --failed --no-legend",
        "systemctl is-system-running",
        "systemctl list-timers --no-legend",
        "cat /proc/$(systemctl show --value -p MainPID systemd-logind)/oom_score_adj",
    ) == ["init", "systemd", "sandbox", "active", "running", "0"]


@pytest.mark.full
def test_the_boot_leaves_the_images_files_and_the_network_alone(booted: Sandbox) -> None:
    assert lines(
        booted,
        "stat -c '%a %u' /run/of-a-package",
        "cat /tmp/kept /etc/resolv.conf",
        "findmnt -no FSTYPE -T /tmp",
        "ip route show default | cut -d' ' -f5",
    ) == ["750 33", "kept", NAME_SERVER, "ext4", "eth0"]


@pytest.mark.full
def test_two_containers_talk_over_a_bridge(booted: Sandbox) -> None:
    serve = "/busybox httpd -f -p 80 -h /etc"
    fetch = "until /busybox wget -qO- http://server/hostname; do /busybox sleep 1; done"
    assert lines(
        booted,
        "docker import /busybox.tar busybox >/dev/null",
        "docker network create pair >/dev/null",
        f"docker run -d --name server -h served --network pair -p 8080:80 -m 64m --cpus 1 busybox {serve} >/dev/null",
        f"docker run --rm --network pair busybox /busybox sh -c '{fetch}'",
        "/.aenv/busybox wget -qO- http://198.19.255.2:8080/hostname",
        "docker exec server /busybox cat /sys/fs/cgroup/memory.max",
        "docker run --rm busybox /busybox grep ^nameserver /etc/resolv.conf",
        "docker info -f '{{.Driver}}'",
    ) == ["served", "served", str(64 << 20), NAME_SERVER, "overlay2"]


@pytest.mark.full
def test_a_user_mounts_with_fuse(booted: Sandbox) -> None:
    commands = "cd; mkdir from to; echo through >from/file", "bindfs --no-allow-other from to", "cat to/file"
    assert lines(booted, *commands, "fusermount -u to", "ls to", user="user") == ["through"]


@pytest.mark.full
@pytest.mark.parametrize("iptables", ["iptables-nft", "iptables-legacy"])
def test_a_firewall_rule_takes_effect(booted: Sandbox, iptables: str) -> None:
    rule = "OUTPUT -d 127.0.0.9 -p tcp -j REJECT"
    attempt = "(: </dev/tcp/127.0.0.9/49983) 2>/dev/null && echo open || echo closed"
    commands = attempt, f"{iptables} -A {rule}", attempt, f"{iptables} -D {rule}", attempt
    assert lines(booted, *commands) == ["open", "closed", "open"]


@pytest.mark.full
def test_tmux_outlives_its_command(booted: Sandbox) -> None:
    lines(booted, "tmux new-session -d -s work", user="user")
    lines(booted, "systemctl daemon-reexec")
    lines(booted, "tmux send-keys -t work 'echo $((6 * 7))' Enter", user="user")
    wait_until(lambda: "42" in lines(booted, "tmux capture-pane -p -t work", user="user"))


@pytest.mark.full
def test_a_boot_from_disk_starts_the_units_again(tracker: Tracker, template: str) -> None:
    snapshot = post(tracker.create(template), "snapshots", 201, memory=False)["snapshotID"]
    sandbox = tracker.create(snapshot, request_timeout=CREATE_SECONDS)
    assert lines(sandbox, "cat /boots", "systemctl is-active docker") == ["sandbox", "sandbox", "active"]


@pytest.mark.full
def test_a_poweroff_ends_the_sandbox_and_a_signal_does_not(tracker: Tracker, template: str) -> None:
    sandbox = tracker.create(template)
    signals = "for _ in {1..9}; do kill -INT 1; done", "kill -TERM 1", "kill -KILL 1 -1", "sleep 5"
    lines(sandbox, *signals)
    assert lines(sandbox, "cat /proc/1/comm") == ["systemd"]
    sandbox = tracker.create(template)
    # The answer may or may not get out first.
    with suppress(Exception):
        sandbox.commands.run("poweroff", background=True)
    wait_until(lambda: is_gone(sandbox))


@pytest.mark.full
def test_a_variable_turns_systemd_off_and_docker_runs_without_it(
    tracker: Tracker, builder: Builder, systemd_image: str
) -> None:
    recipe = Template().from_image(systemd_image).set_envs({"AENV_SYSTEMD": "0"}).set_user("root")
    assert lines(
        tracker.create(builder.build(recipe, memory_mb=1024).name),
        "cat /proc/1/comm",
        "dockerd >/var/log/dockerd 2>&1 &",
        "until docker import /busybox.tar busybox >/dev/null 2>&1; do kill -0 $!; sleep 2; done",
        "docker run --rm -m 64m busybox /busybox cat /sys/fs/cgroup/memory.max",
    ) == ["init", str(64 << 20)]
