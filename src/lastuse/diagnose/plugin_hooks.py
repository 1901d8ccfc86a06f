"""What the pytest plug-in does once it is switched on."""

from __future__ import annotations

import pickle
from collections.abc import Generator
from contextlib import nullcontext
from typing import Any

import pytest

from lastuse.diagnose.unread.allow import from_project
from lastuse.diagnose.unread.evidence import Evidence
from lastuse.diagnose.unread.report import AuditReport
from lastuse.errors import Error, UsageError
from lastuse.support.units import format_bytes, parse_bytes


class SessionAudit:
    """One audit of all the tests, since an input that any of them reads is not a finding."""

    def __init__(self, config: pytest.Config) -> None:
        self._evidence = Evidence()
        try:
            self._report = AuditReport(from_project(config.rootpath))
        except Error as error:
            raise pytest.UsageError(f"lastuse: {error}") from error

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        """Audit one test."""
        from lastuse.diagnose.unread.block import gathering

        with gathering(self._evidence):
            return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Under pytest-xdist, collect what a worker saw."""
        if evidence := getattr(node, "workeroutput", {}).get("lastuse"):
            self._evidence.merge(pickle.loads(evidence))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Conclude the audit, or hand a worker's evidence to the main process."""
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["lastuse"] = pickle.dumps(self._evidence)
            return
        self._report.conclude(self._evidence)
        if self._report.failures and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Print the findings."""
        failed = bool(self._report.failures)
        terminalreporter.section("lastuse audit failed" if failed else "lastuse audit", red=failed)
        terminalreporter.write_line(str(self._report))


class MarkerChecks:
    """The pytest plug-in that enforces `@pytest.mark.lastuse(leaks=True, peak="64MiB")`."""

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """Run one test under the checks that its marker asks for."""
        if item.get_closest_marker("lastuse") is None:
            return (yield)
        from lastuse.diagnose.peak import measuring_peak
        from lastuse.diagnose.retained.block import leaks

        find_leaks, limit = _settings(item)
        with (
            leaks() if find_leaks else nullcontext() as report,
            nullcontext() if limit is None else measuring_peak() as peak,
        ):
            yield
        faults = [str(report)] if report and report.findings else []
        if peak and limit is not None and peak.bytes > limit:
            faults.append(
                f"lastuse: the peak on {peak.device} was {format_bytes(peak.bytes)}, "
                f"over the limit of {format_bytes(limit)}"
            )
        if faults:
            pytest.fail("\n\n".join(faults), pytrace=False)
        return None


def _settings(item: pytest.Item) -> tuple[bool, int | None]:
    """A test's own marker overrides its class's and its module's, one setting at a time."""
    markers = list(item.iter_markers("lastuse"))
    settings = {name: value for marker in reversed(markers) for name, value in marker.kwargs.items()}
    try:
        if any(marker.args for marker in markers) or not settings or settings.keys() - {"leaks", "peak"}:
            raise UsageError('the marker takes `leaks=True`, `peak="64MiB"`, or both')
        limit = settings.get("peak")
        return bool(settings.get("leaks")), None if limit is None else parse_bytes(limit, "peak")
    except UsageError as error:
        raise pytest.fail.Exception(f"lastuse: {error}", pytrace=False) from None
