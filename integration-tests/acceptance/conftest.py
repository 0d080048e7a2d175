"""Fixtures of the acceptance scenarios. run.sh starts each in its framework's environment."""

import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from node_host import vm_resources
from raw import request
from servers import Registry
from waiting import wait_until

pytest_plugins = ["outcomes"]


def pytest_configure() -> None:
    # With either URL unset, the SDKs would talk to E2B's cloud.
    hosts = {urlsplit(os.environ.get(name, "")).hostname for name in ("E2B_API_URL", "E2B_SANDBOX_URL")}
    if hosts != {"127.0.0.1"} or "AENV_ON_NODE" not in os.environ:
        raise pytest.UsageError("start the scenarios with run.sh, which gives them a node of their own")


def sandboxes() -> set[str]:
    return {one["sandboxID"] for one in request("GET", "/v2/sandboxes").json()}


@pytest.fixture(scope="module", autouse=True)
def nothing_is_left() -> Iterator[None]:
    yield
    left = sandboxes()
    for sandbox in left:
        request("DELETE", f"/sandboxes/{sandbox}")
    assert not left
    # The warm pool takes a while to empty, so run.sh has one wait cover several scenarios.
    if os.environ.get("AENV_ACCEPT_LEAK_CHECK") != "later":
        wait_until(lambda: not vm_resources())


@pytest.fixture(scope="session")
def registry(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Registry]:
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture
def authority(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """Has Python trust the node's CA. An SDK reads that when it is first used."""
    path = tmp_path / "ca.pem"
    path.write_bytes(request("GET", "/ca.pem").body)
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    return path


@pytest.fixture(scope="session")
def anyio_backend() -> str:
    return "asyncio"
