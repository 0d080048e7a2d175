"""Many lifecycles, AENV_LIFECYCLES of them, leave no more behind in the services and on the disk than a few do."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from node_host import DAEMON, SERVER, on_node, vm_resources
from states import TIMEOUT, call, delete_snapshot
from waiting import wait_until

ROUNDS, AT_ONCE = 10, 3


def lifecycle(number: int) -> None:
    """One in ten also goes through a snapshot, a rollback, a pause and a resume."""
    path = "/sandboxes/" + call("POST", "/v2/sandboxes", 201, {"templateID": "base", "timeout": TIMEOUT})["sandboxID"]
    if number % 10 == 0:
        snapshot = call("POST", f"{path}/snapshots", 201, {})["snapshotID"]
        call("POST", f"{path}/rollback", 200, {"snapshotID": snapshot})
        call("POST", f"{path}/pause", 204, {})
        call("POST", f"{path}/connect", 201, {"timeout": TIMEOUT})
        assert delete_snapshot(snapshot) == 204
    call("DELETE", path, 204)


def holdings() -> dict[str, int]:
    wait_until(lambda: not vm_resources())
    call("POST", "/store/gc", 200, {"minAgeSeconds": 0})
    held = {"disk KiB": on_node("sh", "-c", 'du -sk --exclude log "$AENV_HOME" | cut -f1')}
    for service in (SERVER, DAEMON):
        process = f'/proc/$(cat "$AENV_RUN_DIR/{service}.pid")'
        held[f"{service} KiB"] = on_node("sh", "-c", f"grep RssAnon {process}/status | tr -dc 0-9")
        held[f"{service} descriptors"] = on_node("sh", "-c", f"ls {process}/fd | wc -l")
    return {name: int(amount) for name, amount in held.items()}


@pytest.mark.soak
def test_memory_descriptors_and_disk_stay_flat() -> None:
    each, samples = int(os.environ.get("AENV_LIFECYCLES") or 5000) // ROUNDS, []
    with ThreadPoolExecutor(AT_ONCE) as threads:
        for number in range(1, ROUNDS + 1):
            list(threads.map(lifecycle, range(each)))
            samples.append(holdings())
            print(number * each, samples[-1], flush=True)
    # The first round fills caches.
    for name in samples[0]:
        early, late = max(one[name] for one in samples[1:4]), min(one[name] for one in samples[-3:])
        assert late <= early + (4 if name.endswith("descriptors") else 4096), name
