"""Harbor runs tasks in aenv's own environment, `aenv_sdk.harbor`."""

import json
import subprocess
from pathlib import Path

import images
import pytest
from harbor_jobs import builds, harbor, verifier, write_files, write_task
from node_host import share_port
from scenario import AMPLE, TRAINER_PORT, stub
from servers import Registry

ENV = "aenv_sdk.harbor:AenvEnvironment"
STAGES = """FROM {image} AS tools
RUN --mount=type=bind,source=word,target=/word tr a-z A-Z </word >/shouted
FROM {image}
COPY --from=tools /shouted /www/index.html
COPY --from={data} /data /data
COPY --chmod=755 entry /
ENTRYPOINT ["/entry"]
CMD ["touch", "/cmd"]
USER app
"""
DIAL = f"$(wget -qO- -T 5 trainer.internal:{TRAINER_PORT} 2>/dev/null || echo closed)"


def write_tasks(tasks: Path, registry: Registry) -> None:
    busybox, data = registry.push(images.busybox()), registry.push(images.scratch(images.file("data", "outside")))
    prebuilt = f'docker_image = "{busybox}"\n'
    # The solution leaves a job that holds its output open, which must not hold up the trial.
    write_task(
        tasks / "services",
        "sleep 9999 &\necho $(wget -qO- localhost:8080) $(cat /data /tmp/entered) $PWD $(id -un) $(ls /cmd)"
        " $(($(df -m / | awk 'END { print $4 }') >= 30000))",
        "HELLO outsidegiven /srv/work app 1",
        'storage_mb = 30000\nworkdir = "/srv/work"\nenv = { KIND = "given" }\n'
        'healthcheck = { command = "wget -qO- localhost:8080" }',
        Dockerfile=STAGES.format(image=busybox, data=data),
        word="hello",
        entry='#!/bin/sh\necho "$KIND" >/tmp/entered; httpd -p 8080 -h /www; exec "$@"\n',
    )
    write_task(tasks / "phases", f"echo {DIAL}", "", f'{prebuilt}[agent]\nnetwork_mode = "no-network"')
    write_files(tasks / "phases", {"tests/test.sh": verifier("closed reached", f"$(cat /tmp/answer) {DIAL}")})
    allowlist = 'network_mode = "allowlist"\nallowed_hosts = ["trainer.internal", "203.0.113.0/24"]'
    write_task(tasks / "allowlist", f"echo {DIAL}", "reached", prebuilt + allowlist)

    # The verifier gets the answer, and not the program that the solution has planted.
    write_task(tasks / "separate", "rm /bin/cat; echo 42", "", f'{prebuilt}[verifier]\nenvironment_mode = "separate"')
    settings = (tasks / "separate/task.toml").read_text()
    files = {
        "task.toml": f'artifacts = ["/tmp/answer"]\n{settings}\n[verifier.environment]\nmemory_mb = 512\n',
        "tests/Dockerfile": f"FROM {busybox}\nCOPY --chmod=755 test.sh /tests/\n",
        "tests/test.sh": verifier("42"),
    }
    write_files(tasks / "separate", files)

    files = {"task.toml": f"[environment]\nbuild_timeout_sec = {AMPLE}\ncpus = 1\nmemory_mb = 512\n{prebuilt}"}
    for name, answer in {"first": "x", "second": "xx"}.items():
        files["task.toml"] += f'[[steps]]\nname = "{name}"\n'
        files[f"steps/{name}/instruction.md"] = "Add an x to /tmp/answer."
        files[f"steps/{name}/solution/solve.sh"] = "#!/bin/sh\nprintf x >>/tmp/answer\n"
        files[f"steps/{name}/tests/test.sh"] = verifier(answer)
    write_files(tasks / "steps", files)
    (tasks / "steps/environment").mkdir()


def test_the_oracle_scores_and_nop_does_not(registry: Registry, tmp_path: Path) -> None:
    write_tasks(tasks := tmp_path / "tasks", registry)
    names, before = [task.name for task in tasks.iterdir()], builds()
    share_port(TRAINER_PORT)
    with stub(TRAINER_PORT, lambda *_: "reached"):
        assert harbor(tmp_path / "oracle", tasks, "--agent", "oracle", env=ENV) == {(name, 1): 1 for name in names}
        built = builds()
        assert harbor(tmp_path / "nop", tasks, "--agent", "nop", env=ENV) == {(name, 0): 1 for name in names}
    # The tasks on one image share a template.
    assert list((built - before).values()) == [1, 1, 1] and builds() == built


@pytest.mark.parametrize(
    ("settings", "files", "words"),
    [("gpus = 1", {}, "GPU"), ("", {"docker-compose.yaml": "services: {}"}, "does not run Compose files")],
)
def test_what_it_cannot_honour_gets_no_reward(
    settings: str, files: dict[str, str], words: str, tmp_path: Path, capfd: pytest.CaptureFixture[str]
) -> None:
    write_task(tmp_path / "task", "echo 1", "1", f'docker_image = "never.test/pulled"\n{settings}', **files)
    with pytest.raises((subprocess.CalledProcessError, AssertionError)) as failure:
        harbor(tmp_path / "job", tmp_path / "task", "--agent", "oracle", env=ENV)
    results = [json.loads(path.read_text()) for path in tmp_path.glob("job/*/result.json")]
    assert not [result for result in results if result["verifier_result"]]
    assert words in " ".join(f"{capfd.readouterr()} {failure.value} {results}".split())
