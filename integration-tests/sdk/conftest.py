"""Fixtures for tests that drive a running node through E2B's unmodified Python SDKs."""

import ipaddress
import os
import uuid
from collections.abc import Iterator
from urllib.parse import urlsplit

import e2b
import e2b_code_interpreter
import pytest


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
def folder(sbx: e2b.Sandbox) -> str:
    """An empty folder of the default user's, so that tests can share a sandbox."""
    path = f"/home/user/{uuid.uuid4().hex}"
    sbx.files.make_dir(path)
    return path
