"""Hosted registries and teams: whose login is used, what a pull costs, and where the server may connect."""

import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

import pytest
from building import Builder, push, refusal, start_image
from e2b import BuildException, Sandbox, Template
from images import busybox, digest_of, file, layer
from node_host import SERVER
from registry_proxies import AWS_KEY, Reply, Request, basic_auth, ecr, like_quay, reverse_proxy, serving
from servers import Registry
from states import Tracker
from teams import Team, admitted

pytestmark = pytest.mark.machine_only
# The test node has `registry`, under the prefix "mirrored", as the mirror of a registry on this port.
MIRRORED_PORT = 18004
BALLAST = os.urandom(12 << 20)


@pytest.fixture(scope="module")
def teams() -> Iterator[tuple[Team, Team]]:
    pair = Team(), Team()
    with admitted(*pair):
        yield pair


@dataclass(frozen=True)
class Lazy:
    """An overlaybd image with BALLAST, of which a start reads little. A node reads it anew at each address."""

    template: str
    name: str


@pytest.fixture(scope="module")
def lazy(registry: Registry) -> Iterator[Lazy]:
    with Builder() as builder:
        image = busybox().plus(layer(file("ballast", BALLAST), compression=None))
        lazy = Lazy(builder.build(Template().from_image(registry.push(image))).name, uuid.uuid4().hex)
        push(lazy.template, registry.reference(lazy.name))
        yield lazy


def start(team: Team, image: str, status: int = 201, **fields: object) -> dict:
    return team.call("POST", "/v2/sandboxes", status, {"image": image, "timeout": 600, **fields})


def assert_reads_ballast(sandbox: Sandbox, registry: Registry, lazy: Lazy) -> None:
    before = len(registry.served(registry.reference(lazy.name)))
    assert digest_of(sandbox.files.read("/ballast", format="bytes")) == digest_of(BALLAST)
    assert len(registry.served(registry.reference(lazy.name))) > before


def test_a_revoked_login_ends_no_sandbox_of_another_team(teams, registry: Registry, lazy: Lazy, restart) -> None:
    logins = {f"{team.name}:secret" for team in teams}
    with reverse_proxy(registry, basic_auth(logins)) as address:
        made = [
            start(
                team,
                f"{address}/{lazy.name}",
                imageRegistry={"type": "registry", "username": team.name, "password": "secret"},
            )
            for team in teams
        ]
        logins.remove(f"{teams[1].name}:secret")
        restart(SERVER)
        assert_reads_ballast(teams[0].sdk.Sandbox.connect(made[0]["sandboxID"]), registry, lazy)
        for team in teams:
            team.clear()


def test_an_ecr_password_is_renewed_under_a_running_sandbox(
    builder: Builder, tracker: Tracker, registry: Registry, lazy: Lazy
) -> None:
    logins: set[str] = set()
    with ecr(logins), reverse_proxy(registry, basic_auth(logins)) as address:
        image, wrong = f"{address}/{lazy.name}", {**AWS_KEY, "type": "aws", "awsSecretAccessKey": "another-key"}
        message = refusal(tracker, 400, image=image, imageRegistry=wrong)
        assert "InvalidSignatureException" in message and "another-key" not in message
        sandbox = tracker.create(builder.build(Template().from_aws_registry(image, *AWS_KEY.values())).name)
        logins.clear()
        assert_reads_ballast(sandbox, registry, lazy)


def test_a_push_makes_a_new_repository_on_quay(registry: Registry, lazy: Lazy) -> None:
    name = uuid.uuid4().hex
    with reverse_proxy(registry, like_quay()) as address:
        pushed = push(lazy.template, f"{address}/{name}")
    assert pushed["digest"] == digest_of(registry.manifest(registry.reference(name)).body)


def test_a_restarted_node_pulls_nothing_again_and_outlasts_throttling(
    teams, tracker: Tracker, registry: Registry, busybox_image: str, restart
) -> None:
    asked: list[str] = []
    throttled: list[Reply] = []

    def guard(request: Request) -> Reply | None:
        asked.append(request.method)
        return throttled[0] if throttled else None

    with reverse_proxy(registry, guard) as address:
        image = busybox_image.replace(registry.address, address)
        start_image(tracker, image)
        asked.clear()
        restart(SERVER)
        start_image(tracker, image)
        assert asked == ["HEAD"]

        throttled.append((429, {"Retry-After": "3600"}, b""))
        restart(SERVER)
        start_image(tracker, image)
        # That answer was given to the operator, and with no login.
        start(teams[0], image, 503)
        refusal(tracker, 503, image=image, imageRegistry={"type": "registry", "username": "a", "password": "b"})


def test_a_mirror_stands_in_for_its_registry(tracker: Tracker, registry: Registry) -> None:
    name, asked = uuid.uuid4().hex, []
    registry.push(busybox(), name=f"mirrored/{name}")
    with serving(lambda request: asked.append(request.path) or (404, {}, b""), MIRRORED_PORT) as address:
        assert start_image(tracker, f"{address}/{name}").files.exists("/bin/busybox")
        refusal(tracker, 404, image=f"{address}/other")
    assert asked == ["/v2/other/manifests/latest"]


def test_a_team_reaches_no_private_host_that_is_not_listed(teams, tracker: Tracker, registry: Registry) -> None:
    team, asked = teams[0], []
    with serving(lambda request: asked.append(request) or (404, {}, b"")) as address:
        # The test node lists 127.0.0.1, and not this name for it.
        hidden = address.replace("127.0.0.1", "localhost")
        image = f"{hidden}/app"
        with reverse_proxy(registry, lambda _: (307, {"Location": f"http://{hidden}/"}, b"")) as listed:
            answers = [
                start(team, image, 400),
                start(team, f"{listed}/app", 400),
                team.call("POST", "/v2/sandboxes", 400, {"templateID": "base", "drives": [{"image": image}]}),
                team.call("POST", "/templates/base/push", 400, {"image": image}),
            ]
        assert all("private_registries" in answer["message"] for answer in answers), answers
        with pytest.raises(BuildException, match="private_registries"):
            team.sdk.Template.build(Template().from_image(image), "probe")
        assert asked == []
        refusal(tracker, 404, image=image)
