"""Runs a case's tests through unittest itself, so that skips and fixtures mean the same in every command."""

import unittest
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from goldens.base.errors import CaseError, GoldenError
from goldens.capture.user_code import describe_exception
from goldens.harness.declared import Check, Declared, run_check
from goldens.harness.discovery import Found
from goldens.harness.golden_case import tests_of, with_action
from goldens.judge.checked import ERROR, FAILED, PASSED, SKIPPED, Checked

T = TypeVar("T")
_UNEXPECTED = "a test that is marked expectedFailure passed"


def with_fixtures(found: Found, action: Callable[[Declared], T]) -> T:
    """Call `action` between the case's set-up and tear-down. Raises SkipTest if the class skips."""
    name = found.declared.case.name
    test = next((test for test, generated in tests_of(found.owner, found.declared).items() if generated), None)
    if test is None:
        raise CaseError(f"{name}: the class overrides every lane's test, so nothing runs its model(). Leave one.")
    values: list[T] = []
    instance = with_action(found.owner, test, lambda declared, _: values.append(action(declared)))
    log = _Log(name)
    unittest.TestSuite([instance]).run(log)
    status, message = log.outside or log.endings.get(id(instance), (PASSED, ""))
    if status == SKIPPED:
        raise unittest.SkipTest(message)
    if not values or (status != PASSED and not message.endswith(_UNEXPECTED)):
        raise GoldenError(message or f"{name}: a decorator kept {test} from running.")
    return values[0]


def run_checks(found: Found, indices: Collection[int], report: Callable[[int, Checked], None]) -> None:
    """Run some of a case's checks, each as its own test, and report each as it ends. A later report wins."""
    name, checks = found.declared.case.name, found.declared.checks
    tests = list(tests_of(found.owner, found.declared))
    results: dict[str, Checked] = {}
    pending = list(indices)

    def run(declared: Declared, check: Check) -> None:
        results[check.label] = run_check(declared, check)

    def ended(test: unittest.TestCase) -> None:
        index = pending.pop(0)
        label = checks[index].label
        checked = results.get(label, Checked(name, label, PASSED, f"{name} [{label}]: ok, by the class's own test"))
        # A tear-down that raises must not hide a failed check.
        if id(test) in log.endings and checked.status != FAILED:
            checked = Checked(name, label, *log.endings[id(test)])
        elif checked.status == FAILED and getattr(test, "__unittest_expecting_failure__", False):
            checked = Checked(name, label, SKIPPED, "expected failure")
        results[label] = checked
        report(index, checked)

    log = _Log(name, ended)
    instances = [with_action(found.owner, tests[index], run) for index in indices]
    unittest.TestSuite(instances).run(log)
    if log.outside:
        standing = [index for index in indices if index in pending or results[checks[index].label].status != FAILED]
        for index in pending or standing[-1:]:
            report(index, Checked(name, checks[index].label, *log.outside))


class _Log(unittest.TestResult):
    """Keeps the status and message of each test that did not pass."""

    def __init__(self, case: str, ended: Callable[[unittest.TestCase], None] = lambda test: None) -> None:
        super().__init__()
        self.case, self.ended = case, ended
        self.endings: dict[int, tuple[str, str]] = {}
        self.outside: tuple[str, str] | None = None
        """How a class's or module's fixture ended, if not well."""
        self.running: unittest.TestCase | None = None

    def _note(self, status: str, message: str) -> None:
        if self.running is None:
            self.outside = self.outside or (status, message)
        else:
            self.endings.setdefault(id(self.running), (status, message))

    def startTest(self, test: unittest.TestCase) -> None:
        self.running = test

    def stopTest(self, test: unittest.TestCase) -> None:
        self.running = None
        self.ended(test)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self.running = test if isinstance(test, unittest.TestCase) else None  # Python 3.12.1 omits startTest here.
        self._note(SKIPPED, reason)

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        error = err[1]
        if type(error).__name__ == "Skipped":  # pytest.skip() and pytest.importorskip()
            self._note(SKIPPED, str(error))
        else:
            source = "its test" if self.running else str(test).partition(" ")[0]
            self._note(ERROR, f"{self.case}: {source} raised {describe_exception(error)}")

    def addFailure(self, test: unittest.TestCase, err: Any) -> None:
        if isinstance(err[1].__context__, GoldenError):  # The adapter words these as failures.
            self._note(ERROR, str(err[1].__context__))
        else:
            self._note(FAILED, f"{self.case}: {describe_exception(err[1])}")

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is not None:
            self._note(FAILED, f"{self.case}: {describe_exception(err[1])}")

    def addExpectedFailure(self, test: unittest.TestCase, err: Any) -> None:
        self._note(SKIPPED, "expected failure")

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        self._note(FAILED, f"{self.case}: {_UNEXPECTED}")
