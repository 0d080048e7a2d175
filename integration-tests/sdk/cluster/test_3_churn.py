"""Random operations through both gateways while nodes are drained in turn. No call may fail or see a stale state."""

import itertools
import os
import random
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.machine_only
TIMEOUT = 900
STEPS = int(os.environ.get("AENV_CHURN_STEPS", "12"))


def walk(cluster, template, choices):
    def gateway():
        return choices.choice(cluster.gateways)

    def connect(sandbox_id, through=None):
        return (through or gateway()).sdk.Sandbox.connect(sandbox_id, timeout=TIMEOUT)

    def post(action, status, **body):
        return gateway().call("POST", f"/sandboxes/{own}/{action}", status, body)

    def check_and_kill(sandbox_id):
        assert connect(sandbox_id).files.read("/dev/shm/steps") == written
        gateway().call("DELETE", f"/sandboxes/{sandbox_id}", 204)
        gateway().call("GET", f"/sandboxes/{sandbox_id}", 404)

    own, written = gateway().sdk.Sandbox.create(template.name, timeout=TIMEOUT).sandbox_id, ""
    for step in range(STEPS):
        written += f"{step}\n"
        assert connect(own).commands.run(f"echo {step} >>/dev/shm/steps; cat /dev/shm/steps").stdout == written
        match choices.choice(["pause", "pause", "fork", "copy", "rollback"]):
            case "pause":
                post("pause", 204, waitFor=choices.choice(["captured", "store"]))
                assert gateway().call("GET", f"/sandboxes/{own}", 200)["state"] == "paused"
                with ThreadPoolExecutor() as pool:
                    list(pool.map(lambda one: connect(own, one), cluster.gateways))
            case "fork":
                [child] = post("fork", 201, timeout=TIMEOUT)
                assert "sandbox" in child, child
                check_and_kill(child["sandbox"]["sandboxID"])
            case other:
                snapshot = post("snapshots", 201)["snapshotID"]
                if other == "copy":
                    check_and_kill(gateway().sdk.Sandbox.create(snapshot).sandbox_id)
                else:
                    connect(own).files.write("/dev/shm/steps", "to be undone")
                    post("rollback", 200, snapshotID=snapshot)
                gateway().call("DELETE", f"/templates/{snapshot}", 204)
        listed = [one["sandboxID"] for one in gateway().call("GET", "/sandboxes", 200)]
        assert listed.count(own) == 1
    check_and_kill(own)


def test_sandboxes_keep_their_state_while_nodes_are_drained_in_turn(cluster, template):
    print("AENV_SEED:", seed := int(os.environ.get("AENV_SEED") or secrets.randbits(32)))
    moved = 0
    with ThreadPoolExecutor() as pool:
        walks = [pool.submit(walk, cluster, template, random.Random(seed + number)) for number in range(3)]
        for gateway, node in zip(itertools.cycle(cluster.gateways), itertools.cycle(cluster.nodes)):
            drained = gateway.call("POST", f"/node/drain?node={node.name}", 200)
            gateway.call("DELETE", f"/node/drain?node={node.name}", 204)
            assert (drained["paused"], drained["failed"]) == ([], {})
            moved += len(drained["moved"])
            if all(one.done() for one in walks):
                break
            time.sleep(0.5)
        for one in walks:
            one.result()
    assert moved and [node.vmm_count() for node in cluster.nodes] == [0] * 3
