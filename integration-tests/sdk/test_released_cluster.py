"""A cluster of the last release is upgraded as the manual says: first its nodes, then its gateway. `release.sh` runs this."""

import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import e2b
import pytest
from cluster.kubernetes import running
from e2b.exceptions import ServiceBusyException
from nodes import PATIENCE_SECONDS, unused_port
from released import ReleasedNode
from s3 import seaweedfs
from states import mark, mark_of
from waiting import wait_until

pytestmark = [pytest.mark.full, pytest.mark.machine_only, pytest.mark.timeout(3600)]
TODAY = Path(__file__).parents[2] / "target/release"


@contextmanager
def gateway(programs: Path, folder: Path, variables: dict[str, str]) -> Iterator[None]:
    """Runs a gateway from a folder of programs, and waits until it reports two ready nodes."""
    server, state = shutil.copy(programs / "aenv-server", tempfile.mkdtemp(dir=folder)), tempfile.mkdtemp(dir=folder)
    subprocess.run(["chown", "-R", "nobody", Path(server).parent, state], check=True)
    command = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "--pdeathsig=KILL", server, "gateway"]
    with running(command, folder / "gateway.log", env={**variables, "AENV_SERVER_STATE_DIR": state}):
        wait_until(lambda: aenv(variables, "node", "ls").split().count("ready") == 2)
        yield


def aenv(variables: dict[str, str], *arguments: str) -> str:
    return subprocess.run(
        [TODAY / "aenv", *arguments], env=variables, capture_output=True, text=True, check=False
    ).stdout


def test_an_upgraded_cluster_keeps_its_sandboxes_and_moves_them(tmp_path: Path) -> None:
    with ExitStack() as stack:
        bucket = stack.enter_context(seaweedfs(tmp_path))
        folder, key = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))), secrets.token_hex(20)
        folder.chmod(0o755)
        (folder / "key").write_text(f"e2b_{key}")
        (folder / "secret").write_text(secrets.token_hex(32))
        shared = {"AENV_KEY_FILE": str(folder / "key"), "AENV_CLUSTER_SECRET_FILE": str(folder / "secret")}
        shared |= {"AENV_DOMAIN": "sandboxes.test", **bucket.settings("upgraded")}
        ports = {name: f"127.0.0.1:{unused_port()}" for name in ("first", "second")}
        nodes = [
            stack.enter_context(ReleasedNode(AENV_NODE_NAME=name, AENV_CLUSTER_LISTEN=port, **shared))
            for name, port in ports.items()
        ]
        address = f"127.0.0.1:{unused_port()}"
        variables = {
            **shared,
            "AENV_LISTEN": address,
            "AENV_NODES": ",".join(ports.values()),
            "PATH": os.environ["PATH"],
        }
        variables |= {
            "AENV_CONFIG": "/dev/null",
            "E2B_API_URL": (url := f"http://{address}"),
            "E2B_API_KEY": f"e2b_{key}",
        }
        sdk = e2b.E2B(api_url=url, sandbox_url=url, api_key=f"e2b_{key}", request_timeout=PATIENCE_SECONDS)

        with gateway(Path(os.environ["AENV_RELEASE"], "bin"), folder, variables):
            ids = [node.create("base").sandbox_id for node in nodes * 2]
            sandboxes = [sdk.Sandbox.connect(one, timeout=3600) for one in ids]
            for sandbox in sandboxes:
                mark(sandbox, sandbox.sandbox_id)
            sandboxes[0].create_snapshot(name="named")
            for sandbox in sandboxes[2:]:
                sandbox.pause()
            for node in nodes:
                node.upgrade()
            # The released gateway no longer reaches the nodes, but it must not call their sandboxes gone.
            with pytest.raises(ServiceBusyException):
                sandboxes[0].get_info()

        with gateway(TODAY, folder, variables):
            assert {info.sandbox_id for info in sdk.Sandbox.list().next_items()} == set(ids)
            assert set(aenv(variables, "node", "drain", "--node", "first").split()) >= {ids[0]}
            assert nodes[0].call("GET", "/sandboxes", 200) == []
            assert [mark_of(sandbox.connect(timeout=3600)) for sandbox in sandboxes] == ids
            assert mark_of(sdk.Sandbox.create("named")) == ids[0]
