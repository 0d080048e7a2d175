"""A cold start of the large image, against downloading it first."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import Empty, SimpleQueue
from urllib.parse import unquote

import e2b
from nodes import MIB
from relay import Relay
from s3 import BUCKET, Bucket, S3Node

from cold_starts.large import TEMPLATE, Large
from cold_starts.testbed import DELAY_SECONDS, PREFIX, Cost, Testbed, judge, median, mib, show

RECORDED = "python3 -c pass"
UNRECORDED = "python3 -c 'import json, sqlite3, ssl'"
CONNECTIONS = 64

COLD, WARMING, WARMED = "Cold start", "Downloading it first, by /warm", "The start after that"
AGAIN = "A second start on the cold node"
COLD_IMPORT, WARMED_IMPORT = "Imports after the cold start", "Imports after the download"


def measure(testbed: Testbed, large: Large, rounds: int) -> None:
    print(f"A cold start: on an empty node, from the create until `{RECORDED}` returns")
    print(f"The imports, which no template has recorded: `{UNRECORDED}`")
    costs: defaultdict[str, list[Cost]] = defaultdict(list)

    def note(title: str, cost: Cost) -> None:
        costs[title].append(cost)
        show(f"{len(costs[title])}/{rounds} {title}", cost)

    def start(node: S3Node, title: str) -> e2b.Sandbox:
        with testbed.measuring(node.relay, title) as (cost, _):
            sandbox: e2b.Sandbox = node.create(TEMPLATE)
            sandbox.commands.run(RECORDED, timeout=0)
        note(title, cost)
        return sandbox

    def run_imports(node: S3Node, sandbox: e2b.Sandbox, title: str) -> None:
        with testbed.measuring(node.relay, title) as (cost, _):
            sandbox.commands.run(UNRECORDED, timeout=0)
        note(title, cost)

    for _ in range(rounds):
        with testbed.empty_node() as node:
            run_imports(node, start(node, COLD), COLD_IMPORT)
            start(node, AGAIN)
        with testbed.empty_node() as node:
            with testbed.measuring(node.relay) as (cost, log):
                node.call("POST", f"/templates/{TEMPLATE}/warm", 200)
            note(WARMING, cost)
            run_imports(node, start(node, WARMED), WARMED_IMPORT)

    keys = {unquote(one.target).removeprefix(f"/{BUCKET}/") for one in log if one.method == "GET"}
    objects = {key: size for key, size in testbed.bucket.sizes(f"{PREFIX}/").items() if key in keys}
    stored = sum(objects.values())
    show("The template in the store, with its memory", f"{len(objects):,} objects, {mib(stored)}")
    with Relay(testbed.bucket.port, DELAY_SECONDS) as relay:
        with testbed.measuring(relay) as (plain, _):
            download(Bucket(relay.port), list(objects))
        show(f"Plain GETs of those, {CONNECTIONS} at a time, thrown away", plain)
        with testbed.measuring(relay) as (direct, _):
            download(testbed.bucket, list(objects))
        show("The same with no relay and no delay", f"{direct.seconds:.2f} s")

    typical = {title: median(samples) for title, samples in costs.items()}
    print("Medians")
    for title, cost in typical.items():
        show(title, cost)
    cold, downloaded = typical[COLD], typical[WARMING] + typical[WARMED]
    share, faster = cold.fetched / large.file_bytes, downloaded.seconds / cold.seconds
    judge("Fetched, of the image's files", f"{share:.2%}", "under 5%", share < 0.05)
    judge("Fetched, of its size in the store", f"{cold.fetched / stored:.2%}", "under 5%", cold.fetched < 0.05 * stored)
    judge("Faster than downloading it first", f"{faster:.1f}x", "at least 5x", faster >= 5)
    show("Faster than the plain GETs and a start", f"{(plain + typical[WARMED]).seconds / cold.seconds:.1f}x")
    cold, downloaded = cold + typical[COLD_IMPORT], downloaded + typical[WARMED_IMPORT]
    shares = f"{cold.fetched / large.file_bytes:.2%} of the files, {cold.fetched / stored:.2%} of the stored size"
    show("With the imports", f"{shares}, {downloaded.seconds / cold.seconds:.1f}x faster")


def download(bucket: Bucket, keys: list[str]) -> None:
    left: SimpleQueue[str] = SimpleQueue()
    for key in keys:
        left.put(key)

    def work(_: int) -> None:
        buffer = bytearray(MIB)
        with closing(bucket.connect()) as connection:
            while True:
                try:
                    response = bucket.send(connection, "GET", left.get_nowait())
                except Empty:
                    return
                while response.readinto(buffer):
                    pass

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(work, range(CONNECTIONS)))
