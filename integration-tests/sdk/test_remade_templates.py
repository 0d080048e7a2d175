"""After an upgrade, templates get the new guest agent.

The former release is this one with other guest files. For a real one, set AENV_FORMER_HOME to a home that its
`packaging/node.sh install` has filled.
"""

import os
import shutil
from pathlib import Path

import pytest
from building import lines
from e2b import Template
from images import busybox
from nodes import Node
from servers import Registry
from waiting import wait_until

pytestmark = pytest.mark.machine_only
DRAW = "cat /proc/sys/kernel/random/uuid"


def install(node: Node, home: Path) -> None:
    for name in ("bin", "guest"):
        (node.home / name).unlink()
        (node.home / name).symlink_to(home / name)


def former_release(node: Node, present: Path) -> Path:
    if given := os.environ.get("AENV_FORMER_HOME"):
        return Path(given)
    shutil.copytree(present / "guest", node.home / "former/guest")
    (node.home / "former/bin").symlink_to(present / "bin")
    with (node.home / "former/guest/initrd").open("ab") as initrd:
        initrd.write(bytes(4096))
    return node.home / "former"


def test_snapshots_are_made_again_and_no_step_is(tmp_path: Path) -> None:
    with Node() as node:
        present = (node.home / "guest").readlink().parent
        node.stop()
        install(node, former_release(node, present))
        busybox().write_layout(node.home / "images/base")
        node.start()
        with Registry(tmp_path) as registry:
            image = registry.push(busybox())
            stepped = Template().from_image(image).run_cmd(f"{DRAW} > /step")
            built = node.sdk.Template.build(stepped.set_start_cmd(f"{DRAW} > /start", "test -s /start"), "built")
            node.build("pulled", image)
        paused = node.create("built")
        step, start = lines(paused, "cat /step /start")
        paused.create_snapshot("state")

        node.stop()
        install(node, present)
        node.start()
        log = node.home / "log/aenv-server.log"
        assert lines(node.create("built"), "cat /step") == [step]
        wait_until(lambda: all(f"template {name} has the present" in log.read_text() for name in ("built", "pulled")))
        remade = lines(node.create(f"built:{built.build_id}"), "cat /step /start")
        assert remade[0] == step and remade[1] != start
        for sandbox in (paused.connect(), node.create("state")):
            assert lines(sandbox, "cat /step /start") == [step, start]

        node.kill("aenv-server")
        node.start()
        assert lines(node.create("built"), "cat /step /start") == remade
        assert node.call("POST", "/node/fsck", 200, {"readStore": True})["problems"] == []
