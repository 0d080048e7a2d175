"""Turns coroutine functions into plain ones, so that each call is written once."""

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


@functools.cache
def _loop_of(process_id: int) -> asyncio.AbstractEventLoop:
    """The loop has a thread of its own, since the caller's may run one already. A forked process inherits no thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="aenv_sdk", daemon=True).start()
    return loop


def blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        future = asyncio.run_coroutine_threadsafe(function(*arguments, **options), _loop_of(os.getpid()))
        try:
            return future.result()
        finally:
            # After an interrupt, the call must not go on unseen.
            future.cancel()

    return call
