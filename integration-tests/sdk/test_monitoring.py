"""A node's metrics, readiness, logs, traces, `aenv top` and settings file."""

import json
import os
import pty
import re
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from node_host import DAEMON, SERVER, on_node
from nodes import Node
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from raw import request
from states import call, post
from teams import Team, admitted
from waiting import wait_until

pytestmark = pytest.mark.machine_only
REPO = Path(__file__).parents[2]
MIB = 1 << 20


def scrape():
    answer = request("GET", "/metrics", headers={"Authorization": f"Bearer {os.environ['E2B_API_KEY']}"})
    assert answer.status == 200 and answer.headers["Content-Type"].startswith("application/openmetrics-text")
    return [sample for family in text_string_to_metric_families(answer.body.decode()) for sample in family.samples]


def total(samples, name, **labels):
    return sum(one.value for one in samples if one.name == f"aenv_{name}" and labels.items() <= one.labels.items())


def test_metrics_follow_what_is_done_and_feed_the_dashboard(tracker):
    before, sandbox = scrape(), tracker.create()
    sandbox.commands.run("head -c 32M /dev/zero >/dev/shm/data")
    running = scrape()
    sandbox.pause()
    paused = scrape()
    post(sandbox, "resume", 201, timeout=60)
    request("GET", '/sandboxes/a"b/nothing')
    after = scrape()

    def rise(now, name, **labels):
        return total(now, name, **labels) - total(before, name, **labels)

    for operation, stage in [("create", "restore"), ("pause", "capture"), ("resume", "machine")]:
        assert rise(after, "operation_seconds_count", operation=operation) == 1
        assert rise(after, "stage_seconds_count", operation=operation, stage=stage) == 1
        whole = rise(after, "operation_seconds_sum", operation=operation)
        assert 0 < rise(after, "stage_seconds_sum", operation=operation) <= whole
    assert rise(after, "requests_total", route="POST /sandboxes/{id}/resume", status="201") == 1
    assert rise(after, "sandbox_events_total", event="created") == 1
    assert rise(paused, "sandboxes", state="paused") == 1
    assert total(running, "memory_promised_bytes") >= 1024 * MIB
    assert 32 * MIB < total(running, "memory_used_bytes") < total(running, "memory_promised_bytes")
    assert rise(after, "cache_reads_total", outcome="hit") > 0
    assert not any(sandbox.sandbox_id in value for one in after for value in one.labels.values())

    names = {one.name for one in after}
    assert set(re.findall(r"aenv_\w+", (REPO / "packaging/grafana.json").read_text())) <= names
    manual = (REPO / "docs/reference/metrics.md").read_text()
    assert {name for name in names if re.sub("^aenv_|_(bucket|sum|count)$", "", name) not in manual} == set()


def test_only_the_operator_scrapes_and_a_team_sees_its_own_load(sbx):
    assert request("GET", "/metrics", headers={}).status == 401
    assert request("GET", "/node", headers={"Authorization": f"Bearer {os.environ['E2B_API_KEY']}"}).status == 401
    assert sbx.sandbox_id in [one["sandboxID"] for one in call("GET", "/node/load", 200)["running"]]
    with admitted(team := Team()):
        team.call("GET", "/metrics", 403)
        assert team.call("GET", "/node/load", 200)["running"] == []


def test_top_shows_the_busiest_first_and_gives_the_terminal_back(sbx, tracker):
    busy = tracker.create()
    busy.commands.run("while :; do :; done", background=True)
    lines = subprocess.check_output(["aenv", "top"], text=True).splitlines()
    rows = [line.split() for line in lines[lines.index("") + 2 :]]
    assert rows[0][0] == busy.sandbox_id and int(rows[0][2].rstrip("%")) > 5
    assert sbx.sandbox_id in [row[0] for row in rows]

    ours, theirs = pty.openpty()
    with subprocess.Popen(["aenv", "top", "--interval", "1"], stdout=theirs) as top:
        screen = b""
        while screen.count(busy.sandbox_id.encode()) < 2:
            screen += os.read(ours, 4096)
        top.send_signal(signal.SIGINT)
        while not screen.endswith(b"\x1b[?1049l"):
            screen += os.read(ours, 4096)
        assert top.wait() == 0


@pytest.mark.parametrize(
    ("program", "line", "hint"),
    [
        ([SERVER], "memory = 512", 'did you mean "memory_mb"'),
        ([SERVER], "listen = 8000", '"127.0.0.1:8000"'),
        ([DAEMON, "serve"], "vmm = 'qmeu'", 'meant to be "qemu"'),
    ],
)
def test_a_bad_settings_file_stops_the_start(tmp_path, program, line, hint):
    (tmp_path / "aenv.toml").write_bytes(f"\ufeff# Mine\r\n{line}\r\n".encode())
    command = [REPO / "target/release" / program[0], *program[1:], "--config", tmp_path / "aenv.toml"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 78 and "aenv.toml, line 2: " in done.stderr and hint in done.stderr


def test_a_request_is_found_by_its_id_in_logs_and_traces(tracker):
    spans, trace = [], "4bf92f3577b34da6a3ce929d0e0e4736"

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(span for each in sent.resource_spans for scope in each.scope_spans for span in scope.spans)
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        settings = ["AENV_LOG_FORMAT=json", f"AENV_OTLP_ENDPOINT=http://127.0.0.1:{collector.server_port}"]
        restart = 'pid=$(cat "$AENV_RUN_DIR/aenv-server.pid"); kill "$pid"; tail --pid "$pid" -s 0.1 -f /dev/null; node.sh start'
        on_node("env", *settings, "sh", "-c", restart)
        try:
            headers = {"X-API-Key": os.environ["E2B_API_KEY"], "X-Request-Id": "step-7"}
            headers["traceparent"] = f"00-{trace}-00f067aa0ba902b7-01"
            answer = request("POST", "/v2/sandboxes", {"templateID": "base", "metadata": tracker.metadata}, headers)
            assert answer.headers["X-Request-Id"] == "step-7"
            assert re.fullmatch(
                "[0-9a-f]{16}", request("GET", "/health", headers={"X-Request-Id": "a b"}).headers["X-Request-Id"]
            )
        finally:
            on_node("sh", "-c", restart)
            collector.shutdown()

    log = on_node("sh", "-c", 'grep "^{" "$AENV_HOME/log/aenv-server.log"')
    [started] = [
        line for line in map(json.loads, log.splitlines()) if line.get("sandbox_id") == answer.json()["sandboxID"]
    ]
    assert started["spans"][0]["request_id"] == "step-7"
    named = {span.name: span for span in spans if span.trace_id.hex() == trace}
    assert named["restore"].parent_span_id == named["create"].span_id
    assert named["create"].parent_span_id == named["request"].span_id
    assert os.environ["E2B_API_KEY"] not in log + str(spans)


def test_a_node_takes_its_file_under_its_variables_and_tells_when_it_is_not_ready():
    settings = Path(os.environ["AENV_ON_NODE"]).with_name("aenv.toml")
    settings.write_text("pool_size = 3\ncache_mb = 77\ndomain = 'from.file'\n")
    with Node(AENV_CONFIG=str(settings), AENV_DOMAIN="from.variable") as node:
        described = node.call("GET", "/node", 200)
        assert (described["pool"]["size"], described["cache"]["limitBytes"]) == (3, 77 * MIB)
        assert described["domain"] == "from.variable"
        node.call("GET", "/ready", 204)
        node.call("POST", "/node/drain", 200, {})
        assert "drain" in node.call("GET", "/ready", 503)["message"]
        node.call("DELETE", "/node/drain", 204)
        node.kill(DAEMON)
        assert DAEMON in node.call("GET", "/ready", 503)["message"]
        node.call("GET", "/health", 204)
        node.start()
        wait_until(lambda: node.request("GET", "/ready")[0] == 204)
