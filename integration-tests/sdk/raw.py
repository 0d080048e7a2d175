"""Plain HTTP to the node, for what no SDK would send."""

import http.client
import json
import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


def connect() -> http.client.HTTPConnection:
    return http.client.HTTPConnection(urlsplit(os.environ["E2B_API_URL"]).netloc, timeout=300)


def request(method: str, path: str, body: Any = None, headers: dict[str, str] | None = None) -> Answer:
    """Sends the API key unless `headers` are given. A dict goes as JSON."""
    connection = connect()
    try:
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            method, path, content, {"X-API-Key": os.environ["E2B_API_KEY"]} if headers is None else headers
        )
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())
    finally:
        connection.close()
