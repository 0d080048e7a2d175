"""Runs in a guest, for the proxy's tests: guest_server.py ADDRESS PORT."""

import base64
import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
released = threading.Event()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.headers["Upgrade"] == "websocket":
            self.echo_websocket()
        elif self.path == "/stream":
            self.stream()
        else:
            headers = {name.lower(): value for name, value in self.headers.items()}
            self.answer(json.dumps({"path": self.path, "headers": headers, "names": list(self.headers)}).encode())

    def do_POST(self):
        released.set()
        self.answer(self.rfile.read(int(self.headers["Content-Length"])))

    def answer(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def stream(self):
        """One line now, and one after the next POST."""
        released.clear()
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"6\r\nfirst\n\r\n")
        released.wait()
        self.wfile.write(b"5\r\nlast\n\r\n0\r\n\r\n")

    def echo_websocket(self):
        """Sends back frames of under 126 bytes, until one closes."""
        accept = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(accept).decode())
        self.end_headers()
        self.close_connection = True
        while header := self.rfile.read(6):
            payload = bytes(byte ^ header[2 + n % 4] for n, byte in enumerate(self.rfile.read(header[1] & 127)))
            self.wfile.write(bytes([header[0], len(payload)]) + payload)
            if header[0] & 15 == 8:
                break


server = ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler)
print("listening", flush=True)
server.serve_forever()
