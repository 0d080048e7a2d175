"""Steps that several of the cluster's tests take."""

import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import e2b
from store.data_template import DataTemplate
from waiting import wait_until

from cluster.harness import Cluster, Gateway, Member

TIMEOUT = 900


def side_by_side(work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(work, items))


def grpcurl(cluster: Cluster, gateway: Gateway, method: str, message: object) -> list[str]:
    options = ["-plaintext", "-H", f"x-api-key: {cluster.key}", "-d", json.dumps(message)]
    return [os.environ["AENV_GRPCURL"], *options, gateway.address, f"aenv.v1.Sandboxes/{method}"]


def marked(creator: Gateway | Member, template: DataTemplate, mark: str, **options: Any) -> e2b.Sandbox:
    sandbox = creator.sdk.Sandbox.create(template.name, timeout=TIMEOUT, **options)
    sandbox.commands.run(f"echo {mark} >/dev/shm/mark")
    return sandbox


def mark_of(gateway: Gateway, sandbox: e2b.Sandbox) -> str:
    connected = gateway.sdk.Sandbox.connect(sandbox.sandbox_id, timeout=TIMEOUT)
    return connected.commands.run("cat /dev/shm/mark").stdout.strip()


def await_loss(gateway: Gateway, sandbox: e2b.Sandbox) -> None:
    def is_lost() -> bool:
        status, answer = gateway.request("GET", f"/sandboxes/{sandbox.sandbox_id}")
        assert status in (404, 503, 504), answer
        assert status != 404 or "lost with its node" in answer["message"]
        return status == 404

    wait_until(is_lost)


def post(server: Gateway | Member, sandbox: e2b.Sandbox, action: str, status: int, **body: object) -> Any:
    return server.call("POST", f"/sandboxes/{sandbox.sandbox_id}/{action}", status, body)


def delete_snapshots(gateway: Gateway) -> None:
    for snapshot in gateway.call("GET", "/snapshots", 200):
        gateway.call("DELETE", f"/templates/{snapshot['snapshotID']}", 204)
