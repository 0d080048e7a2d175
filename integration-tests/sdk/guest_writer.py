"""Runs as root in a guest, for the chains: writes known data to memory and disk, and hashes what it finds there.

A request's path is a list of calls, such as `/write,heap,0,10,key/check`. Each gives one line of the answer. Imports
are few, because each takes seconds under nested emulation.
"""

import _socket
import _thread
import hashlib
import mmap
import os

PORT = 8090
BLOCK = 4096
HEAP_BYTES = 1 << 20
FILE_BYTES = 1 << 18
FOLDERS = {"tmpfs": "/dev/shm/chain", "buffered": "/var/chain", "direct": "/var/chain"}
RING, RING_BLOCKS = "/var/chain-ring", 32


def pattern(key, length):
    return hashlib.shake_128(key.encode()).digest(length)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def record(number):
    return number.to_bytes(8, "big") * (BLOCK // 8)


def write_direct(descriptor, data, offset):
    with mmap.mmap(-1, len(data)) as aligned:
        aligned.write(data)
        assert os.pwrite(descriptor, aligned, offset) == len(data)


class Ring:
    """Numbered records, written in turn to memory and straight to disk by a thread that runs through captures.

    If memory and disk were captured at different instants, the disk is ahead or behind. Going round would repair
    that, so each block is compared before it is overwritten.
    """

    def __init__(self):
        self.disk = os.open(RING, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        if not os.fstat(self.disk).st_size:
            write_direct(self.disk, b"".join(map(record, range(RING_BLOCKS))), 0)
        self.buffer = mmap.mmap(-1, BLOCK)
        # After a boot there is only the disk, which must still hold consecutive records.
        self.count = 1 + max(int.from_bytes(self.read(slot)[:8], "big") for slot in range(RING_BLOCKS))
        self.memory = {number % RING_BLOCKS: record(number) for number in range(self.count - RING_BLOCKS, self.count)}
        self.faults = []
        self.turning, self.stopped = False, _thread.allocate_lock()

    def read(self, slot):
        os.preadv(self.disk, [self.buffer], slot * BLOCK)
        return self.buffer[:]

    def compare(self, number):
        slot = number % RING_BLOCKS
        for place, found in [("memory", self.memory[slot]), ("disk", self.read(slot))]:
            if found != record(number):
                self.faults.append(f"{place} has {found[:8].hex()}..{found[-8:].hex()} for record {number:#x}")

    def step(self):
        self.compare(self.count - RING_BLOCKS)
        slot = self.count % RING_BLOCKS
        self.memory[slot] = record(self.count)
        write_direct(self.disk, self.memory[slot], slot * BLOCK)
        self.count += 1

    def turn(self, under_way):
        with self.stopped:
            try:
                under_way.release()
                while self.turning:
                    self.step()
            except OSError as error:
                self.faults.append(repr(error))

    def start(self):
        self.step()
        self.turning, under_way = True, _thread.allocate_lock()
        under_way.acquire()
        _thread.start_new_thread(self.turn, (under_way,))
        under_way.acquire()

    def stop(self):
        self.turning = False
        with self.stopped:
            assert not self.faults, self.faults[:4]


class Writer:
    def __init__(self):
        for folder in FOLDERS.values():
            os.makedirs(folder, exist_ok=True)
        self.heap, self.ring = bytearray(HEAP_BYTES), Ring()

    def path(self, name):
        return f"{FOLDERS[name.partition('-')[0]]}/{name}"

    def write(self, name, offset, length, key):
        offset, data = int(offset), pattern(key, int(length))
        if name == "heap":
            self.heap[offset : offset + len(data)] = data
            return
        direct = name.startswith("direct")
        descriptor = os.open(self.path(name), os.O_WRONLY | os.O_CREAT | (os.O_DIRECT if direct else 0))
        (write_direct if direct else os.pwrite)(descriptor, data, offset)
        os.close(descriptor)

    def delete(self, name):
        os.unlink(self.path(name))

    def start(self):
        self.ring.start()
        return self.ring.count

    def stop(self):
        self.ring.stop()
        return self.ring.count

    def check(self):
        os.sync()
        with open("/proc/sys/vm/drop_caches", "w") as caches:
            caches.write("3")
        for number in range(self.ring.count - RING_BLOCKS, self.ring.count):
            self.ring.compare(number)
        assert not self.ring.faults, self.ring.faults[:4]
        found = [f"heap={digest(self.heap)}"]
        for folder in set(FOLDERS.values()):
            for name in os.listdir(folder):
                with open(f"{folder}/{name}", "rb") as file:
                    found.append(f"{name}={digest(file.read())}")
        return " ".join(found)

    def answer(self, path):
        calls = [call.split(",") for call in path.split("/")[1:]]
        try:
            return 200, "\n".join(str(getattr(self, name)(*arguments)) for name, *arguments in calls)
        except (AssertionError, OSError) as error:
            return 500, repr(error)


def serve(writer, connection):
    with open(connection, "r+b", buffering=0) as peer:
        head = b""
        while not head.endswith(b"\r\n\r\n") and (more := peer.read(BLOCK)):
            head += more
        if head:
            status, body = writer.answer(head.split()[1].decode())
            peer.write(f"HTTP/1.1 {status} \r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())


def main():
    writer, listener = Writer(), _socket.socket()
    listener.bind(("0.0.0.0", PORT))
    listener.listen()
    print("listening", flush=True)
    while True:
        try:
            serve(writer, listener._accept()[0])
        except ConnectionError:
            print("the node's server went away", flush=True)


if __name__ == "__main__":
    main()
