"""What the scenarios share: their counts, and the node that they run against."""

import os
import subprocess
from pathlib import Path

FULL = os.environ.get("AENV_ACCEPT_FORM") == "full"
# Seconds that nothing should take, even under emulation.
AMPLE = 1800


def count(name: str, quick: int, full: int) -> int:
    """AENV_ACCEPT_<name> overrides both."""
    return int(os.environ.get(f"AENV_ACCEPT_{name}", full if FULL else quick))


def on_node(*command: str) -> str:
    return subprocess.check_output([os.environ["AENV_ON_NODE"], *command], text=True)


def restart_node(*settings: str) -> None:
    """Both processes and all guests go. `settings` are like NAME=VALUE, and last until the next restart."""
    on_node("node.sh", "stop")
    on_node("env", *settings, "node.sh", "start")


def machine_parts() -> list[Path]:
    """The jails and writable disks that the node has. Each goes after its machine's process, device and mounts."""
    home, run = map(Path, on_node("printenv", "AENV_HOME", "AENV_RUN_DIR").splitlines())
    return [*(run / "private/machines").iterdir(), *(home / "daemon/tops").iterdir()]
