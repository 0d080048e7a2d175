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
