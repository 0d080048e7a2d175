"""Requests that schemathesis makes up from the OpenAPI description. AENV_EXAMPLES is how many for each operation."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, settings
from node_host import on_node
from servers import Registry
from states import TIMEOUT
from teams import Team, admitted

pytestmark = pytest.mark.machine_only
EXAMPLES = int(os.environ.get("AENV_EXAMPLES") or 10)
CONFIG = schemathesis.Config.from_dict({"phases": {"coverage": {"enabled": "AENV_EXAMPLES" in os.environ}}})
schema = schemathesis.openapi.from_path(Path(__file__).parents[2] / "api-server/openapi.json", config=CONFIG)


@pytest.fixture(scope="module")
def team() -> Iterator[Team]:
    """Its quota keeps these requests from filling the node."""
    team = Team(sandboxes=2, cpus=2, memory_mb=2048, paused=2, snapshots=4, templates=20, volumes=20)
    with admitted(team):
        yield team
    assert "panicked at" not in on_node("sh", "-c", 'cat "$AENV_HOME"/log/*')


def kept_local(value: Any, registry: str, field: str = "") -> Any:
    """Puts every image on the test's own registry."""
    if isinstance(value, dict):
        return {name: kept_local(one, registry, name) for name, one in value.items()}
    if isinstance(value, list):
        return [kept_local(one, registry) for one in value]
    is_image = isinstance(value, str) and ("image" in field.lower() or value.startswith("docker://"))
    return f"{registry}/{value}" if is_image else value


def a_sandbox(team: Team) -> str:
    found = team.call("GET", "/v2/sandboxes", 200)
    body = {"templateID": "base", "timeout": TIMEOUT}
    return (found or [team.call("POST", "/v2/sandboxes", 201, body)])[0]["sandboxID"]


@schema.parametrize()
@settings(
    max_examples=EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
def test_no_request_is_an_internal_error(case: schemathesis.Case, team: Team, registry: Registry) -> None:
    case.body = kept_local(case.body, registry.reference().split("/")[0])
    # Otherwise nearly all would end at "not found".
    if "/sandboxes/{id}/" in case.path:
        case.path_parameters["id"] = a_sandbox(team)
    # A push of a real template takes too long to repeat.
    elif "/templates/{id}" in case.path and "/push" not in case.path and len(case.formatted_path) % 2:
        case.path_parameters["id"] = "base"
    answer = case.call(base_url=os.environ["E2B_API_URL"], headers={"X-API-Key": team.key}, timeout=600)
    # With this header a request is for the proxy, which has 502 for a sandbox that it does not know.
    is_proxied = "e2b-sandbox-id" in answer.request.headers
    assert answer.status_code not in (500, 504) and (answer.status_code != 502 or is_proxied), answer.text
