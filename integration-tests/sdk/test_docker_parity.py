"""A sandbox behaves as Docker did for the same image and script, except for docs/reference/docker-differences.md."""

import re
import tomllib

import pytest
from docker_parity import GROUPS, HERE, in_sandbox, observe, recorded
from states import Tracker

DIFFERENCES = tomllib.loads((HERE / "differences.toml").read_text())


@pytest.mark.parametrize(
    "group",
    [
        pytest.param(group, marks=getattr(pytest.mark, "always_in_lab" if group == "signals" else "machine_only"))
        for group in GROUPS
    ],
)
def test_scripts_do_what_they_did_under_docker(tracker: Tracker, group: str) -> None:
    expected = recorded()["results"][group]
    for name, difference in DIFFERENCES.get(group, {}).items():
        assert all(expected[name].get(part, "") != value for part, value in difference.items()), name
        expected[name] = {part: value for part, value in (expected[name] | difference).items() if value not in ("", [])}
    seen = observe(group, in_sandbox(tracker.create()))
    assert list(seen) == list(expected), "run integration-tests/record-docker.sh"
    assert {name: (seen[name], expected[name]) for name in seen if seen[name] != expected[name]} == {}


@pytest.mark.machine_only
def test_the_docs_give_a_reason_for_each_difference() -> None:
    page = (HERE.parents[2] / "docs/reference/docker-differences.md").read_text()
    listed = {name for group in DIFFERENCES.values() for name in group}
    scripts = {name for group in GROUPS.values() for name in group}
    last_cells = "".join(re.findall(r"\|([^|\n]*)\|$", page, re.MULTILINE))
    assert set(re.findall(r"`([\w-]+)`", last_cells)) & scripts == listed
