"""Each client, with no more variables than docs/how-to/connect-clients.md gives it. This file runs beside Python's SDK 1.x."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from internet import Internet, NameServer
from raw import request

SDK = Path(__file__).parents[1] / "sdk"
NEWEST_PYTHON = SDK.parents[1] / "target/test-env/bin/python"
PYTHON = """
import urllib.request
from e2b_code_interpreter import Sandbox

with {create} as sandbox:
    sandbox.files.write("note", "6")
    print(sandbox.commands.run("cat note").stdout, sandbox.run_code("int(open('note').read()) * 7").text)
    print(urllib.request.urlopen(f"https://{{sandbox.get_host(49999)}}/health").status)
"""
TYPESCRIPT = """
import { Sandbox } from '@e2b/code-interpreter'

const sandbox = await Sandbox.create()
await sandbox.files.write('note', '6')
console.log((await sandbox.commands.run('cat note')).stdout, (await sandbox.runCode("int(open('note').read()) * 7")).text)
console.log((await fetch(`https://${sandbox.getHost(49999)}/health`)).status)
await sandbox.kill()
"""


@pytest.fixture(scope="module", autouse=True)
def wildcard_dns(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    with ExitStack() as stack:
        net = Internet(stack)
        net.serve(NameServer, "127.0.0.1", 53)
        net.become_resolver("127.0.0.1", tmp_path_factory.mktemp("dns"))
        yield


def run(*command: str | Path, **variables: str | Path) -> str:
    env = {name: os.environ[name] for name in ("PATH", "E2B_API_KEY", "PYTHONPYCACHEPREFIX")} | variables
    return subprocess.check_output(command, env=env, cwd=SDK, stdin=subprocess.DEVNULL, text=True)


def test_python_1_needs_the_domain(authority: Path) -> None:
    script, domain = PYTHON.format(create="Sandbox()"), request("GET", "/node").json()["domain"]
    assert run(sys.executable, "-c", script, E2B_DOMAIN=domain, SSL_CERT_FILE=authority) == "6 42\n200\n"


def test_the_newest_python_needs_the_url(authority: Path) -> None:
    script, url = PYTHON.format(create="Sandbox.create()"), os.environ["E2B_API_URL"]
    assert run(NEWEST_PYTHON, "-c", script, E2B_API_URL=url, SSL_CERT_FILE=authority) == "6 42\n200\n"


def test_typescript_needs_the_url(authority: Path) -> None:
    command, url = ("node", "--input-type=module", "-e", TYPESCRIPT), os.environ["E2B_API_URL"]
    assert run(*command, E2B_API_URL=url, NODE_EXTRA_CA_CERTS=authority) == "6 42\n200\n"


def test_the_e2b_command(tmp_path: Path, authority: Path) -> None:
    plain = {name: os.environ[name] for name in ("E2B_API_URL", "E2B_SANDBOX_URL")}
    tls = {"E2B_API_URL": plain["E2B_API_URL"], "NODE_EXTRA_CA_CERTS": str(authority)}

    def e2b(*words: str | Path, urls: dict[str, str] = plain) -> str:
        return run(SDK / "node_modules/.bin/e2b", *words, HOME=tmp_path, NO_UPDATE_NOTIFIER="1", **urls)

    (tmp_path / "Dockerfile").write_text("FROM e2bdev/base\nRUN echo built >/tmp/note\n")
    e2b("template", "create", "by-command", "--path", tmp_path)
    assert "by-command" in e2b("template", "list")
    created = e2b("sandbox", "create", "by-command", "--detach")
    (sandbox,) = (one["sandboxID"] for one in request("GET", "/v2/sandboxes").json())
    assert sandbox in created
    e2b("sandbox", "pause", sandbox)
    assert sandbox in e2b("sandbox", "list", "--state", "paused")
    e2b("sandbox", "resume", sandbox)
    assert e2b("sandbox", "exec", sandbox, "cat /tmp/note") == "built\n"
    assert e2b("sandbox", "exec", sandbox, "cat /tmp/note", urls=tls) == "built\n"
    with pytest.raises(subprocess.CalledProcessError) as failed:
        e2b("sandbox", "exec", sandbox, "exit 3")
    assert failed.value.returncode == 3
    assert "cat /tmp/note" in e2b("sandbox", "logs", sandbox)
    assert "Memory" in e2b("sandbox", "metrics", sandbox)
    assert "by-command" in e2b("sandbox", "info", sandbox)
    e2b("sandbox", "kill", sandbox)
    e2b("template", "delete", "by-command", "--yes")
    assert "by-command" not in e2b("template", "list")
