"""Runs in a guest, for test_connections.py. Prints what each connection gave, and how it ended, as JSON."""

import hashlib
import json
import socket
import ssl
import sys
import time
from contextlib import suppress

NAME, NO_WEB, PATHS = sys.argv[1], sys.argv[2], sys.argv[3:]
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
TLS.check_hostname, TLS.verify_mode = False, ssl.CERT_NONE
TLS.options &= ~ssl.OP_IGNORE_UNEXPECTED_EOF


def read_all(connection):
    received, end = hashlib.sha256(), "orderly"
    try:
        while part := connection.recv(1 << 16):
            received.update(part)
    except ssl.SSLEOFError:
        end = "unannounced"
    except OSError as error:
        end = type(error).__name__
    return [received.hexdigest(), end]


def fetch(port, path):
    connection = socket.create_connection((NAME, port), timeout=100)
    if port == 443:
        connection = TLS.wrap_socket(connection, server_hostname=NAME, suppress_ragged_eofs=False)
    header = {"/upgrade": "Upgrade: shout\r\n", "/too-large": "Content-Length: 999999999999\r\n"}.get(path, "")
    with connection:
        connection.sendall(f"GET {path} HTTP/1.1\r\nHost: {NAME}\r\n{header}\r\n".encode())
        if path == "/upgrade":
            connection.sendall(b"no request\n")
        elif path == "/after-end":
            connection.shutdown(socket.SHUT_WR)
        elif path == "/cut-late":
            # So that the bytes are still on their way when the server resets.
            time.sleep(0.3)
        elif path == "/too-large":
            with suppress(ConnectionError):
                while True:
                    connection.sendall(bytes(1 << 16))
        return read_all(connection)


def knock(port):
    try:
        with socket.create_connection((NO_WEB, port), timeout=100) as connection:
            return read_all(connection)
    except ConnectionRefusedError:
        return "refused"


results = {case: fetch(int(case.partition("/")[0]), case[case.index("/") :]) for case in PATHS}
print(json.dumps({**results, "closed port": knock(80), "server first": knock(443)}))
