"""Creating, finding and ending sandboxes, and what each restore of a snapshot gets for itself."""

import os
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import e2b
import e2b_code_interpreter
import pytest
from e2b import Sandbox, SandboxQuery
from raw import request
from waiting import wait_until


def test_the_readme_example():
    with e2b_code_interpreter.Sandbox.create() as sbx:
        assert sbx.run_code("import numpy as np; int(np.arange(10).sum())").text == "45"
        release = sbx.commands.run("uname -r").stdout.strip()
    assert release.endswith("-cloud-amd64")


def test_base_has_its_tools_and_loads_kernel_modules(sbx):
    script = "git --version && curl --version && python -V && sudo mount -t xfs /dev/null /mnt; grep -c xfs /proc/filesystems"
    assert sbx.commands.run(script, timeout=300).stdout.splitlines()[-1] == "1"


def test_a_sandbox_is_described_connected_to_and_killed():
    sbx = Sandbox.create(timeout=600, metadata={"task": "π <b>"}, envs={"GIVEN": "a 'b' $c\n"})
    info = sbx.get_info()
    assert (info.template_id, info.metadata, info.state) == ("base", {"task": "π <b>"}, "running")
    assert abs(info.end_at - info.started_at - timedelta(seconds=600)) < timedelta(seconds=1)
    assert re.fullmatch("[a-z0-9]{20}", sbx.sandbox_id)

    again = Sandbox.connect(sbx.sandbox_id)
    printed = again.commands.run('printf "%s|" "$GIVEN" "$E2B_SANDBOX_ID" "$E2B_TEMPLATE_ID" "$(nproc)"').stdout
    assert printed == f"a 'b' $c\n|{sbx.sandbox_id}|base|{info.cpu_count}|"

    assert sbx.is_running()
    assert sbx.kill()
    assert not sbx.is_running()
    assert not sbx.kill()
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(sbx.sandbox_id)


@pytest.mark.machine_only
def test_connect_only_extends_and_set_timeout_also_shortens():
    with Sandbox.create(timeout=1000) as sbx:
        first = sbx.get_info().end_at
        Sandbox.connect(sbx.sandbox_id, timeout=100)
        assert sbx.get_info().end_at == first
        Sandbox.connect(sbx.sandbox_id, timeout=5000)
        assert sbx.get_info().end_at > first + timedelta(seconds=3000)
        sbx.set_timeout(500)
        assert sbx.get_info().end_at < first


def test_expiry_ends_the_sandbox_and_cuts_its_streams():
    sbx = Sandbox.create(timeout=600)
    running = sbx.commands.run("sleep 1000", background=True, timeout=0)
    sbx.set_timeout(1)
    with pytest.raises(e2b.TimeoutException):
        running.wait()
    assert request("GET", f"/sandboxes/{sbx.sandbox_id}").status == 404


@pytest.mark.machine_only
def test_the_v1_routes():
    mark = uuid.uuid4().hex
    created = request("POST", "/sandboxes", {"templateID": "base", "secure": False, "metadata": {"mark": mark}})
    assert created.status == 201
    path = f"/sandboxes/{created.json()['sandboxID']}"
    [listed] = request("GET", f"/sandboxes?metadata=mark%3D{mark}").json()
    connected = request("POST", f"{path}/connect", {"timeout": 600})

    life = datetime.fromisoformat(listed["endAt"]) - datetime.fromisoformat(listed["startedAt"])
    assert round(life.total_seconds()) == 15
    assert "envdAccessToken" not in listed
    assert (connected.status, connected.json()) == (200, created.json())
    assert created.json().items() <= request("GET", path).json().items()
    assert created.json()["domain"] and created.json()["envdAccessToken"]
    assert request("POST", f"/v2{path}/connect").status == 200
    assert request("POST", f"{path}/timeout", {"timeout": 60}).status == 204
    assert [request("DELETE", path).status for _ in range(2)] == [204, 404]


@pytest.fixture(scope="module")
def burst():
    """Four sandboxes made at once, and the metadata that marks them."""
    mark = {"a b&c=%41": f"{uuid.uuid4()} +/π%"}
    with ThreadPoolExecutor(4) as pool:
        sandboxes = list(pool.map(lambda n: Sandbox.create(timeout=1800, metadata={**mark, "n": str(n)}), range(4)))
    yield sandboxes, mark
    for sandbox in sandboxes:
        sandbox.kill()


@pytest.mark.machine_only
def test_listing_filters_and_pages(burst):
    sandboxes, mark = burst
    paginator = Sandbox.list(query=SandboxQuery(metadata=mark), limit=2)
    pages = []
    while paginator.has_next:
        pages.append(paginator.next_items())
    assert [len(page) for page in pages] == [2, 2]
    listed = [info for page in pages for info in page]
    assert {info.sandbox_id for info in listed} == {sandbox.sandbox_id for sandbox in sandboxes}
    assert [info.started_at for info in listed] == sorted((info.started_at for info in listed), reverse=True)

    [only] = Sandbox.list(query=SandboxQuery(metadata={**mark, "n": "2"})).next_items()
    assert only.sandbox_id == sandboxes[2].sandbox_id
    oldest_first = [info["startedAt"] for info in request("GET", "/v2/sandboxes?order=asc&state=running,paused").json()]
    assert len(oldest_first) >= 4 and oldest_first == sorted(oldest_first)
    assert Sandbox.list(query=SandboxQuery(metadata=mark, state=[e2b.SandboxState.PAUSED])).next_items() == []
    for query in ("template=other", "startedAfter=2999-01-01T00:00:00Z"):
        assert request("GET", f"/v2/sandboxes?{query}").json() == []


def test_each_sandbox_has_its_own_randomness_and_token(burst):
    sandboxes, _ = burst
    assert len({sandbox.commands.run("od -An -N16 -tx1 /dev/urandom").stdout for sandbox in sandboxes}) == 4

    own, other = (request("GET", f"/sandboxes/{one.sandbox_id}").json()["envdAccessToken"] for one in sandboxes[:2])
    route = {"E2b-Sandbox-Id": sandboxes[0].sandbox_id}
    statuses = [
        request("GET", "/envs", headers={**route, "X-Access-Token": token}).status for token in (own, other, "")
    ]
    assert statuses == [200, 401, 401]
    assert request("GET", "/envs", headers=route).status == 401


def test_the_clock_is_right_from_the_first_command():
    with Sandbox.create() as sbx:
        before = time.time()
        seen = float(sbx.commands.run("date +%s.%N").stdout)
        after = time.time()
        # The snapshot's own clock is as old as the template. The margin is for the lab's clock, which is not this one.
        assert before - 3 < seen < after + 3
        assert abs(sbx.get_info().started_at - datetime.now(UTC)) < timedelta(minutes=5)


@pytest.mark.machine_only
def test_interpreters_draw_different_numbers():
    code = "import random, numpy as np; print(random.random(), np.random.rand(), np.random.default_rng().random())"
    draws = []
    for _ in range(2):
        with e2b_code_interpreter.Sandbox.create() as sbx:
            draws += "".join(sbx.run_code(code).logs.stdout).split()
    assert len(set(draws)) == 6


def test_of_racing_kills_exactly_one_succeeds():
    path = f"/sandboxes/{Sandbox.create().sandbox_id}"
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: request("DELETE", path).status, range(8))) == [204] + [404] * 7


@pytest.mark.machine_only
def test_a_sandbox_that_is_left_alone_expires():
    path = f"/sandboxes/{Sandbox.create(timeout=1).sandbox_id}"
    wait_until(lambda: request("GET", path).status == 404)


@pytest.mark.machine_only
def test_the_sdk_raises_the_right_errors():
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    with pytest.raises(e2b.SandboxException, match="'missing' does not exist.*template ls"):
        Sandbox.create("missing")
    with pytest.raises(e2b.SandboxException, match="pausedRetentionSeconds"):
        Sandbox.create(lifecycle={"paused_retention": 0})


BASE = {"templateID": "base"}
DISK_ONLY = {"autoPause": True, "autoPauseMemory": False}


@pytest.mark.machine_only
@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/v2/sandboxes", b'{"templateID": ', 400, "not a JSON object"),
        ("POST", "/v2/sandboxes", b'["base"]', 400, "not a JSON object"),
        ("POST", "/v2/sandboxes", b'{"a": "\xff"}', 400, "not a JSON object"),
        ("POST", "/v2/sandboxes", b'{"a":' * 100_000, 400, "recursion"),
        ("POST", "/sandboxes", None, 400, "templateID"),
        ("POST", "/sandboxes", b'\xef\xbb\xbf{"templateID": "missing"}\r\n', 404, "does not exist"),
        ("POST", "/v2/sandboxes", {**BASE, "timeout": -1}, 400, "timeout"),
        ("POST", "/v2/sandboxes", {**BASE, "timeout": 1e30}, 400, "timeout"),
        ("POST", "/v2/sandboxes", {**BASE, "metadata": {"a": 1}}, 400, "metadata.a"),
        ("POST", "/v2/sandboxes", {**BASE, "metadata": {"a": "b" * 70_000}}, 400, "64 KiB"),
        ("POST", "/v2/sandboxes", {**BASE, "envVars": {"A=B": "c"}}, 400, "envVars"),
        ("POST", "/v2/sandboxes", {**BASE, "memoryMB": 1}, 400, "memoryMB"),
        ("POST", "/v2/sandboxes", {**BASE, "cpuCount": 0}, 400, "cpuCount"),
        ("POST", "/v2/sandboxes", {**BASE, "diskSizeMB": 1 << 40}, 400, "diskSizeMB"),
        ("POST", "/v2/sandboxes", {**BASE, "metadata": {"aenv.memoryMB": "much"}}, 400, "aenv.memoryMB"),
        ("POST", "/v2/sandboxes", {**BASE, "mcp": {"exa": {}}}, 400, "not supported"),
        ("POST", "/v2/sandboxes", {**BASE, "denyOut": ["0.0.0.0/0"]}, 400, "denyOut is not supported"),
        ("POST", "/v3/templates", {"name": "large", "maxCpuCount": 8}, 400, "not supported"),
        ("POST", "/v2/sandboxes", {**BASE, "iam": {"tokens": {"a": {}}}}, 400, "not supported"),
        ("POST", "/v2/sandboxes", {"templateID": "no", "network": {"allowPublicTraffic": True}}, 404, "not exist"),
        ("POST", "/v2/sandboxes", b" " * (5 << 20), 413, "1 MiB"),
        ("GET", "/sandboxes/nothing", None, 404, "was not found"),
        ("GET", "/sandboxes/%ff", None, 400, "UTF-8"),
        ("DELETE", "/sandboxes/..%2F..", None, 404, "was not found"),
        ("POST", "/sandboxes/nothing/timeout", {"timeout": 1}, 404, "was not found"),
        ("GET", "/v2/sandboxes?limit=0", None, 400, "limit"),
        ("GET", "/v2/sandboxes?limit=many", None, 400, "limit"),
        ("GET", "/v2/sandboxes?nextToken=x", None, 400, "nextToken"),
        ("GET", "/v2/sandboxes?state=asleep", None, 400, "asleep"),
        ("PUT", "/sandboxes", None, 405, "PUT"),
        ("POST", "/v2/sandboxes", {**BASE, **DISK_ONLY, "autoResume": {"enabled": True}}, 400, "autoResume"),
        ("POST", "/v2/sandboxes", {**BASE, "autoPause": "yes"}, 400, "autoPause"),
        ("POST", "/sandboxes/nothing/pause", None, 404, "was not found"),
        ("POST", "/sandboxes/nothing/resume", None, 404, "was not found"),
        ("POST", "/sandboxes/nothing/fork", None, 404, "was not found"),
        ("POST", "/sandboxes/nothing/snapshots", None, 404, "was not found"),
        ("POST", "/sandboxes/nothing/rollback", {"snapshotID": "nothing"}, 404, "nothing"),
        ("PUT", "/sandboxes/nothing/paused-retention", {"pausedRetentionSeconds": None}, 404, "was not found"),
        ("GET", "/snapshots/nothing", None, 404, "nothing"),
        ("GET", "/snapshots?limit=0", None, 400, "limit"),
        ("GET", "/snapshots?nextToken=x", None, 400, "nextToken"),
        ("DELETE", "/templates/nothing", None, 404, "nothing"),
        ("DELETE", "/templates/base", None, 409, "base"),
        ("GET", "/lineage?id=nothing", None, 404, "nothing"),
        ("GET", "/elsewhere", None, 404, "no route"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_requests_get_code_and_message(method, path, body, status, words):
    answer = request(method, path, body)
    assert (answer.status, answer.json()["code"]) == (status, status)
    assert words in answer.json()["message"]


@pytest.mark.machine_only
@pytest.mark.parametrize("headers", [{}, {"X-API-Key": "wrong"}, {"Authorization": "Bearer any"}])
def test_only_health_is_open_without_the_key(headers):
    for method, path in [
        ("POST", "/v2/sandboxes"),
        ("GET", "/sandboxes"),
        ("DELETE", "/sandboxes/x"),
        ("POST", "/sandboxes/x/fork"),
        ("GET", "/snapshots"),
        ("DELETE", "/templates/x"),
        ("GET", "/templates"),
        ("POST", "/v3/templates"),
        ("GET", f"/templates/x/files/{'0' * 64}"),
        ("POST", "/templates/x/push"),
        ("POST", "/store/gc"),
        ("GET", "/lineage"),
        ("GET", "/node"),
    ]:
        answer = request(method, path, headers=headers)
        assert (answer.status, answer.json()["code"]) == (401, 401)
        assert os.environ["E2B_API_KEY"].encode() not in answer.body
    assert request("GET", "/health", headers=headers).status == 204
