"""Fixtures for tests that drive a running node through E2B's unmodified Python SDKs."""

import ipaddress
import os
import uuid
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

import e2b
import e2b_code_interpreter
import pytest

pytest.register_assert_rewrite("building", "servers", "states")
import images
import node_host
from building import Builder
from servers import Registry
from states import Tracker

pytest_plugins = ["outcomes"]

# The CLI is only a client of the API, so the lab takes a sample of its tests.
CLI_TESTS_FOR_THE_LAB = {
    "test_exec_passes_words_input_and_status_unchanged",
    "test_doctor_gives_a_fix_for_whatever_is_missing",
    "test_pause_and_resume",
}
ALWAYS_IN_THE_LAB = {
    "test_children_start_as_the_parent_and_are_then_their_own",
    "test_each_sandbox_has_its_own_randomness_and_token",
    "test_a_guest_reaches_an_opened_service_until_it_may_not",
    "test_a_resume_keeps_processes_terminals_watches_and_unsynced_writes",
    "test_after_a_power_cut_what_was_on_disk_restores_and_the_rest_is_reported_lost",
    "test_a_rollback_restores_the_state_and_keeps_the_identity",
    "test_each_snapshot_stores_only_its_own_step",
}
# These boot further guests, or need the interpreter's template.
SLOW_IN_THE_LAB = {
    "test_a_build_copies_runs_and_leaves_its_server_running",
    "test_every_state_in_a_random_chain_holds_what_was_written",
    "test_drives_follow_a_snapshot_and_a_fork",
    "test_a_disk_only_snapshot_boots_and_that_guest_can_be_captured_whole",
    "test_interpreters_keep_their_state_and_draw_their_own_numbers",
    "test_the_readme_example",
}


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def pytest_configure() -> None:
    # With either URL unset, the SDKs would talk to E2B's cloud.
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
        if not is_loopback(os.environ.get(name, "")):
            raise pytest.UsageError(f"set {name} to a node on this machine, such as http://127.0.0.1:8000")
    # The Python SDK would send even loopback traffic through a configured proxy.
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        os.environ.pop(name, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.path.name.startswith("test_cli") and item.name not in CLI_TESTS_FOR_THE_LAB:
            item.add_marker("machine_only")
        if item.name in ALWAYS_IN_THE_LAB:
            item.add_marker("always_in_lab")
        if item.name in SLOW_IN_THE_LAB or item.path.name == "test_interpreter.py":
            item.add_marker("slow_in_lab")


@pytest.fixture
def tracker() -> Iterator[Tracker]:
    with Tracker() as tracker:
        yield tracker


@pytest.fixture(scope="session")
def registry(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Registry]:
    # The one port of this machine that the lab reaches. The test node opens it to guests, as registry.internal.
    with Registry(tmp_path_factory.mktemp("registry"), 5000) as registry:
        yield registry


@pytest.fixture(scope="session")
def private_registry(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Registry]:
    with Registry(tmp_path_factory.mktemp("private-registry"), private=True) as registry:
        yield registry


@pytest.fixture(scope="session")
def busybox_image(registry: Registry) -> str:
    return registry.push(images.busybox())


@pytest.fixture
def builder() -> Iterator[Builder]:
    with Builder() as builder:
        yield builder


@pytest.fixture(scope="module")
def sbx() -> Iterator[e2b.Sandbox]:
    sandbox = e2b.Sandbox.create(timeout=1800)
    yield sandbox
    sandbox.kill()


@pytest.fixture(scope="module")
def interpreter() -> Iterator[e2b_code_interpreter.Sandbox]:
    sandbox = e2b_code_interpreter.Sandbox.create(timeout=1800, envs={"FROM_SANDBOX": "given"})
    yield sandbox
    sandbox.kill()


@pytest.fixture
def restart() -> Callable[[str], None]:
    return node_host.restart


@pytest.fixture
def volume(monkeypatch: pytest.MonkeyPatch) -> Iterator[e2b.Volume]:
    monkeypatch.setenv("E2B_VOLUME_API_URL", os.environ["E2B_API_URL"])
    volume = e2b.Volume.create(uuid.uuid4().hex)
    yield volume
    e2b.Volume.destroy(volume.volume_id)


@pytest.fixture
def folder(sbx: e2b.Sandbox) -> str:
    """An empty folder of the default user's, so that tests can share a sandbox."""
    path = f"/home/user/{uuid.uuid4().hex}"
    sbx.files.make_dir(path)
    return path
