"""A pytest plugin that adds each test's outcome to the results of the whole run, for xtask to summarize.

xtask/src/results.rs describes the file. The plugin does nothing when pytest is started by hand.
"""

import os
from collections.abc import Sequence

import pytest

# A test with one of these markers is left out of every ordinary run.
MARKER_REASONS = {
    "full": "too heavy for every run; `integration-tests/acceptance/run.sh full` runs these",
    "soak": "too long for every run; `integration-tests/soak.sh` runs these",
}


def record(outcome: str, name: str, detail: str = "") -> None:
    if path := os.environ.get("AENV_TEST_RESULTS"):
        fields = (outcome, os.environ["AENV_TEST_GROUP"], name, detail[:200])
        line = "\t".join(" ".join(field.split()) for field in fields) + "\n"
        with open(path, "ab", buffering=0) as results:
            results.write(line.encode(errors="replace"))


def record_unless_passed(report: pytest.TestReport | pytest.CollectReport) -> None:
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        record("failed", report.nodeid, crash.message if crash else "")
    elif report.skipped and hasattr(report, "wasxfail"):
        record("xfailed", report.nodeid, report.wasxfail)
    elif report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
        record("skipped", report.nodeid, reason.removeprefix("Skipped: "))


def pytest_collectreport(report: pytest.CollectReport) -> None:
    record_unless_passed(report)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.passed and report.when == "call":
        record("passed", report.nodeid)
    record_unless_passed(report)


def pytest_deselected(items: Sequence[pytest.Item]) -> None:
    for item in items:
        reasons = (reason for marker, reason in MARKER_REASONS.items() if item.get_closest_marker(marker))
        record("deselected", item.nodeid, next(reasons, f"not selected by -m '{item.config.option.markexpr}'"))
