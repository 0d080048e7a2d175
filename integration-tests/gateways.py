"""Measures what a gateway adds to a call, and what several cold nodes read of the store beside one."""

import http.client
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster.harness import Cluster, Member
from s3 import Bucket, S3Node, seaweedfs

PREFIX, TEMPLATE, PAIRS = "bench", "large", 2000
COMMAND = "python3 -c 'import json, sqlite3, ssl'"


def cold_bytes(nodes: list[Member]) -> int:
    """All that the store sends, with recipes and records."""
    for node in nodes:
        node.relay.log = []
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda node: node.create(TEMPLATE).commands.run(COMMAND, timeout=0), nodes))
    return sum(exchange.fetched for node in nodes for exchange in node.relay.log)


def added(cluster: Cluster, method: str, path: str, headers: dict[str, str], body: bytes | None = None) -> None:
    addresses = [f"{cluster.nodes[0].host.address}:8000", cluster.gateways[0].address]
    connections = [http.client.HTTPConnection(address) for address in addresses]

    def timed(connection: http.client.HTTPConnection) -> float:
        began = time.perf_counter()
        connection.request(method, path, body, headers)
        answer = connection.getresponse()
        assert answer.status < 300 and answer.read() is not None, answer.status
        return 1000 * (time.perf_counter() - began)

    pairs = [[timed(connection) for connection in connections] for _ in range(PAIRS)]
    direct, more = statistics.median(pair[0] for pair in pairs), statistics.median(pair[1] - pair[0] for pair in pairs)
    print(f"{method} {path}: {direct:.2f} ms at the node, and {more:.2f} more through a gateway (target: at most 1)")


def measure(bucket: Bucket, count: int) -> int:
    with Cluster(bucket, PREFIX) as cluster:
        nodes = [cluster.add_node() for _ in range(count)]
        cluster.add_gateway()
        cluster.await_ready()
        # Until the gateway has told each of the others.
        time.sleep(2)
        fetched = cold_bytes(nodes)
        if count == 1:
            [sandbox] = nodes[0].running()
            added(cluster, "GET", f"/sandboxes/{sandbox}", {"X-API-Key": cluster.key})
            added(cluster, "GET", "/v2/sandboxes", {"X-API-Key": cluster.key})
            added(cluster, "POST", f"/sandboxes/{sandbox}/timeout", {"X-API-Key": cluster.key}, b'{"timeout": 900}')
            added(cluster, "GET", "/health", {"E2b-Sandbox-Id": sandbox})
        # Otherwise the next cluster on this store would list these nodes as dead.
        for node in nodes:
            for sandbox in node.running():
                node.call("DELETE", f"/sandboxes/{sandbox}", 204)
            node.call("POST", "/node/drain", 200, {})
        return fetched


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch, seaweedfs(Path(scratch, "s3")) as bucket:
        (images := Path(scratch, "images")).mkdir()
        Path(scratch).chmod(0o755)
        (images / TEMPLATE).symlink_to(Path(os.environ["AENV_CACHE"], "images/base"))
        with S3Node(bucket, PREFIX, AENV_IMAGES_DIR=str(images)) as builder:
            while builder.call("GET", "/node", 200)["store"]["pendingRecords"]:
                time.sleep(1)
        one, three = measure(bucket, 1), measure(bucket, 3)
        print(
            f"One cold node reads {one >> 10} KiB, and three at once {three / one:.2f} times that (target: at most 1.3)"
        )


main()
