"""The web console, in headless Chromium. With AENV_SCREENSHOTS set to a folder, each view is saved there."""

import os
import re
import shutil
from pathlib import Path

import pytest
from e2b import Template
from e2b.exceptions import BuildException
from playwright.sync_api import expect, sync_playwright
from states import call, detail, is_gone
from waiting import PATIENCE_SECONDS, wait_until

pytestmark = pytest.mark.machine_only
MARKUP = "<img src=x onerror=alert(1)>&amp;\"'%41"
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("!!! THE CONSOLE IS NOT TESTED: put chromium on PATH !!!")
    expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(browser):
    """Signed in. Afterwards, it must have asked no other host and met no script error."""
    page, node, troubles = browser.new_page(viewport={"width": 1360, "height": 720}), os.environ["E2B_API_URL"], []
    page.set_default_timeout(1000 * PATIENCE_SECONDS)
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda line: re.search("Policy|Trusted", line.text) and troubles.append(line.text))
    page.on("request", lambda request: request.url.startswith(node + "/") or troubles.append(request.url))
    page.goto(f"{node}/console")
    sign_in(page, os.environ["E2B_API_KEY"])
    expect(page.locator("#load")).to_contain_text("promised")
    yield page
    assert page.locator("img").count() == 0 and troubles == []
    page.close()


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def look(page, name):
    if folder := os.environ.get("AENV_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def filter_by(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Tab")


def test_it_shows_nothing_without_the_key(page):
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, "e2b_wrong")
    expect(page.get_by_role("alert")).to_contain_text("not this node's")
    expect(page.locator("#load > *, #view table")).to_have_count(0)
    assert page.evaluate("sessionStorage.length + localStorage.length + document.cookie.length") == 0
    look(page, "sign-in")


def test_sandboxes_are_filtered_acted_on_and_drawn_as_a_tree(page, tracker):
    odd = MARKUP.replace("&", "")
    sandbox, other = tracker.create(metadata={"note": MARKUP, "é": odd}), tracker.create()
    rows, row = page.locator("tbody tr"), page.locator("tr", has_text=sandbox.sandbox_id)
    filter_by(page, "Metadata", f"owner={tracker.metadata['owner']}")
    expect(rows).to_have_count(2)
    expect(row).to_contain_text(f"note={MARKUP}")
    filter_by(page, "Metadata", f"owner={tracker.metadata['owner']} & é={odd}")
    expect(rows).to_have_count(1)

    row.get_by_role("button", name="Fork").click()
    expect(rows).to_have_count(2)
    row.get_by_role("button", name="Pause").click()
    expect(row).to_contain_text("paused")
    look(page, "sandboxes")
    page.get_by_label("State").select_option("paused")
    expect(rows).to_have_count(1)
    row.get_by_role("button", name="Resume").click()
    expect(rows).to_have_count(0)
    assert detail(sandbox)["state"] == "running"

    page.get_by_label("State").select_option("running")
    row.get_by_role("button", name="Snapshot").click()
    expect(page.locator("svg a")).to_have_count(4)
    page.locator("svg a", has_text="fork").locator("text").click()
    expect(page.locator("svg circle")).to_have_count(2)
    expect(page.locator("svg path")).to_have_count(len(call("GET", f"/lineage?id={sandbox.sandbox_id}", 200)))
    look(page, "tree")

    page.get_by_role("link", name="Sandboxes").click()
    page.once("dialog", lambda dialog: dialog.dismiss())
    row.get_by_role("button", name="Kill").click()
    page.once("dialog", lambda dialog: dialog.accept())
    page.locator("tr", has_text=other.sandbox_id).get_by_role("button", name="Kill").click()
    wait_until(lambda: page.wait_for_timeout(50) or is_gone(other))
    # Until then the other rows may yet move.
    expect(page.locator("tr", has_text=other.sandbox_id)).to_have_count(0)
    row.get_by_role("button", name="Log").click()
    expect(page.locator("table")).to_contain_text("Sandbox forked")


def test_a_build_log_is_text(page, builder):
    name = builder.name()
    with pytest.raises(BuildException):
        builder.build(Template().from_template("base").run_cmd(f"cat <<'END'\n{MARKUP}\nEND\nexit 3"), name)
    page.get_by_role("link", name="Builds").click()
    expect(page.locator("tr", has_text=name)).to_contain_text("error")
    page.get_by_role("link", name=name).click()
    expect(page.locator("pre div").filter(has_text=re.compile(rf"M\s+{re.escape(MARKUP)}$"))).to_have_count(1)
    expect(page.locator("pre.error")).to_contain_text("3")
    look(page, "build")


def test_the_terminal_runs_a_shell_and_a_pager_and_ends_with_its_view(page, tracker):
    sandbox, screen = tracker.create(), page.locator(".screen")
    sandbox.files.write("text", f"\x1b]0;title\x07\x1b[31mred\x1b[0m 漢é {MARKUP}\nwrong\r\x1b[Kright\n")
    page.locator("tr", has_text=sandbox.sandbox_id).get_by_role("button", name="Terminal").click()
    expect(screen).to_contain_text("user@sandbox")
    page.keyboard.type("cat textt")
    page.keyboard.press("Backspace")
    page.keyboard.press("Enter")
    expect(screen).to_contain_text(f"red 漢é {MARKUP}")
    expect(screen.get_by_text("red", exact=True)).to_have_css("color", "rgb(224, 108, 117)")
    expect(screen).to_contain_text("right")
    expect(screen).not_to_contain_text(re.compile("wrong|title"))

    page.keyboard.type("seq 7000 7500 | less\n")
    expect(screen).to_contain_text("7010")
    expect(screen).not_to_contain_text("right")
    page.keyboard.type("q")
    expect(screen).to_contain_text("right")
    page.keyboard.type("sh -c 'echo $((6 * 7))s; exec sleep 1000'\n")
    expect(screen).to_contain_text("42s")
    page.keyboard.press("Control+c")
    page.keyboard.type("echo status $?\n")
    expect(screen).to_contain_text("status 130")
    look(page, "terminal")
    page.get_by_role("link", name="Sandboxes").click()
    wait_until(lambda: page.wait_for_timeout(50) or sandbox.commands.list() == [])
