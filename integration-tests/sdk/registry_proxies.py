"""Mocks of what hosted registries put in front of the protocol: logins, Quay's tokens, ECR's passwords and throttling."""

import base64
import hashlib
import hmac
import http.server
import json
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from urllib.parse import unquote

from node_host import share_port
from servers import Registry

# The test node has this port in AWS_ENDPOINT_URL_ECR.
ECR_PORT = 18003
AWS_KEY = {"awsAccessKeyId": "AKIDTEST", "awsSecretAccessKey": "not-a-real-key", "awsRegion": "eu-west-1"}
Reply = tuple[int, dict[str, str], bytes]


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: Message
    body: bytes


Guard = Callable[[Request], Reply | None]


@contextmanager
def serving(answer: Callable[[Request], Reply], port: int = 0) -> Iterator[str]:
    """Gives the address."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def respond(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(Request(self.command, self.path, self.headers, body))
            # The node is restarted during some tests.
            with suppress(ConnectionError):
                self.send_response_only(status)
                for name, value in {"Content-Length": str(len(body)), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = do_PUT = respond

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        share_port(server.server_port)
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def reverse_proxy(registry: Registry, guard: Guard) -> AbstractContextManager[str]:
    """Serves `registry` at another address, except for the requests that `guard` answers."""

    def answer(request: Request) -> Reply:
        if reply := guard(request):
            return reply
        headers = {name.title(): value for name, value in request.headers.items() if name.lower() != "authorization"}
        answer = registry.request(request.method, request.path, request.body, **headers)
        return answer.status, dict(answer.headers), answer.body

    return serving(answer)


def basic(login: str) -> str:
    return base64.b64encode(login.encode()).decode()


def basic_auth(logins: set[str]) -> Guard:
    """Takes each `user:password` for as long as it is in the set."""

    def guard(request: Request) -> Reply | None:
        is_valid = request.headers.get("Authorization") in {f"Basic {basic(login)}" for login in logins.copy()}
        return None if is_valid else (401, {"WWW-Authenticate": 'Basic realm="proxy"'}, b"")

    return guard


def like_quay() -> Guard:
    """Its one repository is made when a token for a push is asked for. No earlier token is good for anything."""
    exists = threading.Event()

    def guard(request: Request) -> Reply | None:
        if request.path.startswith("/token"):
            if "push" in unquote(request.path):
                exists.set()
            return 200, {}, json.dumps({"token": "good" if exists.is_set() else "empty"}).encode()
        challenge = {"WWW-Authenticate": f'Bearer realm="http://{request.headers["Host"]}/token"'}
        return None if request.headers.get("Authorization") == "Bearer good" else (401, challenge, b"")

    return guard


def is_signed(request: Request) -> bool:
    """With AWS_KEY, by AWS's signature version 4."""
    pattern = r"AWS4-HMAC-SHA256 Credential=(\w+)/\S+, SignedHeaders=(\S+), Signature=(\w+)"
    key_id, names, given = re.fullmatch(pattern, request.headers["Authorization"]).groups()
    lines = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    canonical = f"POST\n/\n\n{lines}\n{names}\n{hashlib.sha256(request.body).hexdigest()}"
    now = request.headers["X-Amz-Date"]
    scope = f"{now[:8]}/{AWS_KEY['awsRegion']}/ecr/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
    signature = f"AWS4{AWS_KEY['awsSecretAccessKey']}".encode()
    for part in (*scope.split("/"), text):
        signature = hmac.digest(signature, part.encode(), "sha256")
    return (key_id, given) == (AWS_KEY["awsAccessKeyId"], signature.hex()) and "host" in names.split(";")


def ecr(logins: set[str]) -> AbstractContextManager[str]:
    """Serves GetAuthorizationToken, and adds each login that it gives out to the set."""

    def answer(request: Request) -> Reply:
        if request.headers["X-Amz-Target"] != "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken":
            return 400, {}, b'{"__type": "UnknownOperationException"}'
        if not is_signed(request):
            return 400, {}, b'{"__type": "InvalidSignatureException"}'
        logins.add(login := f"AWS:{uuid.uuid4().hex}")
        data = {"authorizationToken": basic(login), "expiresAt": time.time() + 12 * 3600}
        return 200, {}, json.dumps({"authorizationData": [data]}).encode()

    return serving(answer, ECR_PORT)
