"""Runs golden tests under pytest: chooses lanes, records, and words failures. pytest_goldens.py loads it."""

import os
import traceback
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from goldens.base.errors import GoldenError
from goldens.base.paths import relative_path
from goldens.base.wording import PytestAdvice, advising
from goldens.harness.cases.classes import CaseClass, LaneTest, info_of, original_of, places_of
from goldens.harness.cases.declared import Check
from goldens.harness.discovery.selection import is_chosen_lane, precision_named
from goldens.harness.pytest.fixture import CheckGolden
from goldens.harness.pytest.names import id_in_project, names_of, program_of
from goldens.harness.pytest.summary import Ending, RunSummary, read_requirements
from goldens.harness.requirements import Attempt, Requirements
from goldens.harness.session import RecordingSession, Session, in_session, printing_timings
from goldens.judge.checked import ERROR, PASSED, SKIPPED, Checked
from goldens.report.causes import cause_of, shared_cause
from goldens.spec.lanes import Lane, device_name, require_device
from goldens.verbs.record import RecordFlags

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_LANE_TEST = pytest.StashKey[LaneTest]()
_SESSION = pytest.StashKey[Session]()
_CHECKER = pytest.StashKey[CheckGolden]()


class Plugin:
    def __init__(self, config: pytest.Config) -> None:
        self.config, option = config, config.option
        try:
            self.devices = [device_name(device) for device in option.goldens_device or ()]
            self.precisions = [precision_named(dtype) for dtype in option.goldens_dtype or ()]
            if option.goldens_calibrate:
                require_device(device_name(option.goldens_calibrate))
            self.summary = RunSummary(config)
        except GoldenError as error:
            raise pytest.UsageError(f"goldens: {error}") from None
        config.pluginmanager.register(self)
        if not hasattr(config, "workerinput"):  # A worker of xdist sends its reports to the controller.
            config.pluginmanager.register(self.summary)

    def adopt(self, item: pytest.Item) -> None:
        """Take on a collected test of a GoldenCase, or one that takes check_golden."""
        info = _class_of(item)
        test = info.tests.get(item.name) if info else None
        if info and (test.generated if test else item.name == "test_is_complete" and info.incomplete):
            # The test's code is the library's, but its place is the user's class.
            place = (info.file, info.line - 1, item.reportinfo()[2])
            item.reportinfo = lambda: place  # type: ignore[method-assign]
            vars(item).pop("location", None)
        if test:
            item.stash[_LANE_TEST] = test
        if test or "_goldens_checker" in getattr(item, "fixturenames", ()):
            item.stash[_SESSION] = self._new_session()

    def checker(self, item: pytest.Item) -> CheckGolden:
        """The value of the check_golden fixture for one test."""
        session = item.stash[_SESSION] = self._new_session()
        item.stash[_CHECKER] = CheckGolden(id_in_project(item), item.path, session, self._advice(item), self._is_chosen)
        return item.stash[_CHECKER]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        tests = {item: item.stash[_LANE_TEST] for item in items if _LANE_TEST in item.stash}
        dropped = {item for item, test in tests.items() if not self._is_chosen(test.check.lane)}
        if self.config.option.goldens_record:
            # One test records a case for all its lanes, so that no two workers of xdist measure the same golden.
            recorders: dict[tuple[Path, str], pytest.Item] = {}
            for item in sorted(tests, key=lambda item: item.get_closest_marker("skip") is not None):
                if item not in dropped and tests[item].generated:
                    declared = tests[item].declared  # With `same_as=`, several cases have one path.
                    recorders.setdefault((declared.path, declared.case.name), item)
            dropped |= {item for item, test in tests.items() if test.generated} - set(recorders.values())
        if dropped:
            self.config.hook.pytest_deselected(items=[item for item in items if item in dropped])
            items[:] = [item for item in items if item not in dropped]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Iterator[None]:
        test = item.stash.get(_LANE_TEST, None)
        if test and test.generated:
            session = item.stash[_SESSION] = self._new_session()
            with in_session(session), advising(self._advice(item)):
                return (yield)
        yield
        if _CHECKER in item.stash and (reason := item.stash[_CHECKER].skip_reason()):
            raise pytest.skip.Exception(reason, _use_item_location=True)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        is_outcome = report.when == "call" or (report.when == "setup" and not report.passed)
        if _SESSION not in item.stash or not is_outcome:
            return report
        session, results = item.stash[_SESSION], self._results(item, report)
        faults = [checked for checked in session.results if checked.is_fault]
        if report.failed and faults and call.excinfo and isinstance(call.excinfo.value, AssertionError):
            _reword(item, report, str(call.excinfo.value), session.error)
        keeps_details = bool(self.config.option.goldens_html)
        Ending(
            attempts=[Attempt.of(check.lane.device, check.via, checked) for check, checked in results],
            checks=[checked if keeps_details else replace(checked, result=None) for _, checked in results],
            recordings=session.recordings if isinstance(session, RecordingSession) else [],
            requirements=self._requirements,
            cause=self._cause(item, faults),
        ).attach_to(report)
        # pytest keeps its items to the end, and an error's frames hold the model.
        session.results.clear()
        session.error = None
        return report

    def _results(self, item: pytest.Item, report: pytest.TestReport) -> list[tuple[Check, Checked]]:
        """A test's checks, and how each ended. A mark or a fixture may have had the last word."""
        if _LANE_TEST not in item.stash:
            results = item.stash[_CHECKER].results if _CHECKER in item.stash else []
        else:
            test, ran = item.stash[_LANE_TEST], item.stash[_SESSION].results
            status = SKIPPED if report.skipped else ERROR if report.failed else PASSED
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            unreached = Checked(test.declared.case.name, test.check.label, status, reason.removeprefix("Skipped: "))
            results = [(test.check, ran[-1] if ran else unreached)]
        if report.skipped and hasattr(report, "wasxfail"):
            return [(check, Checked(each.case, each.label, SKIPPED, "expected failure")) for check, each in results]
        return results

    def _cause(self, item: pytest.Item, faults: list[Checked]) -> str | None:
        """Equal for the tests that fail alike, although their advice may name different tests."""
        if not faults or _LANE_TEST not in item.stash:
            return None
        first = replace(faults[0], message=faults[0].message.replace(item.name, ""))
        return repr(shared_cause(first) or (first.case, cause_of(first)))

    @cached_property
    def _requirements(self) -> Requirements | str:
        return read_requirements()

    def _new_session(self) -> Session:
        option = self.config.option
        if not option.goldens_record:
            return Session(printing_timings)
        flags = ("force", "accept_precision", "calibrate", "timings", "same_numbers")
        return RecordingSession(RecordFlags(**{flag: getattr(option, f"goldens_{flag}") for flag in flags}))

    def _is_chosen(self, lane: Lane) -> bool:
        return is_chosen_lane(lane, self.devices, self.precisions)

    def _advice(self, item: pytest.Item) -> PytestAdvice:
        names, info, path = names_of(item), _class_of(item), item.path
        if place := _place_of_original(item):
            path, names = place[0], [place[1]]
        # A class with variants has other goldens too, so only this test is named. Any test records its whole case.
        elif info and _LANE_TEST in item.stash and len(info.cases) == 1:
            names.pop()
        file = relative_path(path, self.config.invocation_params.dir)
        return PytestAdvice("::".join([file, *names]), program_of(self.config))


def _class_of(item: pytest.Item) -> CaseClass | None:
    return info_of(item.cls) if isinstance(item, pytest.Function) else None


def _place_of_original(item: pytest.Item) -> tuple[Path, str] | None:
    """The file and the name of the class whose golden a test is held to, if that is another class."""
    other = original_of(item.cls) if isinstance(item, pytest.Function) and item.cls else None
    return min(places_of(other), default=None) if other else None


def _reword(item: pytest.Item, report: pytest.TestReport, message: str, error: GoldenError | None) -> None:
    """Show the report once, with the user's own frames and file, and none of unittest's or ours."""
    longrepr: Any = report.longrepr
    if _LANE_TEST in item.stash:
        path, line, name = item.location
        try:
            pytest.fail(f"{message}\n\n{path}:{(line or 0) + 1}: {name}", pytrace=False)
        except pytest.fail.Exception:
            longrepr = report.longrepr = item.repr_failure(pytest.ExceptionInfo.from_current())
        longrepr.reprcrash.path, longrepr.reprcrash.lineno = str(item.reportinfo()[0]), (line or 0) + 1
    if getattr(longrepr, "reprcrash", None):
        longrepr.reprcrash.message = message.partition("\n")[0]  # pytest repeats this in its short summary.
    if error and error.__cause__ and hasattr(longrepr, "addsection"):
        frames = traceback.extract_tb(error.__cause__.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
        lines = [*traceback.format_list(theirs), *traceback.format_exception_only(error.__cause__)]
        longrepr.addsection("what the model raised", "".join(lines).rstrip())
