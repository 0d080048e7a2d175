"""Building templates and starting images, on a node that others use too."""

import re
import uuid
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote

from e2b import BuildInfo, Sandbox, Template
from states import Tracker, call
from waiting import wait_until

# A first create waits for a conversion, and maybe for a boot.
CREATE_SECONDS = 600


@dataclass
class Built:
    info: BuildInfo
    log: list[str]

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def cached(self) -> list[str]:
        """Returns the steps that did not run."""
        return [found[1] for line in self.log if (found := re.match(r"\[\d+/\d+\] CACHED (.*)", line))]


class Builder:
    """On exit, it deletes the templates that it named."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def name(self, prefix: str = "test-") -> str:
        self._names.append(prefix + uuid.uuid4().hex)
        return self._names[-1]

    def build(self, template: Any, name: str | None = None, **options: Any) -> Built:
        log: list[str] = []
        info = Template.build(
            template, name or self.name(), on_build_logs=lambda entry: log.append(entry.message), **options
        )
        return Built(info, log)

    def request(self, **body: Any) -> BuildInfo:
        """A build that waits for `trigger`, for the fields that no SDK sends."""
        name = self.name()
        answer = call("POST", "/v3/templates", 202, {"name": name, **body})
        return BuildInfo(answer["templateID"], answer["buildID"], name, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in self._names:
            Template.delete(name)


def trigger(build: BuildInfo, status: int = 202, **body: Any) -> Any:
    return call("POST", f"/v2/templates/{build.template_id}/builds/{build.build_id}", status, body)


def status_of(build: BuildInfo) -> dict[str, Any]:
    return call("GET", f"/templates/{build.template_id}/builds/{build.build_id}/status", 200)


def outcome(build: BuildInfo) -> dict[str, Any]:
    wait_until(lambda: status_of(build)["status"] in ("ready", "error"))
    return status_of(build)


def push(source: str, image: str, status: int = 200, **body: Any) -> dict[str, Any]:
    return call("POST", f"/templates/{quote(source, safe='')}/push", status, {"image": image, **body})


def start_image(tracker: Tracker, image: str, **options: Any) -> Sandbox:
    return tracker.create(f"docker://{image}", request_timeout=CREATE_SECONDS, **options)


def create(tracker: Tracker, **body: Any) -> Sandbox:
    """Creates a sandbox through the raw API, for the fields that no SDK sends."""
    created = call("POST", "/v2/sandboxes", 201, {"timeout": 1800, "metadata": tracker.metadata, **body})
    return Sandbox.connect(created["sandboxID"])


def refusal(tracker: Tracker, status: int, **body: Any) -> str:
    """Returns the error message of a create that must fail, and checks that it left no sandbox."""
    before = tracker.listed()
    metadata = {**tracker.metadata, **body.pop("metadata", {})}
    message = call("POST", "/v2/sandboxes", status, {"metadata": metadata, **body})["message"]
    assert tracker.listed() == before
    return message


def lines(sandbox: Sandbox, *commands: str, **options: Any) -> list[str]:
    """What these commands print. They share a shell, since each new one takes seconds in the lab."""
    return sandbox.commands.run("\n".join(("set -e", *commands)), timeout=300, **options).stdout.splitlines()
