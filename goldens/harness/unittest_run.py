"""Ends a run of unittest honestly: a requirement that was skipped fails it, and it says if it compared nothing."""

import atexit
import os
import sys
import unittest
import weakref
from typing import TYPE_CHECKING

from goldens.base.errors import GoldenError

if TYPE_CHECKING:  # `import goldens` loads this file, and must not wait for torch.
    from goldens.harness.requirements import Attempt

_attempts: "weakref.WeakKeyDictionary[unittest.TestResult, list[Attempt]]" = weakref.WeakKeyDictionary()


def watch_every_run() -> None:
    """Hold a run to GOLDENS_REQUIRE even if none of our tests starts in it, as when every module skips itself."""
    stop = unittest.TextTestResult.stopTestRun

    def stop_test_run(self: unittest.TestResult) -> None:
        if self not in _attempts and os.environ.get("GOLDENS_REQUIRE", "").strip():
            _end(self, [])
        stop(self)

    unittest.TextTestResult.stopTestRun = stop_test_run  # type: ignore[method-assign]


def note_attempt(result: unittest.TestResult, attempt: "Attempt") -> None:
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


def _end(result: unittest.TestResult, attempts: "list[Attempt]") -> None:
    from goldens.harness.requirements import NOTHING_COMPARED, Requirements

    # For a module or a fixture that skips, unittest lists a stand-in of its own making.
    unseen = [test.id() for test, _ in result.skipped if type(test).__module__ in ("unittest.loader", "unittest.suite")]
    try:
        unmet = Requirements.read().unmet(attempts, unseen=[name.rpartition("ModuleSkipped.")[2] for name in unseen])
    except GoldenError as error:
        unmet = [] if any(attempt.failed for attempt in attempts) else [str(error)]
    for sentence in unmet:

        def GOLDENS_REQUIRE(sentence: str = sentence) -> None:
            raise AssertionError(sentence)

        unittest.FunctionTestCase(GOLDENS_REQUIRE).run(result)
    if not any(attempt.compared for attempt in attempts):
        # The runner prints "OK" after this, so the last line has to wait for the exit.
        atexit.register(print, f"goldens: {NOTHING_COMPARED}", file=sys.stderr)
