"""Tests wait on conditions, never on the clock: the same guest may run natively or under nested emulation."""

import time
from collections.abc import Callable

PATIENCE_SECONDS = 180


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"still false after {PATIENCE_SECONDS} s"
        time.sleep(0.1)
