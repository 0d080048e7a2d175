"""A team's quota and its idempotency keys hold over all nodes, whatever strangers do and whoever hangs up."""

import select
from contextlib import closing

import pytest
from teams import new_key
from waiting import wait_until

from cluster.steps import TIMEOUT

pytestmark = pytest.mark.machine_only


@pytest.fixture
def team(cluster, image):
    """Returns the headers of a team that may run one sandbox, and a function that creates one from the image."""
    headers = {"X-API-Key": new_key()}
    (cluster.folder / "teams.toml").write_text(f"[green]\nkeys = ['{headers['X-API-Key']}']\nquota.sandboxes = 1\n")
    servers = [*cluster.gateways, *cluster.nodes]
    wait_until(lambda: all(one.request("GET", "/volumes", **headers)[0] == 200 for one in servers))

    def create(**options):
        body = {"image": image, "timeout": TIMEOUT, **options}
        return cluster.gateways[0].call("POST", "/v2/sandboxes", 201, body, **headers)

    return headers, create


def test_a_stranger_who_cannot_wake_a_sandbox_learns_nothing_of_its_team(cluster, team):
    gateway, (_, create) = cluster.gateways[0], team

    def asleep(is_public):
        sandbox = create(autoResume={"enabled": True}, network={"allowPublicTraffic": is_public})
        gateway.call("POST", f"/sandboxes/{sandbox['sandboxID']}/pause", 204)
        return sandbox

    def refusal(sandbox, status, **headers):
        route = {"E2b-Sandbox-Id": sandbox["sandboxID"], "X-API-Key": ""}
        return gateway.call("GET", "/envs", status, **route, **headers)["message"]

    public, private = asleep(True), asleep(False)
    create()
    assert "green" not in refusal(private, 401) + refusal(private, 403, **{"E2b-Sandbox-Port": "80"})
    assert "green" not in refusal(public, 429)
    for sandbox in (public, private):
        assert "green" in refusal(sandbox, 429, **{"X-Access-Token": sandbox["envdAccessToken"]})


def test_a_resume_counts_against_the_quota_after_its_caller_has_hung_up(cluster, team, image):
    (first, second), (headers, create) = cluster.gateways, team
    path = f"/sandboxes/{create()['sandboxID']}"
    first.call("POST", f"{path}/pause", 204, {"waitFor": "store"})
    [node] = [node for node in cluster.nodes if node.name == first.call("GET", path, 200)["node"]]
    with node.relay.recording() as requests, node.relay.hanging("/records/claims/"):
        with closing(first.begin("POST", f"{path}/connect", {"timeout": TIMEOUT}, **headers)):
            wait_until(lambda: any(one.method == "PUT" and "/records/claims/" in one.target for one in requests))
        creating = second.begin("POST", "/v2/sandboxes", {"image": image}, **headers)
        # The create waits behind the resume. A gateway that had forgotten the resume would answer in this time.
        assert select.select([creating.sock], [], [], 2)[0] == []
    with closing(creating):
        assert creating.getresponse().status == 429
    assert first.call("GET", path, 200)["state"] == "running"


@pytest.mark.full
def test_a_keyed_create_is_made_once_although_its_gateway_dies(cluster, image):
    first, second = cluster.gateways
    # No snapshot has this size, so the node must boot a guest first.
    body, key = {"image": image, "memoryMB": 300, "timeout": TIMEOUT}, {"Idempotency-Key": "slow"}
    with closing(first.begin("POST", "/v2/sandboxes", body, **key)):
        wait_until(lambda: any(node.vmm_count() for node in cluster.nodes))
        first.process.kill()
    made = second.call("POST", "/v2/sandboxes", 201, body, **key)["sandboxID"]
    wait_until(lambda: sum(node.vmm_count() for node in cluster.nodes) == sum(len(n.running()) for n in cluster.nodes))
    assert [one["sandboxID"] for one in second.call("GET", "/v2/sandboxes", 200)] == [made]
    first.start()
