"""raw_server.py ADDRESS PORT: reads a number from each client, and sends that many zeros or, for 0, reads to the end."""

import socket
import sys

with socket.create_server((sys.argv[1], int(sys.argv[2]))) as server:
    print(flush=True)
    while True:
        with server.accept()[0] as client, client.makefile("rb") as reader:
            count = int(reader.readline())
            client.sendall(bytes(count))
            while not count and reader.read1(1 << 20):
                pass
