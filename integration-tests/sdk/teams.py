"""Teams on the test node, for the length of a `with`."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import e2b
from node_host import on_node
from raw import Answer, request
from waiting import wait_until

FILE = '"$AENV_HOME/server/teams.toml"'


def new_key() -> str:
    return f"e2b_{secrets.token_hex(20)}"


def write_teams(text: str) -> None:
    on_node("sh", "-c", f'printf %s "$1" >{FILE}.new && mv {FILE}.new {FILE}', "sh", text)


def is_accepted(key: str) -> bool:
    # A gateway asks every node for this listing, and each reads the file by itself.
    return request("GET", "/snapshots", headers={"X-API-Key": key}).status == 200


class Team:
    def __init__(self, **quota: int) -> None:
        self.name, self.key, self.quota = f"team-{secrets.token_hex(4)}", new_key(), quota
        url = os.environ["E2B_API_URL"]
        self.sdk = e2b.E2B(api_url=url, sandbox_url=url, api_key=self.key, request_timeout=600, retries=0)

    def entry(self, *keys: str) -> str:
        quota = "".join(f"quota.{name} = {most}\n" for name, most in self.quota.items())
        return f"[{self.name}]\nkeys = {json.dumps(keys or [self.key])}\n{quota}"

    def request(self, method: str, path: str, body: Any = None, **headers: str) -> Answer:
        return request(method, path, body, {"X-API-Key": self.key, **headers})

    def call(self, method: str, path: str, status: int, body: Any = None, **headers: str) -> Any:
        answer = self.request(method, path, body, **headers)
        assert answer.status == status, f"{method} {path}: {answer.status} {answer.body!r}"
        return answer.json() if answer.body else None

    def clear(self) -> None:
        for listing, folder, field in [
            ("/v2/sandboxes", "sandboxes", "sandboxID"),
            ("/snapshots", "templates", "snapshotID"),
            ("/templates", "templates", "templateID"),
            ("/volumes", "volumes", "volumeID"),
            ("/secrets", "secrets", "secretID"),
        ]:
            while own := [one for one in self.call("GET", listing, 200) if not one.get("isDefault")]:
                self.call("DELETE", f"/{folder}/{own[0][field]}", 204)


@contextmanager
def admitted(*teams: Team) -> Iterator[None]:
    def admit() -> None:
        write_teams("".join(team.entry() for team in teams))
        wait_until(lambda: all(is_accepted(team.key) for team in teams))

    admit()
    try:
        yield
    finally:
        admit()
        for team in teams:
            team.clear()
        on_node("sh", "-c", f"rm {FILE}")
