"""Inspect's own checks that a sandbox behaves as Docker's does, through its E2B provider."""

from collections.abc import AsyncIterator
from typing import Any

import pytest
from inspect_ai.util._sandbox import self_check
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment as Provider
from scenario import FULL

pytestmark = pytest.mark.anyio

# Each fails on any server that behaves as E2B's does. One that starts to pass fails the scenario.
EXPECTED_FAILURES: dict[str, str] = {
    "test_read_file_not_allowed": "the provider reads as root",
    "test_write_text_file_without_permissions": "the provider writes as root",
    "test_write_binary_file_without_permissions": "the provider writes as root",
    "test_read_file_as_user": "the provider's read_file takes no user",
    "test_write_file_as_user": "the provider's write_file takes no user",
    "test_exec_permission_error": "the provider does not turn the shell's status 126 into PermissionError",
    "test_exec_as_nonexistent_user": "the provider lets the SDK's AuthenticationException through",
    "test_exec_timeout_not_raised_on_fast_signal_death": "the protocol reports a signal as -1, not as 128 and its number",
    "test_exec_large_command": "the SDK sends a command as one argument, which Linux limits to 128 KiB",
}
# The checks make their accounts with adduser, which a minimal Debian lacks.
ADDUSER = """command -v adduser || { echo '#!/bin/bash
exec useradd --create-home "${@: -1}"' >/usr/local/bin/adduser && chmod +x /usr/local/bin/adduser; }"""
# These move 50 MiB, or wait out three timeouts.
ONLY_IN_FULL = {
    "test_read_and_write_large_file_binary",
    "test_exec_input_large",
    "test_exec_timeout_kills_process",
    "test_exec_timeout_kills_child_processes",
}


@pytest.fixture(scope="module")
async def sandbox() -> AsyncIterator[Any]:
    await Provider.task_init("parity", None)
    environments = await Provider.sample_init("parity", None, {})
    assert (await environments["default"].exec(["sh", "-c", ADDUSER])).success
    yield environments["default"]
    await Provider.sample_cleanup("parity", None, environments, False)
    await Provider.task_cleanup("parity", None, True)


def case(name: str) -> Any:
    reason = EXPECTED_FAILURES.get(name)
    return pytest.param(name, marks=[pytest.mark.xfail(reason=reason)] if reason else [])


@pytest.mark.parametrize("name", [case(name) for name in self_check.__all__ if FULL or name not in ONLY_IN_FULL])
async def test_self_check(sandbox: Any, name: str) -> None:
    await getattr(self_check, name)(sandbox)
