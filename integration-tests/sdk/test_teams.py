"""Several API keys: what each sees, how much each may have, and how they change."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import e2b
import pytest
from node_host import SERVER, on_node, restart
from raw import request
from states import TIMEOUT, call, mark, mark_of
from teams import Team, admitted, is_accepted, new_key, write_teams
from waiting import wait_until

pytestmark = pytest.mark.machine_only
BASE = {"templateID": "base", "timeout": TIMEOUT}


@pytest.fixture
def teams() -> Iterator[tuple[Team, Team]]:
    red, blue = Team(), Team()
    with admitted(red, blue):
        yield red, blue


def test_no_route_shows_or_changes_what_is_another_teams(teams: tuple[Team, Team]) -> None:
    red, blue = teams
    volume = red.call("POST", "/volumes", 201, {"name": "data"})["volumeID"]
    secret = red.call("POST", "/secrets", 201, {"name": "token", "value": "red"})
    build = red.call("POST", "/v3/templates", 202, {"name": "image"})
    sandbox = red.call("POST", "/v2/sandboxes", 201, BASE, **{"Idempotency-Key": "same"})["sandboxID"]
    snapshot = red.call("POST", f"/sandboxes/{sandbox}/snapshots", 201, {"name": "state"})["snapshotID"]
    own = blue.call("POST", "/v2/sandboxes", 201, BASE, **{"Idempotency-Key": "same"})["sandboxID"]
    restart(SERVER)

    names = {
        "sandboxes": [sandbox],
        "snapshots": [snapshot, "state"],
        "templates": [build["templateID"], "image", snapshot, "state", f"{red.name}@image", f"{red.name}@state"],
        "volumes": [volume],
        "secrets": [secret["secretID"], "token"],
    }
    body = {"timeout": 1, "snapshotID": snapshot, "value": "x", "image": "127.0.0.1:1/x", "pausedRetentionSeconds": 9}
    tried, description = 0, request("GET", "/openapi.json").json()

    def fields_of(schema: dict) -> set[str]:
        if "$ref" in schema:
            return fields_of(description["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        return set(schema.get("properties", ())).union(*map(fields_of, schema.get("allOf", ())))

    def body_for(operation: dict) -> dict | None:
        """A field that the route does not take would be refused before the name is looked up."""
        if "requestBody" not in operation:
            return None
        taken = fields_of(operation["requestBody"]["content"]["application/json"]["schema"])
        return {field: value for field, value in body.items() if field in taken}

    for path, item in description["paths"].items():
        area = path.removeprefix("/v2").split("/")[1]
        for method in {"get", "post", "put", "delete"} & item.keys():
            # An upload's link is not about the template in its path.
            for name in names.get(area, []) if "{" in path and "/files/" not in path else []:
                filled = path.format(id=name, name=name, build=build["buildID"], session="any")
                # Only a gateway recovers a sandbox, so a node does not look for it.
                blue.call(method.upper(), filled, 501 if path.endswith("/recover") else 404, body_for(item[method]))
                tried += 1
    assert tried > 60
    listings = ["/sandboxes", "/v2/sandboxes", "/snapshots", "/templates", "/volumes", "/secrets", "/lineage"]
    for path in [*listings, f"/sandboxes/metrics?sandbox_ids={sandbox}"]:
        ids = [sandbox, snapshot, build["templateID"], volume, secret["secretID"]]
        shown = [any(one.encode() in team.request("GET", path).body for one in ids) for team in teams]
        assert shown == [True, False], path

    rule = {"example.test": [{"transform": {"headers": {"Token": secret["placeholder"]}}}]}
    blue.call("POST", "/v2/sandboxes", 404, {"templateID": snapshot})
    blue.call("POST", "/v2/sandboxes", 400, {**BASE, "volumeMounts": [{"name": "data", "path": "/mnt"}]})
    blue.call("PUT", f"/sandboxes/{own}/network", 400, {"rules": rule})
    blue.call("POST", f"/sandboxes/{own}/rollback", 404, {"snapshotID": snapshot})
    blue.call("POST", "/templates/tags", 409, {"target": "base", "tags": ["mine"]})
    for path in ("/store/gc", "/node/drain", "/node/fsck"):
        assert "operator" in blue.call("POST", path, 403, {})["message"]

    assert {one["sandboxID"]: one["team"] for one in call("GET", "/v2/sandboxes", 200)}[sandbox] == red.name
    call("POST", f"/sandboxes/{sandbox}/pause", 204, {})
    call("GET", "/snapshots/state", 404)
    assert red.call("GET", "/snapshots/state", 200)["snapshotID"] == snapshot


def test_teams_may_use_the_same_names(teams: tuple[Team, Team], tmp_path: Path) -> None:
    (tmp_path / "note").write_text("the same file")
    for team in teams:
        template = e2b.Template(file_context_path=tmp_path).from_template("base").copy("note", "/note")
        log: list[str] = []
        team.sdk.Template.build(template, "same", on_build_logs=lambda entry, log=log: log.append(entry.message))
        assert not [line for line in log if "CACHED" in line or "Skipping upload" in line]
        sandbox = team.sdk.Sandbox.create("same", timeout=TIMEOUT)
        mark(sandbox, team.name)
        sandbox.create_snapshot("state")
        sandbox.kill()
        team.call("POST", "/volumes", 201, {"name": "same"})
        team.call("POST", "/secrets", 201, {"name": "same", "value": team.name})
    found_marks = [mark_of(team.sdk.Sandbox.create("state", timeout=TIMEOUT)) for team in teams]
    assert found_marks == [team.name for team in teams]
    teams[0].call("DELETE", "/templates/same", 204)
    assert [team.sdk.Template.exists("same") for team in teams] == [False, True]


def test_quotas_hold_in_a_burst_and_after_a_restart() -> None:
    team = Team(sandboxes=2, memory_mb=4096, paused=1, snapshots=1, templates=1, volumes=1)
    with admitted(team):
        with ThreadPoolExecutor(4) as threads:
            answers = list(threads.map(lambda _: team.request("POST", "/v2/sandboxes", BASE), range(4)))
        assert sorted(answer.status for answer in answers) == [201, 201, 429, 429]
        first, second = (f"/sandboxes/{one['sandboxID']}" for one in team.call("GET", "/sandboxes", 200))
        restart(SERVER)
        assert "maximum number of concurrent" in team.call("POST", "/v2/sandboxes", 429, BASE)["message"]
        assert team.call("POST", f"{first}/fork", 201, {})[0]["error"]["code"] == 429
        for path, status, quota in [
            (f"{first}/snapshots", 201, "snapshots"),
            ("/volumes", 201, "volumes"),
            ("/v3/templates", 202, "templates"),
        ]:
            bodies = [{"name": f"{quota}-{number}"} for number in range(4)]
            with ThreadPoolExecutor(4) as threads:
                answers = list(threads.map(partial(team.request, "POST", path), bodies))
            [admitted_name] = [body["name"] for body, answer in zip(bodies, answers) if answer.status == status]
            assert (
                sum(answer.status == 403 and f"quota of {quota}" in answer.json()["message"] for answer in answers) == 3
            )
        team.call("POST", "/v3/templates", 202, {"name": f"{admitted_name}:again"})
        team.call("POST", f"{first}/pause", 204, {})
        assert "quota of paused" in team.call("POST", "/v2/sandboxes", 403, BASE)["message"]
        team.call("POST", f"{first}/connect", 201, {"timeout": TIMEOUT})
        team.call("DELETE", second, 204)
        assert "quota of memory_mb" in team.call("POST", "/v2/sandboxes", 403, {**BASE, "memoryMB": 8192})["message"]
        team.call("POST", "/v2/sandboxes", 201, BASE)


def test_keys_rotate_while_the_node_runs(teams: tuple[Team, Team]) -> None:
    (team, _), successor = teams, new_key()
    sandbox = team.call("POST", "/v2/sandboxes", 201, BASE)["sandboxID"]
    write_teams(team.entry(team.key, successor))
    wait_until(lambda: is_accepted(successor))
    write_teams(f"[{team.name}]\nkeys = {successor}\n")
    wait_until(lambda: "line 2" in (call("GET", "/node", 200)["keysProblem"] or ""))
    assert is_accepted(team.key) and is_accepted(successor)
    write_teams(team.entry(successor))
    wait_until(lambda: not is_accepted(team.key))
    assert request("GET", f"/sandboxes/{sandbox}", headers={"X-API-Key": successor}).status == 200

    operator, file = new_key(), '"$AENV_HOME/server/api-key"'
    on_node("sh", "-c", f"echo {operator} >>{file}")
    wait_until(lambda: request("POST", "/store/gc", {"dryRun": True}, {"X-API-Key": operator}).status == 200)
    on_node("sh", "-c", f"sed -i 2d {file}")
    wait_until(lambda: not is_accepted(operator))


def test_no_key_token_or_secret_is_logged(teams: tuple[Team, Team], private_registry) -> None:
    (team, _), hidden, wrong = teams, new_key(), new_key()
    request("GET", "/sandboxes", headers={"X-API-Key": wrong})
    team.call("POST", "/secrets", 201, {"name": "token", "value": hidden})
    volume = team.call("POST", "/volumes", 201, {"name": "data"})
    login = {"type": "registry", "username": "someone", "password": hidden}
    team.call("POST", "/v2/sandboxes", 400, {"image": private_registry.reference(), "imageRegistry": login})
    with pytest.raises(e2b.BuildException):
        template = e2b.Template().from_template("base").set_envs({"TOKEN": hidden})
        team.sdk.Template.build(template.run_cmd(f"echo $TOKEN; false {hidden}"), "failing")
    network = {"allowPublicTraffic": False, "rules": {"example.test": [{"transform": {"headers": {"A": hidden}}}]}}
    made = team.call("POST", "/v2/sandboxes", 201, {**BASE, "envVars": {"TOKEN": hidden}, "network": network})
    sandbox = team.sdk.Sandbox.connect(made["sandboxID"])
    sandbox.pause()
    sandbox.connect()
    crash = "echo $TOKEN >/dev/console; sleep 1; echo c >/proc/sysrq-trigger"
    sandbox.commands.run(crash, user="root", background=True).disconnect()
    wait_until(lambda: team.call("GET", "/sandboxes/failed", 200))
    assert hidden in team.call("GET", f"/sandboxes/{sandbox.sandbox_id}", 404)["message"]
    assert "because" not in teams[1].call("GET", f"/sandboxes/{sandbox.sandbox_id}", 404)["message"]
    assert teams[1].call("GET", "/sandboxes/failed", 200) == []

    logs = on_node("sh", "-c", 'cat "$AENV_HOME"/log/*')
    assert f"{sandbox.sandbox_id} ended" in logs
    tokens = [made["envdAccessToken"], made["trafficAccessToken"], volume["token"]]
    for text in [os.environ["E2B_API_KEY"], team.key, wrong, hidden, *tokens]:
        assert not [line for line in logs.splitlines() if text in line]
