"""The examples in the documentation work, and its links lead somewhere.

Each fenced block runs against the test node, unless the line before it is `<!-- not run: REASON -->`. A page's blocks of
one language run in order as one script, in an empty folder. A comment `prints TEXT` promises that line of output.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from raw import request

HERE = Path(__file__).parent
REPO = HERE.parents[1]
PAGES = sorted([*REPO.glob("*.md"), *REPO.glob("docs/**/*.md")])
BLOCK = re.compile(
    r"^(?:<!-- not run: (?P<reason>[^\n]+) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL
)
# The TypeScript examples have no types, so Node.js runs them as they are.
RUNNERS = {
    "sh": (".sh", ["bash", "-euo", "pipefail"]),
    "python": (".py", [sys.executable]),
    "ts": (".mjs", ["node"]),
}

pytestmark = pytest.mark.machine_only


@dataclass
class Block:
    language: str
    code: str
    reason: str | None


def name_of(page: Path) -> str:
    return str(page.relative_to(REPO))


def blocks_of(page: Path) -> list[Block]:
    return [Block(**found.groupdict()) for found in BLOCK.finditer(page.read_text())]


def prose_of(page: Path) -> str:
    return BLOCK.sub("", page.read_text())


def script_of(page: Path, language: str) -> str:
    return "".join(block.code for block in blocks_of(page) if block.language == language and not block.reason)


def anchors_of(page: Path) -> set[str]:
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def accepted_by(*command: str) -> Callable[[str], object]:
    return lambda code: subprocess.run(command, input=code, text=True, check=True)


def check_chart(code: str) -> None:
    """Each series of a Mermaid chart has one value for each label."""
    labels, *series = [json.loads(found) for found in re.findall(r"\[.*\]", code)]
    assert series and all(len(values) == len(labels) for values in series)


SYNTAX_CHECKS: dict[str, Callable[[str], object]] = {
    "sh": accepted_by("bash", "-n"),
    "python": lambda code: compile(code, "example", "exec"),
    "ts": accepted_by("node", "--input-type=module", "--check"),
    "toml": tomllib.loads,
    "yaml": yaml.safe_load,
    "mermaid": check_chart,
}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_each_block_is_run_or_gives_a_reason_and_has_valid_syntax(page: Path) -> None:
    assert "```" not in prose_of(page), "a fenced block must start in the first column"
    for block in blocks_of(page):
        assert block.reason or block.language in RUNNERS, f"say why this block is not run:\n{block.code}"
        if block.reason and block.language != "text":
            SYNTAX_CHECKS[block.language](block.code)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_each_relative_link_resolves(page: Path) -> None:
    def resolves(link: str) -> bool:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\(([^)\s]+)\)", prose_of(page))
    assert [link for link in links if "://" not in link and not resolves(link)] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_each_item_that_links_to_code_is_in_that_file(page: Path) -> None:
    links = re.findall(r"\[`(?:\w+::)*(\w+)`\]\(([^)]+\.(?:rs|proto))\)", prose_of(page))
    assert [(item, path) for item, path in links if item not in re.split(r"\W", (page.parent / path).read_text())] == []


def test_the_index_lists_every_page() -> None:
    index = (REPO / "docs/README.md").read_text()
    assert [page for page in REPO.glob("docs/*/*.md") if f"({page.relative_to(REPO / 'docs')})" not in index] == []


@pytest.fixture
def kills_new_sandboxes() -> Iterator[None]:
    """Some examples leave their sandboxes to the timeout."""

    def listed() -> set[str]:
        return {sandbox["sandboxID"] for sandbox in request("GET", "/v2/sandboxes").json()}

    before = listed()
    yield
    for sandbox_id in listed() - before:
        request("DELETE", f"/sandboxes/{sandbox_id}")


@pytest.mark.usefixtures("kills_new_sandboxes")
@pytest.mark.parametrize(
    ("page", "language"),
    [
        pytest.param(page, language, id=f"{name_of(page)}-{language}")
        for page in PAGES
        for language in RUNNERS
        if script_of(page, language)
    ],
)
def test_the_examples_run_and_print_what_they_promise(page: Path, language: str, tmp_path: Path) -> None:
    script = script_of(page, language)
    path = os.environ["PATH"]
    if "grpcurl" in script:
        path += os.pathsep + str(Path(os.environ.get("AENV_GRPCURL", "")).parent)
        if not shutil.which("grpcurl", path=path):
            pytest.skip("there is no grpcurl")
    suffix, runner = RUNNERS[language]
    (tmp_path / f"example{suffix}").write_text(script)
    (tmp_path / "node_modules").symlink_to(HERE / "node_modules")

    done = subprocess.run(
        [*runner, f"example{suffix}"],
        cwd=tmp_path,
        env={**os.environ, "PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    # Each search consumes the iterator, so the promised lines must come in order.
    printed = iter(done.stdout.splitlines())
    for promised in re.findall(r"(?:#|//) prints (.*)", script):
        assert promised in printed, done.stdout
