"""Ends a run of pytest: what was recorded, the HTML page, GOLDENS_REQUIRE, and whether anything was compared."""

import base64
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import SkipTest

import pytest

from goldens.base.errors import GoldenError
from goldens.harness.report_files import discard_report, write_report
from goldens.harness.requirements import NOTHING_COMPARED, Attempt, Requirements
from goldens.harness.summary import recording_lines
from goldens.judge.checked import ERROR, SKIPPED, Checked
from goldens.report.html import render_html
from goldens.verbs.record import Recording


@dataclass(frozen=True)
class Ending:
    """How one golden test ended. It travels as text on the test's report, which xdist sends to its controller."""

    attempts: list[Attempt]
    checks: list[Checked]
    recordings: list[Recording]
    requirements: Requirements | str
    """Or the error, if GOLDENS_REQUIRE could not be read."""
    cause: str | None
    """Equal for the tests of one case that failed alike."""

    def attach_to(self, report: Any) -> None:
        report.goldens = base64.b64encode(pickle.dumps(self)).decode("ascii")

    @staticmethod
    def of(report: Any) -> "Ending":
        return pickle.loads(base64.b64decode(report.goldens))


def read_requirements() -> Requirements | str:
    """GOLDENS_REQUIRE, or the error if it cannot be read."""
    try:
        return Requirements.read()
    except GoldenError as error:
        return str(error)


class RunSummary:
    def __init__(self, config: pytest.Config) -> None:
        self.config, option = config, config.option
        self.runs_tests = not (option.collectonly or option.help or option.showfixtures or option.setuponly)
        self.html = option.goldens_html and self.runs_tests and str(config.invocation_params.dir / option.goldens_html)
        self.endings: dict[str, Ending] = {}
        self.complaints: list[str] = []
        self.unseen: list[str] = []
        """The modules that skipped themselves."""
        self.finished = False
        if self.html:
            discard_report(self.html)

    def add(self, report: pytest.TestReport) -> None:
        self.endings[report.nodeid] = Ending.of(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self.unseen.append(report.nodeid or "a module")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self.runs_tests:
            return
        self.finished = True
        self.complaints = self._unmet()
        checks = [*self._checks(), *(Checked("GOLDENS_REQUIRE", "run", ERROR, line) for line in self.complaints)]
        if session.exitstatus != pytest.ExitCode.OK and not any(each.is_fault for each in checks):
            message = f"pytest exited with status {int(session.exitstatus)}, so some golden tests may not have run"
            checks.append(Checked("pytest", "run", ERROR, message))
        if self.html:
            try:
                write_report(self.html, render_html(checks))
            except GoldenError as error:
                self.complaints.append(str(error))
        if self.complaints and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Iterator[None]:
        self._shorten_repeats(terminalreporter.stats.get("failed", []))
        yield
        if self.finished and self.config.option.goldens_record:
            terminalreporter.section("goldens")
            terminalreporter.write_line("\n".join(recording_lines(self._recordings())))

    def pytest_unconfigure(self) -> None:
        """These lines come after pytest's own last line, which may look well when the run was not."""
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        if not (terminal and self.finished):
            return
        if self.config.option.goldens_record:
            idle = not any(ending.recordings for ending in self.endings.values())
            last = ["nothing was recorded"] * idle
        else:
            last = [NOTHING_COMPARED] * (not any(attempt.compared for attempt in self._attempts()))
        for line in self.complaints + last:
            terminal.write_line(f"goldens: {line}", red=line in self.complaints, yellow=line in last)

    def _checks(self) -> list[Checked]:
        return [checked for _, ending in sorted(self.endings.items()) for checked in ending.checks]

    def _attempts(self) -> list[Attempt]:
        return [attempt for ending in self.endings.values() for attempt in ending.attempts]

    def _unmet(self) -> list[str]:
        requirements = next((ending.requirements for ending in self.endings.values()), None) or read_requirements()
        if isinstance(requirements, str):
            return [requirements]
        if self.config.option.goldens_record:
            return []
        # The lanes of a function that was skipped are unknown, so it may have held the required device.
        unknown_lanes = any(not ending.attempts for ending in self.endings.values())
        return requirements.unmet(self._attempts(), unknown_lanes, self.unseen)

    def _recordings(self) -> dict[str, Recording | SkipTest | GoldenError]:
        endings: dict[str, Recording | SkipTest | GoldenError] = {}
        for checked in self._checks():
            if checked.status == SKIPPED:
                endings.setdefault(checked.case, SkipTest(checked.message))
            elif checked.status == ERROR:  # pytest has shown the whole error above.
                endings[checked.case] = GoldenError("could not be recorded; see above")
        endings |= {each.case: each for ending in self.endings.values() for each in ending.recordings}
        return dict(sorted(endings.items()))

    def _shorten_repeats(self, failures: list[Any]) -> None:
        """Lanes that fail alike show their report once. Files such as JUnit's have taken their copies by now."""
        shown: dict[str, str] = {}
        for report in failures:
            ending = self.endings.get(report.nodeid) if hasattr(report, "goldens") else None
            if (
                ending
                and ending.cause
                and (first := shown.setdefault(ending.cause, report.head_line)) != report.head_line
            ):
                path, line, _ = report.location
                report.longrepr = f"{path}:{line + 1}: the same as in {first}"
