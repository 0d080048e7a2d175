"""An HTTP/1.1 proxy for one server on loopback. It logs requests, delays them, and fails on demand."""

import fcntl
import http.client
import io
import os
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal, Self

PIPE_BYTES = 1 << 20
Fate = Literal["pass", "drop", "hold"]


@dataclass
class Exchange:
    method: str
    target: str
    byte_range: str
    began: float
    # These stay 0 for a request that is dropped or held. The sizes are those of the bodies.
    ended: float = 0
    status: int = 0
    sent: int = 0
    fetched: int = 0


class Relay:
    """Runs for the length of a `with`. Bodies stay in the kernel, so it costs a fraction of what its server does."""

    def __init__(self, server_port: int, delay_seconds: float = 0, host: str = "127.0.0.1", port: int = 0) -> None:
        self._address = host, port
        self.delay_seconds = delay_seconds
        self.log: list[Exchange] = []
        self._server_port = server_port
        self._rule: Callable[[Exchange], Fate] = lambda _: "pass"
        self._changed = threading.Condition()

    def __enter__(self) -> Self:
        serve = self._serve

        class Listener(socketserver.ThreadingTCPServer):
            daemon_threads = True
            request_queue_size = 1024

            def finish_request(self, request: object, _: object) -> None:
                assert isinstance(request, socket.socket)
                # Either side may hang up at any moment.
                with suppress(OSError, EOFError):
                    serve(request)

        self._listener = Listener(self._address, socketserver.BaseRequestHandler)
        self.port = self._listener.server_address[1]
        threading.Thread(target=self._listener.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._obey(lambda _: "drop")
        self._listener.shutdown()
        self._listener.server_close()

    @contextmanager
    def recording(self) -> Iterator[list[Exchange]]:
        """The requests that begin during a `with`."""
        self.log = []
        try:
            yield self.log
        finally:
            self.log = []

    @contextmanager
    def down(self) -> Iterator[None]:
        """Hangs up on every request."""
        with self._ruled(lambda _: "drop"):
            yield

    @contextmanager
    def hanging(self, under: str = "") -> Iterator[None]:
        """Delays the requests whose target contains `under` until the `with` ends."""
        with self._ruled(lambda exchange: "hold" if under in exchange.target else "pass"):
            yield

    @contextmanager
    def cut_off(self, uploads: int, under: str = "") -> Iterator[None]:
        """Lets this many PUTs through whose target contains `under`, and hangs up on further ones. All else passes."""
        allowed = iter(range(uploads))

        def rule(exchange: Exchange) -> Fate:
            counts = exchange.method == "PUT" and under in exchange.target
            return "drop" if counts and next(allowed, None) is None else "pass"

        with self._ruled(rule):
            yield

    @contextmanager
    def preceded_by(self, action: Callable[[Exchange], object]) -> Iterator[None]:
        """Does that before each request goes on."""

        def rule(exchange: Exchange) -> Fate:
            action(exchange)
            return "pass"

        with self._ruled(rule):
            yield

    @contextmanager
    def _ruled(self, rule: Callable[[Exchange], Fate]) -> Iterator[None]:
        former = self._rule
        self._obey(rule)
        try:
            yield
        finally:
            self._obey(former)

    def _obey(self, rule: Callable[[Exchange], Fate]) -> None:
        with self._changed:
            self._rule = rule
            self._changed.notify_all()

    def _admits(self, exchange: Exchange) -> bool:
        with self._changed:
            while (fate := self._rule(exchange)) == "hold":
                self._changed.wait()
        return fate == "pass"

    def _serve(self, connection: socket.socket) -> None:
        with _Peer(connection) as client, _Peer(socket.create_connection(("127.0.0.1", self._server_port))) as server:
            while True:
                head, (method, target, *_), headers = client.head()
                exchange = Exchange(method, target, headers.get("Range", ""), time.monotonic())
                self.log.append(exchange)
                time.sleep(self.delay_seconds)
                if not self._admits(exchange):
                    return
                # The request's head is forwarded unchanged, because it is signed.
                server.socket.sendall(head)
                exchange.sent = client.pass_body(headers, server)
                head, (_, status, *_), headers = server.head()
                has_body = method != "HEAD" and status not in ("204", "304")
                # Logged before the client can act on the answer.
                exchange.status, exchange.ended = int(status), time.monotonic()
                exchange.fetched = int(headers.get("Content-Length", 0)) if has_body else 0
                client.socket.sendall(head)
                if has_body:
                    exchange.fetched = server.pass_body(headers, client)


class _Peer:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._reader = connection.makefile("rb")
        self._pipe = os.pipe()
        fcntl.fcntl(self._pipe[1], fcntl.F_SETPIPE_SZ, PIPE_BYTES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()
        self.socket.close()
        for end in self._pipe:
            os.close(end)

    def _line(self) -> bytes:
        if not (line := self._reader.readline()):
            raise EOFError
        return line

    def head(self) -> tuple[bytes, list[str], http.client.HTTPMessage]:
        """Returns the raw head, the words of its first line, and its headers."""
        first = self._line()
        rest = b"".join(iter(self._line, b"\r\n")) + b"\r\n"
        return first + rest, first.decode().split(), http.client.parse_headers(io.BytesIO(rest))

    def pass_body(self, headers: http.client.HTTPMessage, to: "_Peer") -> int:
        if headers.get("Transfer-Encoding") != "chunked":
            total = int(headers.get("Content-Length", 0))
            self._pass(total, to)
            return total
        total, size = 0, -1
        while size:
            line = self._line()
            to.socket.sendall(line)
            size = int(line, 16)
            self._pass(size + len(b"\r\n"), to)
            total += size
        return total

    def _pass(self, count: int, to: "_Peer") -> None:
        buffered = self._reader.read1(min(count, PIPE_BYTES))
        to.socket.sendall(buffered)
        count -= len(buffered)
        while count:
            if not (piped := os.splice(self.socket.fileno(), self._pipe[1], min(count, PIPE_BYTES))):
                raise EOFError
            count -= piped
            while piped:
                piped -= os.splice(self._pipe[0], to.socket.fileno(), piped)
