"""The test node's host, be that this machine or the lab."""

import os
import subprocess

DAEMON, SERVER = "uvm-ublk-daemon", "aenv-server"


def on_node(*command: str) -> str:
    return subprocess.check_output([os.environ["AENV_ON_NODE"], *command], text=True)


def share_port(port: int) -> None:
    """Lets the node reach a server on this machine's loopback at the same address. Only the lab needs that."""
    if forward := os.environ.get("AENV_FORWARD_PORT"):
        subprocess.run([forward, str(port)], check=True)


def restart(service: str) -> None:
    """Kills one of the node's services, and starts it again."""
    kill = 'pid=$(cat "$AENV_RUN_DIR/$1.pid"); kill -KILL "$pid"; while [ -e "/proc/$pid/exe" ]; do sleep 0.05; done'
    on_node("sh", "-c", f"{kill}; node.sh start", "sh", service)


def vm_resources() -> set[str]:
    """The jails and writable disks that the node has. Each is removed after its VM's process, device and mounts."""
    folders = '"$AENV_RUN_DIR/private/machines" "$AENV_HOME/daemon/tops"'
    return set(on_node("sh", "-c", f"find {folders} -mindepth 1 -maxdepth 1").splitlines())
