"""A node that runs the last release until it is upgraded. `release.sh` builds those programs."""

import os
import shutil
from pathlib import Path

import images
from nodes import Node


class BaseNode(Node):
    """A node of today's code with the template `base`."""

    def start(self) -> None:
        if not (self.home / "images/base").exists():
            shutil.copytree(images.CACHE / "images/base", self.home / "images/base")
        super().start()


class ReleasedNode(BaseNode):
    def start(self) -> None:
        if not (self.home / "today").exists():
            assert "AENV_RELEASE" in os.environ, "run this through integration-tests/release.sh"
            (self.home / "today").mkdir()
            for name in ("bin", "guest"):
                (self.home / name).rename(self.home / "today" / name)
                shutil.copytree(Path(os.environ["AENV_RELEASE"], name), self.home / name)
        super().start()

    def upgrade(self) -> None:
        """Upgrades as an operator would, while the guests keep running."""
        for service in ("aenv-server", "uvm-ublk-daemon"):
            self.kill(service)
        for name in ("bin", "guest"):
            shutil.rmtree(self.home / name)
            (self.home / "today" / name).rename(self.home / name)
        self.start()
