"""What one team's builds and images must not give to another, or take from it."""

import os
from collections.abc import Iterator
from dataclasses import replace

import pytest
from images import busybox, layer, unique
from servers import PASSWORD, USERNAME, Registry
from teams import Team, admitted
from waiting import wait_until

pytestmark = pytest.mark.machine_only


@pytest.fixture
def teams() -> Iterator[list[Team]]:
    with admitted(*(teams := [Team(), Team(), Team()])):
        yield teams


def test_a_cached_layer_is_for_those_who_could_download_it(
    teams: list[Team], registry: Registry, private_registry: Registry
) -> None:
    first, colleague, stranger = teams
    secret = layer(unique("secret"))
    login = {"type": "registry", "username": USERNAME, "password": PASSWORD}
    private = {"image": private_registry.push(busybox().plus(secret)), "imageRegistry": login}
    for team in (first, colleague):
        team.call("POST", "/v2/sandboxes", 201, private)
    assert len(private_registry.downloads(secret.digest)) == 1

    claiming = busybox().plus(replace(layer(unique()), diff_id=secret.diff_id))
    for image in (claiming, claiming.plus(layer(unique()))):
        assert secret.diff_id in stranger.call("POST", "/v2/sandboxes", 400, {"image": registry.push(image)})["message"]
    for _ in range(2):
        stranger.call("POST", "/v2/sandboxes", 201, {"image": registry.push(busybox().plus(secret))})
    assert len(registry.downloads(secret.digest)) == 1


@pytest.mark.full
def test_hung_builds_hold_up_neither_creates_nor_other_teams(teams: list[Team], registry: Registry) -> None:
    guests, image = max(8, len(os.sched_getaffinity(0))), registry.push(busybox())

    def start_build(team: Team, name: str, command: str) -> str:
        build = team.call("POST", "/v3/templates", 202, {"name": name, "memoryMB": 256})
        path = f"/templates/{build['templateID']}/builds/{build['buildID']}"
        team.call("POST", f"/v2{path}", 202, {"fromImage": image, "steps": [{"type": "RUN", "args": [command]}]})
        return f"{path}/status"

    def hang(team: Team) -> None:
        builds = [start_build(team, f"hung-{n}", f"echo begun; sleep 9999 # {n}") for n in range(guests)]

        def begun() -> int:
            logs = (team.call("GET", build, 200)["logEntries"] for build in builds)
            return sum(entry["message"] == "begun" for log in logs for entry in log)

        wait_until(lambda: begun() == guests // 2)

    hang(teams[0])
    quick = start_build(teams[1], "quick", "true")
    wait_until(lambda: teams[1].call("GET", quick, 200)["status"] == "ready")
    hang(teams[1])
    # The create needs the very layer that a build is queueing for.
    image = registry.push(busybox().plus(layer(unique())))
    start_build(teams[2], "queued", "true")
    teams[2].call("POST", "/v2/sandboxes", 201, {"image": image, "memoryMB": 256})
