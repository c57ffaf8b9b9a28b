"""A session is what a run of tests does with each case: check it, record it, or call a function on it.

A generated test method only hands its case to the current session. The work has to happen inside that method, because
decorators such as a mock.patch on the class are in force nowhere else.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import SkipTest

from goldens.base.errors import GoldenError
from goldens.harness.cases.declared import Check, Declared
from goldens.harness.declared_verbs import fails, record_case, run_check
from goldens.judge.checked import ERROR, FAILED, PASSED, SKIPPED, Checked
from goldens.verbs.record import RecordFlags, Recording


class Session:
    """Hands each check to `perform`, and keeps the results."""

    def __init__(self, perform: Callable[[Declared, Check], Checked] = run_check) -> None:
        self._perform = perform
        self.results: list[Checked] = []
        self.error: GoldenError | None = None
        """The last error that kept a check from running."""

    def run(self, declared: Declared, check: Check) -> Checked:
        try:
            checked = self._perform(declared, check)
        except GoldenError as error:
            self.error = error
            checked = Checked(declared.case.name, check.label, ERROR, str(error))
        self.results.append(checked)
        return checked


def printing_timings(declared: Declared, check: Check) -> Checked:
    """`run_check`, for a runner that shows nothing of a test that passes."""
    checked = run_check(declared, check)
    if checked.status == PASSED and checked.result is None:
        print(checked.message)  # It says what was measured, and which limit applied.
    return checked


class RecordingSession(Session):
    """Records each case. A model that does not match its reference fails."""

    def __init__(self, flags: RecordFlags) -> None:
        super().__init__(self._record)
        self.flags = flags
        self.recordings: list[Recording] = []

    def _record(self, declared: Declared, check: Check) -> Checked:
        try:
            recording = record_case(declared, self.flags)
        except SkipTest as reason:
            return Checked(declared.case.name, check.label, SKIPPED, str(reason))
        self.recordings.append(recording)
        return Checked(declared.case.name, check.label, FAILED if fails(recording) else PASSED, str(recording))


# Not a context variable, because a decorator may run the test in another thread.
_sessions: list[Session] = []


def current_session() -> Session | None:
    return _sessions[-1] if _sessions else None


@contextmanager
def in_session(session: Session) -> Iterator[None]:
    _sessions.append(session)
    try:
        yield
    finally:
        _sessions.remove(session)
