"""Mock servers in a network namespace of their own, joined to the test node's. No route leads further. Needs root."""

import ctypes
import fcntl
import http.server
import json
import os
import socket
import socketserver
import ssl
import struct
import subprocess
import termios
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

CLONE_NEWNET = 0x40000000
# The first four are from a range for documentation, which a node takes to be public. NO_WEB only greets, on port 443.
HOST, PUBLIC, OTHER, NO_WEB = "203.0.113.1", "203.0.113.10", "203.0.113.20", "203.0.113.30"
PRIVATE, OPENED, LINK_LOCAL = "10.9.0.2", "10.9.0.3", "169.254.7.7"
ECHO, TRAINER = 7, 18001
NAMES = {
    "api.example.test": PUBLIC,
    "cdn.example.test": PUBLIC,
    "other.example.test": OTHER,
    "impostor.test": OTHER,
    "inside.example.test": PRIVATE,
    "host.example.test": HOST,
}
LARGE = bytes(range(256)) * 8192
# What these paths are answered with, as it is. `Web.end` says how each connection then ends.
RAW_ANSWERS = {
    "/cut": b"HTTP/1.0 200 OK\r\n\r\npart",
    "/cut-late": b"HTTP/1.0 200 OK\r\n\r\n" + LARGE,
    "/unsized": b"HTTP/1.1 200 OK\r\n\r\n" + LARGE,
    "/unsized-notify": b"HTTP/1.1 200 OK\r\n\r\n" + LARGE,
    "/short": b"HTTP/1.1 200 OK\r\nContent-Length: 9999999\r\n\r\n" + LARGE,
    "/nothing": b"",
    "/no-http": b"just words",
    "/hints": b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;a\r\nx\r\n0\r\nB: c\r\n\r\n",
    "/after-end": b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nbody",
    "/too-large": b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n",
    "/upgrade": b"HTTP/1.1 101 Switching\r\n\r\n",
}


class Web(http.server.BaseHTTPRequestHandler):
    """Notes each request, and answers with the address that got it, or with one of RAW_ANSWERS."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append({name.lower(): value for name, value in self.headers.items()})
        if self.path in RAW_ANSWERS:
            if self.path == "/after-end":
                self.rfile.read()
            self.wfile.write(RAW_ANSWERS[self.path])
            self.close_connection = True
            self.end()
            return
        body = self.connection.getsockname()[0].encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def end(self):
        if self.path.startswith("/cut"):
            # Until all is acknowledged, a reset would discard some.
            while fcntl.ioctl(self.connection, termios.TIOCOUTQ, bytes(4)) != bytes(4):
                time.sleep(0.01)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif self.path == "/unsized-notify" and isinstance(self.connection, ssl.SSLSocket):
            self.connection.unwrap()
        elif self.path == "/upgrade":
            self.wfile.write(self.rfile.readline().upper())
        os.close(self.connection.detach())

    def log_message(self, *_):
        pass


class Greeter(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(b"hello")


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(1 << 16):
            self.request.sendall(data)


class DatagramEcho(socketserver.BaseRequestHandler):
    def handle(self):
        data, sender = self.request
        sender.sendto(data * 3, self.client_address)


class NameServer(socketserver.BaseRequestHandler):
    def handle(self):
        query, sender = self.request
        labels, end = [], 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode())
            end += 1 + length
        self.server.requests.append(name := ".".join(labels))
        address = "127.0.0.1" if name.endswith(".sbx.localhost") else NAMES.get(name)
        record = struct.pack(">HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address) if address else b""
        header = query[:2] + struct.pack(">HHHHH", 0x8180 if address else 0x8183, 1, bool(address), 0, 0)
        sender.sendto(header + query[12 : end + 5] + record, self.client_address)


class Internet:
    def __init__(self, stack: ExitStack) -> None:
        self.requests: list[dict[str, str]] = []
        self.queries: list[str] = []
        self._stack = stack

    def serve(self, handler, address: str, port: int, tls: ssl.SSLContext | None = None) -> None:
        is_udp = handler in (DatagramEcho, NameServer)

        class Server(socketserver.ThreadingUDPServer if is_udp else socketserver.ThreadingTCPServer):
            daemon_threads = allow_reuse_address = True
            block_on_close = False
            request_queue_size = 512
            max_packet_size = 65535
            requests = self.queries if is_udp else self.requests

            def finish_request(self, request, peer):
                # Connections are cut on purpose.
                with suppress(OSError):
                    super().finish_request(tls.wrap_socket(request, server_side=True) if tls else request, peer)

        server = self._stack.enter_context(Server((address, port), handler))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self._stack.callback(server.shutdown)

    def become_resolver(self, address: str, folder: Path) -> None:
        """For the test node and the tests, which have mounts of their own."""
        (folder / "resolv.conf").write_text(f"nameserver {address}\n")
        subprocess.run(["mount", "--bind", folder / "resolv.conf", "/etc/resolv.conf"], check=True)
        self._stack.callback(subprocess.run, ["umount", "/etc/resolv.conf"], check=True)


def ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextmanager
def internet(folder: Path) -> Iterator[Internet]:
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    assert [link["ifname"] for link in links if link] == ["lo"], "this changes the network, so run it by machine.sh"
    # The node trusts this certificate, which is for *.example.test.
    trusted = subprocess.check_output([os.environ["AENV_ON_NODE"], "printenv", "SSL_CERT_FILE"], text=True).strip()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(trusted)

    with ExitStack() as stack:
        net = Internet(stack)

        def far_side() -> None:
            assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
            addresses = [PUBLIC, OTHER, PRIVATE, OPENED, LINK_LOCAL]
            ip(f"link add far type veth peer name near netns {os.getpid()}", "link set far up")
            ip(*(f"address add {address}/24 dev far" for address in [*addresses, NO_WEB]))
            for address in addresses:
                net.serve(Web, address, 80)
            for address in (PUBLIC, OTHER):
                net.serve(Web, address, 443, tls)
            net.serve(Greeter, NO_WEB, 443)
            net.serve(Web, "0.0.0.0", 8080)
            net.serve(Echo, "0.0.0.0", ECHO)
            net.serve(DatagramEcho, PUBLIC, ECHO)
            net.serve(NameServer, PUBLIC, 53)

        with ThreadPoolExecutor(1) as thread:
            thread.submit(far_side).result()
        stack.callback(ip, "link delete near")
        ip("link set near up", *(f"address add {near}/24 dev near" for near in (HOST, "10.9.0.1", "169.254.7.1")))
        net.serve(Web, "0.0.0.0", TRAINER)
        net.serve(Web, "0.0.0.0", TRAINER + 1)
        net.become_resolver(PUBLIC, folder)
        yield net
