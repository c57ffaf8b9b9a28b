"""Ends a run of unittest honestly: a requirement that was skipped fails it, and it says if it compared nothing."""

import atexit
import sys
import unittest
import weakref

from goldens.base.errors import GoldenError
from goldens.harness.requirements import NOTHING_COMPARED, Attempt, Requirements

_attempts: "weakref.WeakKeyDictionary[unittest.TestResult, list[Attempt]]" = weakref.WeakKeyDictionary()


def note_attempt(result: unittest.TestResult, attempt: Attempt) -> None:
    """Count one check towards the end of the run that `result` collects."""
    if result not in _attempts:
        attempts = _attempts[result] = []
        stop = result.stopTestRun

        def stop_test_run() -> None:
            _end(result, attempts)
            stop()

        # unittest has no plugins. Its runner calls this once, after the last test and before it prints the failures.
        result.stopTestRun = stop_test_run  # type: ignore[method-assign]
    _attempts[result].append(attempt)


def _end(result: unittest.TestResult, attempts: list[Attempt]) -> None:
    try:
        unmet = Requirements.read().unmet(attempts)
    except GoldenError as error:
        unmet = [] if any(attempt.failed for attempt in attempts) else [str(error)]
    for sentence in unmet:

        def GOLDENS_REQUIRE(sentence: str = sentence) -> None:
            raise AssertionError(sentence)

        unittest.FunctionTestCase(GOLDENS_REQUIRE).run(result)
    if not any(attempt.compared for attempt in attempts):
        # The runner prints "OK" after this, so the last line has to wait for the exit.
        atexit.register(print, f"goldens: {NOTHING_COMPARED}", file=sys.stderr)
