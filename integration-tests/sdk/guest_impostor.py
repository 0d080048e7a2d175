"""Runs as root in a guest, and takes its agent's place. The argument says how it answers."""

import ctypes
import os
import socket
import stat
import subprocess
import sys
import threading
import time
from contextlib import suppress

PIDFD_GETFD, PTRACE_ATTACH = 438, 16
OK = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n\r\n"


def answer(peer, manner):
    with peer, suppress(OSError):
        peer.recv(1 << 16)
        if manner == "silence":
            time.sleep(3600)
        peer.sendall(OK if manner == "endless" else os.urandom(4096))
        while manner == "endless":
            peer.sendall(b"[" * (1 << 16))


def serve(listener, manner):
    listener.setblocking(True)
    while True:
        threading.Thread(target=answer, args=(listener.accept()[0], manner)).start()


def main(agent, manner):
    libc, process = ctypes.CDLL(None), os.pidfd_open(agent)
    for thread in os.listdir(f"/proc/{agent}/task"):
        libc.ptrace(PTRACE_ATTACH, int(thread), 0, 0)
    for number in os.listdir(f"/proc/{agent}/fd"):
        copy = libc.syscall(PIDFD_GETFD, process, int(number), 0)
        if copy >= 0 and stat.S_ISSOCK(os.fstat(copy).st_mode):
            taken = socket.socket(fileno=copy)
            if taken.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                threading.Thread(target=serve, args=(taken, manner)).start()
            elif taken.family != socket.AF_UNIX:
                with suppress(OSError):
                    taken.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    main(int(subprocess.check_output(["/usr/bin/pgrep", "-x", "agent"])), sys.argv[1])
