"""Harbor's command line runs local tasks on a node that cannot hold them all at once."""

import json
import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import images
import pytest
from harbor_jobs import builds, harbor, write_task
from raw import request
from scenario import AMPLE, TRAINER_PORT, count, restart_node, stub
from servers import Registry
from waiting import wait_until

ATTEMPTS, CAPACITY = count("ATTEMPTS", 1, 4), count("SEATS", 1, 3)
DOCKERFILE = """FROM {image}
ENV GREETING="hello there" PATH=/opt/tools:$PATH
COPY --chmod=755 shout /opt/tools/
RUN mkdir -p /srv/work && chown app /srv/work
WORKDIR /srv/work
USER app
"""


def has_queued(job: Path) -> bool:
    return any("waiting for a slot" in log.read_text() for log in job.glob("*/trial.log"))


@pytest.fixture
def few_seats() -> Iterator[None]:
    restart_node(f"AENV_MAX_SANDBOXES={CAPACITY}")
    with stub(TRAINER_PORT, lambda *_: "reached"):
        yield
    restart_node()


@pytest.mark.usefixtures("few_seats")
def test_the_oracle_scores_and_nop_does_not(registry: Registry, tmp_path: Path) -> None:
    tasks, busybox = tmp_path / "tasks", registry.push(images.busybox())
    write_task(
        tasks / "dockerfile",
        'echo "$(shout "$GREETING") $PWD $(id -un)"',
        "HELLO THERE /srv/work app",
        Dockerfile=DOCKERFILE.format(image=busybox),
        shout='#!/bin/sh\necho "$1" | tr a-z A-Z\n',
    )
    prebuilt = registry.push(images.debian().plus(Env=["FACTOR=7"]))
    dial = f"$(curl -s trainer.internal:{TRAINER_PORT} || echo closed)"
    solution = f"echo $(id -un) $PWD $((6 * FACTOR)) {dial}"
    write_task(tasks / "prebuilt", solution, "root / 42 reached", f'docker_image = "{prebuilt}"')
    write_task(
        tasks / "offline", solution, "root / 42 closed", f'docker_image = "{prebuilt}"\nnetwork_mode = "no-network"'
    )
    names = [task.name for task in tasks.iterdir()]
    options = ["--n-attempts", str(ATTEMPTS), "--n-concurrent", str(CAPACITY + 1)]

    before = builds()
    assert harbor(tmp_path / "oracle", tasks, "--agent", "oracle", *options) == {(name, 1): ATTEMPTS for name in names}
    built = builds()
    # The two tasks on one image share a template.
    assert list((built - before).values()) == [1, 1]
    # The SDK sits out a short wait by itself, so the node stays full until Harbor has had to queue.
    body = {"templateID": "base", "timeout": AMPLE}
    blockers = [request("POST", "/v2/sandboxes", body).json()["sandboxID"] for _ in range(CAPACITY)]
    with ThreadPoolExecutor() as pool:
        nop = pool.submit(harbor, tmp_path / "nop", tasks, "--agent", "nop", *options)
        try:
            wait_until(lambda: nop.done() or has_queued(tmp_path / "nop"))
        finally:
            for sandbox in blockers:
                request("DELETE", f"/sandboxes/{sandbox}")
    assert nop.result() == {(name, 0): ATTEMPTS for name in names}
    assert builds() == built
    assert has_queued(tmp_path / "nop")


def scripted_model(_: str, body: bytes) -> str:
    """OpenAI's chat API. It types a sum, waits to read the result off the screen, and writes that down."""
    messages = json.loads(body)["messages"]
    seen = json.dumps(messages)
    if len(messages) == 1:
        keys = "echo result=$((6 * 7))\n"
    elif (result := re.search(r"result=(\d+)", seen)) and ">/tmp/answer" not in seen:
        keys = f"echo {result[1]} >/tmp/answer; echo written=$?\n"
    else:
        keys = ""
    commands = [{"keystrokes": keys, "duration": 1}]
    content = json.dumps({"analysis": "", "plan": "", "commands": commands, "task_complete": "written=0" in seen})
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": content}}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return json.dumps({"id": "stub", "object": "chat.completion", "choices": [choice], "usage": usage})


def with_tmux() -> Any:
    """Debian, with this machine's tmux and those of its libraries that a minimal Debian lacks."""
    linked = subprocess.check_output(["ldd", "/usr/bin/tmux"], text=True)
    libraries = map(Path, re.findall(r"=> (\S+/lib(?:event|utempter|jemalloc)\S*)", linked))
    files = {f"usr/lib/{path.name}": path for path in libraries} | {"usr/bin/tmux": Path("/usr/bin/tmux")}
    return images.debian().plus(
        images.layer(*(images.file(to, path.read_bytes(), 0o755) for to, path in files.items()))
    )


def test_terminus_types_into_tmux(registry: Registry, tmp_path: Path) -> None:
    write_task(tmp_path / "typing", "false", "42", f'docker_image = "{registry.push(with_tmux())}"')
    with stub(0, scripted_model) as port:
        settings = [f"api_base=http://127.0.0.1:{port}/v1", "record_terminal_session=false", "max_turns=60"]
        options = ["--agent", "terminus-2", "--model", "openai/gpt-4o", *(f"--ak={one}" for one in settings)]
        assert harbor(tmp_path / "terminus", tmp_path / "typing", *options) == {("typing", 1): 1}
