"""The programs in examples/."""

import subprocess
import sys
from pathlib import Path

import pytest
from raw import request

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.machine_only
def test_the_tree_search_finds_a_path_and_leaves_no_sandbox() -> None:
    def sandboxes() -> set[str]:
        return {one["sandboxID"] for one in request("GET", "/v2/sandboxes?metadata=example%3Dtree_search").json()}

    before = sandboxes()
    printed = subprocess.check_output([sys.executable, EXAMPLES / "tree_search.py"], text=True)
    assert printed.endswith("from 1 to 70:\n+ 7 = 8\n* 3 = 24\n* 3 = 72\n- 2 = 70\n")
    assert sandboxes() <= before


@pytest.mark.machine_only
def test_a_group_of_rollouts_forks_from_one_state() -> None:
    printed = subprocess.check_output([sys.executable, EXAMPLES / "rollout_group.py"], text=True).splitlines()
    assert [line.split()[:4] for line in printed] == [
        ["reward", reward, "advantage", advantage]
        for reward, advantage in (("1", "+0.50"), ("0", "-0.50"), ("0", "-0.50"), ("1", "+0.50"))
    ]
    assert request("GET", "/v2/sandboxes?metadata=example%3Drollout_group").json() == []
