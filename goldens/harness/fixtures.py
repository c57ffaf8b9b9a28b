"""Runs a case's tests through unittest itself, so that skips and fixtures mean the same in every command."""

import unittest
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from goldens.base.errors import CaseError, GoldenError
from goldens.harness.cases.classes import tests_of
from goldens.harness.cases.declared import Check, Declared
from goldens.harness.cases.marks import marked_skip
from goldens.harness.discovery.project import Found
from goldens.harness.session import Session, in_session
from goldens.judge.checked import ERROR, FAILED, PASSED, SKIPPED, Checked, Status
from goldens.run.user_code import describe_exception

T = TypeVar("T")
_EXPECTED = "expected failure"
_UNEXPECTED = "a test that is marked expectedFailure passed"


def with_fixtures(found: Found, function: Callable[[Declared], T]) -> T:
    """Call `function` on the case between its set-up and its tear-down. Raises SkipTest if the class skips."""
    name = found.declared.case.name
    test = next((test for test in tests_of(found.owner, found.declared) if test.generated), None)
    if test is None:
        raise CaseError(f"{name}: the class overrides every lane's test, so nothing runs its model(). Leave one.")
    values: list[T] = []

    def call(declared: Declared, check: Check) -> Checked:
        values.append(function(declared))
        return Checked(name, check.label, PASSED, "")

    session, log, instance = Session(call), _Log(name), found.owner(test.name)
    _run(found, [instance], session, log)
    if session.error and not values:
        raise GoldenError(str(session.error))
    status, message = log.outside or log.endings.get(id(instance), (PASSED, ""))
    if status == SKIPPED:
        raise unittest.SkipTest(message)
    if not values or (status != PASSED and not message.endswith(_UNEXPECTED)):
        raise GoldenError(message or f"{name}: a decorator kept {test.name} from running.")
    return values[0]


def run_tests(found: Found, methods: Collection[str], report: Callable[[str, Checked], None]) -> None:
    """Run some of a case's test methods, and report each by name as it ends. A later report replaces an earlier one."""
    name = found.declared.case.name
    labels = {test.name: test.check.label for test in tests_of(found.owner, found.declared)}
    session, results = Session(), dict[str, Checked]()

    def ended(test: unittest.TestCase) -> None:
        method = test._testMethodName
        own = Checked(name, labels[method], PASSED, f"{name} [{labels[method]}]: ok, by the class's own test")
        checked = session.results[-1] if session.results else own
        session.results.clear()
        status, message = log.endings.get(id(test), (checked.status, checked.message))
        # The check's own report stands, and a tear-down that raises must not hide its failure.
        if message == _EXPECTED or not (checked.is_fault or checked.status == status):
            checked = Checked(name, labels[method], status, message)
        results[method] = checked
        report(method, checked)

    log = _Log(name, ended)
    _run(found, [found.owner(method) for method in methods], session, log)
    if log.outside:
        not_run = [method for method in methods if method not in results]
        not_failed = [method for method, checked in results.items() if checked.status != FAILED]
        for method in not_run or not_failed[-1:]:
            report(method, Checked(name, labels[method], *log.outside))


def _run(found: Found, tests: list[unittest.TestCase], session: Session, log: "_Log") -> None:
    if reason := marked_skip(found.owner):  # As under pytest, no fixture runs.
        log.outside = SKIPPED, reason
        return
    with in_session(session):
        unittest.TestSuite(tests).run(log)


class _Log(unittest.TestResult):
    """Keeps the status and message of each test that did not pass."""

    def __init__(self, case: str, ended: Callable[[unittest.TestCase], None] = lambda test: None) -> None:
        super().__init__()
        self.case, self.ended = case, ended
        self.endings: dict[int, tuple[Status, str]] = {}
        self.outside: tuple[Status, str] | None = None
        """How a class's or module's fixture ended, if not well."""
        self.running: unittest.TestCase | None = None

    def _note(self, status: Status, message: str) -> None:
        if self.running is None:
            self.outside = self.outside or (status, message)
        elif self.endings.get(id(self.running), (SKIPPED,))[0] == SKIPPED:  # The first failure stands.
            self.endings[id(self.running)] = status, message

    def startTest(self, test: unittest.TestCase) -> None:
        self.running = test

    def stopTest(self, test: unittest.TestCase) -> None:
        self.running = None
        self.ended(test)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        if self.running is None and isinstance(test, unittest.TestCase):  # Python 3.12.1 omits startTest here.
            self.running = test
        self._note(SKIPPED, reason)

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        error = err[1]
        if type(error).__name__ == "Skipped":  # pytest.skip() and pytest.importorskip()
            self._note(SKIPPED, str(error))
        else:
            source = "its test" if self.running else str(test).partition(" ")[0]
            self._note(ERROR, f"{self.case}: {source} raised {describe_exception(error)}")

    def addFailure(self, test: unittest.TestCase, err: Any) -> None:
        if isinstance(err[1].__context__, GoldenError):  # GoldenCase reports an error in a declaration as a failure.
            self._note(ERROR, str(err[1].__context__))
        else:
            self._note(FAILED, f"{self.case}: {describe_exception(err[1])}")

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is not None:
            self._note(FAILED, f"{self.case}: {describe_exception(err[1])}")

    def addExpectedFailure(self, test: unittest.TestCase, err: Any) -> None:
        self._note(SKIPPED, _EXPECTED)

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        self._note(FAILED, f"{self.case}: {_UNEXPECTED}")
