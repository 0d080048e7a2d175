"""Requests to the node and to guests, with E2B's settings, connection pools and exceptions."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import httpx
from e2b import ConnectionConfig
from e2b.api import api_exception_from_code
from e2b.api.client_async import get_api_client, get_transport
from e2b.exceptions import (
    InvalidArgumentException,
    NotFoundException,
    RateLimitException,
    SandboxException,
    ServiceBusyException,
    TimeoutException,
)
from e2b.sandbox.main import SandboxBase

T = TypeVar("T")
COMMANDS_PORT, INTERPRETER_PORT = 49983, 49999
# The proxy answers 502 for a sandbox that does not run, which E2B's SDK raises as a timeout.
EXCEPTIONS = {400: InvalidArgumentException, 404: NotFoundException, 502: TimeoutException}
LONGEST_BACKOFF_SECONDS = 10


async def checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    await response.aread()
    message = response.text
    with contextlib.suppress(ValueError, KeyError, TypeError):
        message = response.json()["message"]
    status = response.status_code
    error: Exception = api_exception_from_code(status, message, EXCEPTIONS.get(status, SandboxException))
    raise error


async def call(config: ConnectionConfig, method: str, path: str, **request: Any) -> Any:
    """Calls the control API, and returns the JSON of its answer."""
    client = get_api_client(config).get_async_httpx_client()
    response = await checked(await client.request(method, path, **request))
    return response.json() if response.content else None


def without_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def route(sandbox: SandboxBase, port: int) -> tuple[str, dict[str, str]]:
    """Returns the URL and the headers that lead to a port of the guest."""
    url = sandbox.envd_direct_url.replace(f"{COMMANDS_PORT}-{sandbox.sandbox_id}", f"{port}-{sandbox.sandbox_id}")
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}
    if sandbox.traffic_access_token:
        headers["E2b-Traffic-Access-Token"] = sandbox.traffic_access_token
    return url, headers


def agent(sandbox: SandboxBase, port: int) -> httpx.AsyncClient:
    """Returns a client of one of the agent's ports. Its connections are shared, so it is not to be closed."""
    config, (url, headers) = sandbox.connection_config, route(sandbox, port)
    return httpx.AsyncClient(
        base_url=url,
        headers={**httpx.Headers(config.sandbox_headers), **httpx.Headers(headers)},
        transport=get_transport(config),
        timeout=config.request_timeout,
    )


async def when_there_is_room(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeats a call for as long as the node is full or busy. The caller sets the time limit."""
    backoff = 0.5
    while True:
        with contextlib.suppress(RateLimitException, ServiceBusyException):
            return await attempt()
        backoff = min(2 * backoff, LONGEST_BACKOFF_SECONDS)
        await asyncio.sleep(random.uniform(0, backoff))
