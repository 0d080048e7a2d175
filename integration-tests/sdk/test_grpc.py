"""The gRPC API, through grpcurl, which knows it only by reflection."""

import base64
import hashlib
import json
import os
import random
import re
import socket
import struct
import subprocess
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import h2.connection
import h2.errors
import httpx
import pytest
from e2b import Sandbox
from raw import request
from states import TIMEOUT, Tracker, delete_snapshot, detail, mark, mark_of
from teams import Team, admitted
from waiting import wait_until

pytestmark = pytest.mark.machine_only
SERVICE = "aenv.v1.Sandboxes"
MIB = 1 << 20


@pytest.fixture(scope="module", autouse=True)
def needs_grpcurl() -> None:
    if not os.environ.get("AENV_GRPCURL"):
        warnings.warn("!!! gRPC WAS NOT TESTED: AENV_GRPCURL names no grpcurl !!!", stacklevel=1)
        pytest.skip("there is no grpcurl")


def address() -> str:
    return urlsplit(os.environ["E2B_API_URL"]).netloc


def grpcurl(*arguments: str, key: str | None = None) -> list[str]:
    """Reflection always gets the right key. An empty `key` sends the call none."""
    right = os.environ["E2B_API_KEY"]
    headers = ["-reflect-header", f"x-api-key: {right}"]
    if key != "":
        headers += ["-rpc-header", f"x-api-key: {key or right}"]
    return [os.environ["AENV_GRPCURL"], "-plaintext", "-connect-timeout", "180", *headers, *arguments]


class Failed(Exception):
    """Reads `<code>: <message>`."""


class Call:
    """A call in progress. Iterating gives its answers, and raises unless its status is OK."""

    def __init__(self, method: str, *messages: dict[str, Any], key: str | None = None) -> None:
        command = grpcurl("-d", "@", address(), method if "/" in method else f"{SERVICE}/{method}", key=key)
        pipe = subprocess.PIPE
        self._client = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
        for message in messages:
            self.send(message)

    def send(self, message: dict[str, Any]) -> None:
        print(json.dumps(message, default=lambda data: base64.b64encode(data).decode()), file=self._client.stdin)
        self._client.stdin.flush()

    def half_close(self) -> Self:
        self._client.stdin.close()
        return self

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        lines = []
        for line in self._client.stdout:
            lines.append(line)
            if line in ("}\n", "{}\n"):
                return json.loads("".join(lines))
        complaint = self._client.stderr.read()
        if self._client.wait() == 0:
            raise StopIteration
        status = re.search(r"Code: (\w+)\n\s*Message: (.*)", complaint, re.DOTALL)
        assert status, complaint
        raise Failed(f"{status[1]}: {status[2].strip()}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._client.kill()
        self._client.__exit__(*details)


def stream(method: str, *messages: dict[str, Any], key: str | None = None) -> list[Any]:
    with Call(method, *messages, key=key) as call:
        return list(call.half_close())


def rpc(method: str, **message: Any) -> Any:
    (answer,) = stream(method, message)
    return answer


def joined(answers: list[Any], field: str) -> bytes:
    return b"".join(base64.b64decode(answer.get(field, "")) for answer in answers)


def is_running(sandbox: Sandbox, pid: int) -> bool:
    return pid in {process.pid for process in sandbox.commands.list()}


def test_reflection_and_calls_need_the_key_and_health_does_not() -> None:
    listed = subprocess.run(grpcurl(address(), "list"), check=True, capture_output=True, text=True).stdout
    assert {SERVICE, "grpc.health.v1.Health"} <= set(listed.split())
    bare = [os.environ["AENV_GRPCURL"], "-plaintext", address(), "list"]
    assert "Unauthenticated" in subprocess.run(bare, check=False, capture_output=True, text=True).stderr
    for service in ("", SERVICE):
        assert stream("grpc.health.v1.Health/Check", {"service": service}, key="") == [{"status": "SERVING"}]
    for method in ("List", "Run", "Exec", "Upload", "Download", "WatchEvents"):
        for key in ("", "e2b_" + "0" * 40):
            with pytest.raises(Failed, match="^Unauthenticated: .*aenv env"):
                stream(method, {}, key=key)


def test_it_is_served_over_tls(tmp_path: Path) -> None:
    (tmp_path / "ca.pem").write_bytes(request("GET", "/ca.pem").body)
    command = grpcurl(
        "-cacert", str(tmp_path / "ca.pem"), "-d", '{"name": "none"}', address(), f"{SERVICE}/ListSnapshots"
    )
    command.remove("-plaintext")
    assert subprocess.run(command, check=True, capture_output=True).stdout == b"{}\n"


def test_a_team_reaches_and_hears_of_only_its_own(sbx: Sandbox) -> None:
    team = Team()
    with admitted(team), Call("WatchEvents", {}, key=team.key).half_close() as events:
        assert next(events)["kind"] == "KIND_WATCHING"
        delete_snapshot(sbx.create_snapshot().snapshot_id)
        it = {"sandbox_id": sbx.sandbox_id}
        for method, message in [
            ("Get", it),
            ("Run", {**it, "shell": "true"}),
            ("Download", {**it, "path": "/etc/hosts"}),
        ]:
            with pytest.raises(Failed, match="NotFound"):
                list(Call(method, message, key=team.key).half_close())
        [own] = Call("Create", {"template": "base"}, key=team.key).half_close()
        assert next(events)["sandboxId"] == own["sandboxId"]


def test_a_life_from_create_to_kill_and_its_events(tracker: Tracker) -> None:
    with Call("WatchEvents", {"metadata": tracker.metadata}).half_close() as events:
        assert next(events)["kind"] == "KIND_WATCHING"
        metadata = {**tracker.metadata, "a &=%25 b": "é+/?#"}
        made = rpc("Create", template="base", metadata=metadata, env={"GIVEN": "yes"}, timeout_seconds=TIMEOUT)
        it = {"sandbox_id": made["sandboxId"]}
        assert (made["state"], made["metadata"], made["alias"]) == ("STATE_RUNNING", metadata, "base")
        assert rpc("Get", **it) == made
        sandbox = Sandbox.connect(made["sandboxId"])
        assert made["envdAccessToken"] == detail(sandbox)["envdAccessToken"]
        assert sandbox.commands.run("echo $GIVEN").stdout == "yes\n"
        rpc("SetTimeout", **it, timeout_seconds=2 * TIMEOUT)
        assert rpc("Get", **it)["endAt"] > made["endAt"]

        mark(sandbox, "first")
        name = f"grpc/{uuid.uuid4().hex}:v1"
        snapshot = rpc("CreateSnapshot", **it, name=name)
        assert (snapshot["names"], snapshot["sandboxId"]) == ([name], made["sandboxId"])
        assert [found["snapshotId"] for found in rpc("ListSnapshots", **it)["snapshots"]] == [snapshot["snapshotId"]]
        mark(sandbox, "second")
        (child,) = rpc("Fork", **it)["children"]
        child_id = child["sandbox"]["sandboxId"]
        assert mark_of(Sandbox.connect(child_id)) == "second"
        assert rpc("Rollback", **it, snapshot_id=name)["parentId"] == snapshot["snapshotId"]
        assert mark_of(sandbox) == "first"

        rpc("Pause", **it)
        for method, message in (("Pause", it), ("Run", {**it, "shell": "true"})):
            with pytest.raises(Failed, match="^FailedPrecondition: .*paused"):
                stream(method, message)
        (paused,) = rpc("List", metadata=metadata, state="STATE_PAUSED")["sandboxes"]
        assert paused["sandboxId"] == made["sandboxId"]
        assert rpc("Resume", **it)["state"] == "STATE_RUNNING"

        rpc("DeleteSnapshot", snapshot_id=name)
        assert rpc("ListSnapshots", **it) == {}
        rpc("SetTimeout", sandbox_id=child_id, timeout_seconds=0)
        wait_until(lambda: child_id not in tracker.listed())
        rpc("Kill", **it)
        with pytest.raises(Failed, match="^NotFound: sandbox .* was not found"):
            rpc("Get", **it)

        kinds: dict[str, list[str]] = {made["sandboxId"]: [], child_id: []}
        while "KILLED" not in kinds[made["sandboxId"]] or "TIMED_OUT" not in kinds[child_id]:
            event = next(events)
            assert event["metadata"] == metadata
            kinds[event["sandboxId"]].append(event["kind"].removeprefix("KIND_"))
    expected = ["CREATED", "SNAPSHOTTED", "FORKED", "ROLLED_BACK", "PAUSED", "RESUMED", "KILLED"]
    assert kinds == {made["sandboxId"]: expected, child_id: ["CREATED", "TIMED_OUT"]}


def test_a_batch_gives_a_result_for_each_and_lists_in_pages(tracker: Tracker) -> None:
    requests = [{"template": template, "metadata": tracker.metadata} for template in ("no-such-template", "base")]
    results = stream("BatchCreate", {"requests": requests, "copies": 2})
    assert (
        sorted((result.get("index", 0), "sandbox" in result) for result in results)
        == [(0, False)] * 2 + [(1, True)] * 2
    )
    over_http = request("POST", "/v2/sandboxes", {"templateID": "no-such-template"}).json()["message"]
    assert [result["error"] for result in results if "error" in result] == [{"code": 5, "message": over_http}] * 2

    query = {
        "metadata": tracker.metadata,
        "page_size": 1,
        "oldest_first": True,
        "started_after": "2001-01-01T00:00:00Z",
    }
    first = rpc("List", **query)
    second = rpc("List", **query, page_token=first["nextPageToken"])
    assert "nextPageToken" not in second
    (older,), (newer,) = first["sandboxes"], second["sandboxes"]
    made = {result["sandbox"]["sandboxId"] for result in results if "sandbox" in result}
    assert {older["sandboxId"], newer["sandboxId"]} == made == tracker.listed()
    assert rpc("List", metadata=tracker.metadata)["sandboxes"] == [newer, older]


@pytest.mark.parametrize(
    ("method", "message", "failure"),
    [
        ("Create", {}, "InvalidArgument: template or image"),
        ("Create", {"image": "NOT A REFERENCE"}, "InvalidArgument: .*NOT A REFERENCE"),
        ("Create", {"template": "base", "cpu_count": 0}, "InvalidArgument: cpuCount"),
        ("Create", {"template": "base", "env": {"a=b": ""}}, "InvalidArgument: envVars"),
        ("Create", {"template": "base", "deny_out": ["not an address"]}, "InvalidArgument: "),
        ("Create", {"template": "x" * 20_000}, "(NotFound|InvalidArgument): "),
        ("BatchCreate", {"requests": [{"template": "base"}], "copies": 1025}, "InvalidArgument: .*1024"),
        ("BatchCreate", {}, "InvalidArgument: .*1024"),
        ("Get", {}, "InvalidArgument: sandbox_id is missing"),
        ("Get", {"sandbox_id": "../node"}, r"NotFound: sandbox \.\./node"),
        ("List", {"page_size": 101}, "InvalidArgument: limit"),
        ("SetTimeout", {"sandbox_id": "x"}, "InvalidArgument: timeout_seconds"),
        ("Pause", {"sandbox_id": "x", "wait_for": 9}, "InvalidArgument: wait_for"),
        ("DeleteSnapshot", {"snapshot_id": "base"}, "NotFound: snapshot"),
        ("Run", {"sandbox_id": "x", "shell": "true"}, "NotFound: sandbox x"),
        ("Run", {"sandbox_id": "x", "shell": "true", "argv": ["true"]}, "InvalidArgument: .*either"),
        ("Exec", {"stdin": b"early"}, "InvalidArgument: the first message"),
        ("Run", {"sandbox_id": "x", "shell": "true", "terminal": {"columns": 80}}, "InvalidArgument: .*rows"),
        ("Upload", {"data": b"early"}, "InvalidArgument: the first message"),
    ],
)
def test_bad_requests(method: str, message: dict[str, Any], failure: str) -> None:
    with pytest.raises(Failed, match=f"^{failure}"):
        stream(method, message)


def test_run_passes_input_output_and_status(sbx: Sandbox) -> None:
    it = {"sandbox_id": sbx.sandbox_id}
    shell = "cat; echo $A $PWD $(id -un) >&2; exit 3"
    options = {"env": {"A": "b"}, "cwd": "/tmp", "user": "root", "stdin": bytes(range(256))}
    events = stream("Run", {**it, "shell": shell, **options})
    assert events[0]["pid"] > 0
    assert (joined(events, "stdout"), joined(events, "stderr")) == (bytes(range(256)), b"b /tmp root\n")
    assert events[-1] == {"exit": {"code": 3, "cause": "exit status 3"}}

    events = stream("Run", {**it, "argv": ["/bin/echo", "$A; b"]})
    assert (joined(events, "stdout"), events[-1]) == (b"$A; b\n", {"exit": {"code": 0}})
    # Input that is never read is no failure.
    for argv in (["/bin/true"], ["/bin/sh", "-c", "exec <&-; sleep 0.3"]):
        assert stream("Run", {**it, "argv": argv, "stdin": bytes(200_000)})[-1] == {"exit": {"code": 0}}
    for options, failure in (
        ({"user": "nobody-at-all"}, "InvalidArgument: .*nobody-at-all"),
        ({"cwd": "/nowhere"}, "InvalidArgument: .*/nowhere"),
        ({"timeout_seconds": 1}, "DeadlineExceeded"),
    ):
        with pytest.raises(Failed, match=f"^{failure}"):
            stream("Run", {**it, "argv": ["/bin/sleep", "infinity"], **options})


def test_exec_answers_while_its_input_is_open(sbx: Sandbox) -> None:
    with Call("Exec", {"start": {"sandbox_id": sbx.sandbox_id, "argv": ["/bin/cat"], "stdin": b"one"}}) as call:
        assert "pid" in next(call)
        assert joined([next(call)], "stdout") == b"one"
        call.send({"stdin": b"two"})
        assert joined([next(call)], "stdout") == b"two"
        assert list(call.half_close()) == [{"exit": {"code": 0}}]


def test_exec_is_a_terminal_that_can_be_resized(sbx: Sandbox) -> None:
    it = {"sandbox_id": sbx.sandbox_id}
    script = "stty -echo; stty size >&2; read line; echo $line; stty size; cat; exit 4"
    with Call(
        "Exec", {"start": {**it, "argv": ["/bin/sh", "-c", script], "terminal": {"columns": 80, "rows": 24}}}
    ) as call:
        shown = b""
        while not shown.endswith(b"\n"):
            shown += joined([next(call)], "stdout")
        assert shown == b"24 80\r\n"
        call.send({"resize": {"columns": 132, "rows": 50}})
        call.send({"stdin": b"typed\n\x04"})
        events = list(call.half_close())
    assert (joined(events, "stdout"), events[-1]["exit"]["code"]) == (b"typed\r\n50 132\r\n", 4)
    with pytest.raises(Failed, match="^InvalidArgument: `resize` needs"):
        stream("Exec", {"start": {**it, "argv": ["/bin/cat"]}}, {"resize": {"columns": 1, "rows": 1}})


def test_a_caller_that_leaves_takes_its_command_along(sbx: Sandbox) -> None:
    with Call("Run", {"sandbox_id": sbx.sandbox_id, "argv": ["/bin/sleep", "infinity"]}).half_close() as call:
        pid = next(call)["pid"]
        assert is_running(sbx, pid)
    wait_until(lambda: not is_running(sbx, pid))


def test_a_repeated_call_with_an_idempotency_key_makes_nothing_twice(tracker: Tracker) -> None:
    def twice(method: str, **message: Any) -> str:
        command = grpcurl("-rpc-header", f"idempotency-key: {uuid.uuid4()}", "-d", json.dumps(message), address())
        first, second = (subprocess.check_output([*command, f"{SERVICE}/{method}"], text=True) for _ in range(2))
        ids = [sorted(re.findall(r'"s\w+Id": "[^"]+"', answer)) for answer in (first, second)]
        assert ids[0] and ids[0] == ids[1]
        return first

    create, job = {"template": "base", "metadata": tracker.metadata}, {"job": uuid.uuid4().hex}
    it = json.loads(twice("Create", **create))["sandboxId"]
    twice("BatchCreate", requests=[create], copies=2)
    batch = grpcurl("-rpc-header", f"idempotency-key: {'k' * 256}", "-d", json.dumps({"requests": [create]}), address())
    assert "1 to 255 characters" in subprocess.check_output([*batch, f"{SERVICE}/BatchCreate"], text=True)
    [child] = json.loads(twice("Fork", sandbox_id=it, metadata=job))["children"]
    assert child["sandbox"]["metadata"] == tracker.metadata | job and len(tracker.listed()) == 4
    twice("CreateSnapshot", sandbox_id=it, metadata=job)
    assert [one["metadata"] for one in rpc("ListSnapshots", metadata=job)["snapshots"]] == [job]


def test_a_field_of_a_later_version_is_refused() -> None:
    headers = {"content-type": "application/grpc", "te": "trailers", "x-api-key": os.environ["E2B_API_KEY"]}
    with httpx.Client(http1=False, http2=True) as client:
        url, message = f"http://{address()}/{SERVICE}/List", bytes([15 << 3, 1])
        answer = client.post(url, headers=headers, content=struct.pack(">BI", 0, len(message)) + message)
    assert answer.headers["grpc-status"] == "3" and "field 15 of" in unquote(answer.headers["grpc-message"])


def test_a_cancelled_call_is_not_the_end_of_input(sbx: Sandbox, folder: str) -> None:
    """grpcurl cannot be made to reset one stream and keep its connection."""

    def field(number: int, value: bytes) -> bytes:
        assert len(value) < 128
        return bytes([number << 3 | 2, len(value)]) + value

    shell = f"cd {folder}; echo $$ >p; mv p pid; read; >ended"
    message = field(1, field(1, sbx.sandbox_id.encode()) + field(2, shell.encode()))
    headers = {":method": "POST", ":scheme": "http", ":authority": address(), ":path": f"/{SERVICE}/Exec"}
    headers |= {"content-type": "application/grpc", "te": "trailers", "x-api-key": os.environ["E2B_API_KEY"]}
    client, url = h2.connection.H2Connection(), urlsplit(os.environ["E2B_API_URL"])
    with socket.create_connection((url.hostname, url.port)) as connection:
        client.initiate_connection()
        client.send_headers(1, list(headers.items()))
        client.send_data(1, struct.pack(">BI", 0, len(message)) + message)
        connection.sendall(client.data_to_send())
        wait_until(lambda: sbx.files.exists(f"{folder}/pid"))
        pid = int(sbx.files.read(f"{folder}/pid"))
        client.reset_stream(1, h2.errors.ErrorCodes.CANCEL)
        connection.sendall(client.data_to_send())
        wait_until(lambda: not is_running(sbx, pid))
    assert not sbx.files.exists(f"{folder}/ended")


def test_files_travel_in_chunks(sbx: Sandbox, folder: str) -> None:
    content = random.randbytes(5 * MIB + 1)
    file = {"sandbox_id": sbx.sandbox_id, "path": f"{folder}/new/a &?#%41+é"}
    chunks = [{"data": content[start : start + MIB]} for start in range(0, len(content), MIB)]
    assert stream("Upload", {"file": file}, *chunks) == [{"path": file["path"], "size": str(len(content))}]
    assert sbx.commands.run(f"md5sum <'{file['path']}'").stdout.split()[0] == hashlib.md5(content).hexdigest()
    assert joined(stream("Download", file), "data") == content

    assert stream("Upload", {"file": file}) == [{"path": file["path"]}]
    assert joined(stream("Download", file), "data") == b""
    for method, messages, failure in (
        ("Upload", [{"file": file}, {"file": file}], "InvalidArgument: only the first"),
        ("Upload", [{"file": {**file, "path": folder}}], "InvalidArgument: .*directory"),
        ("Download", [{**file, "path": "/nowhere"}], "NotFound: .*/nowhere"),
    ):
        with pytest.raises(Failed, match=f"^{failure}"):
            stream(method, *messages)


def test_streams_that_a_pause_cuts_fail_and_the_command_lives_on(tracker: Tracker) -> None:
    sandbox = tracker.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    it = {"sandbox_id": sandbox.sandbox_id}
    sandbox.commands.run("truncate -s 1G huge")
    with (
        Call("Run", {**it, "argv": ["/bin/sleep", "infinity"]}).half_close() as command,
        Call("Download", {**it, "path": "huge"}).half_close() as download,
        Call("Upload", {"file": {**it, "path": "part"}, "data": bytes(2 * MIB)}) as upload,
    ):
        pid = next(command)["pid"]
        next(download)
        wait_until(lambda: sandbox.files.exists("part"))
        sandbox.pause()
        for call in (command, download, upload):
            with pytest.raises(Failed, match="^Aborted: .*was paused"):
                list(call.half_close())
    assert detail(sandbox)["state"] == "paused"
    assert stream("Run", {**it, "argv": ["/bin/sh", "-c", f"kill -0 {pid}"]})[-1] == {"exit": {"code": 0}}
