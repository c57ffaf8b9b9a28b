"""Checks and records one declared case. Every test runner and command ends up in these two functions."""

import os
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from unittest import SkipTest

from goldens.base.errors import GoldenError, ImpossibleLane, Unavailable
from goldens.base.wording import printable
from goldens.checking.result import Result
from goldens.harness.cases.declared import Check, Declared
from goldens.harness.requirements import device_words, required_words, way_words
from goldens.judge.checked import FAILED, PASSED, SKIPPED, Checked
from goldens.spec.lanes import require_device
from goldens.verbs.check import load_golden
from goldens.verbs.record import NOT_ACCEPTED, RecordFlags, Recording, record


def run_check(declared: Declared, check: Check) -> Checked:
    """Run one check. Raises GoldenError when nothing could be compared and that is no reason to skip."""
    case = declared.case
    ended = partial(Checked, case.name, check.label)
    required = required_words([check.via])
    # Read first: a missing golden is a failure even in a lane that would skip.
    golden = load_golden(case, declared.path) if check.needs_golden else None
    absent = device_words(check.lane.device)
    try:
        require_device(check.lane.device)
        absent = way_words(check.via)
        result = check.run(golden)
    except Unavailable as error:
        if named := absent & required:
            raise GoldenError(f"{case.name} [{check.label}]: GOLDENS_REQUIRE names {min(named)}, but {error}") from None
        return ended(SKIPPED, str(error))
    except (ImpossibleLane, SkipTest) as error:
        return ended(SKIPPED, str(error))
    status = {"ok": PASSED, "inconclusive": SKIPPED}.get(result.verdict, FAILED)
    return ended(status, str(result), result if isinstance(result, Result) else None)


def record_case(declared: Declared, flags: RecordFlags) -> Recording:
    """Record a case's golden if it is missing or out of date. Raises SkipTest if this machine lacks its device."""
    required = required_words(check.via for check in declared.checks)
    try:
        recording = record(declared.case, declared.path, **asdict(flags))
    except Unavailable as error:
        # Its tests would skip too, unless the golden is missing or the device is required.
        needed = any(device_words(check.lane.device) & required for check in declared.checks)
        if needed or flags.calibrate or not declared.path.exists():
            raise GoldenError(f"{declared.case.name} cannot be recorded on this machine: {error}") from None
        raise SkipTest(str(error)) from None
    if recording.status in ("unchanged", NOT_ACCEPTED):
        return recording
    wrote = f"{'would write' if flags.dry_run else 'wrote'} {short_path(declared.path)}"
    return replace(recording, details=[*recording.details, wrote])


def fails(recording: Recording) -> bool:
    """Whether the case's checks will still fail after it."""
    return recording.failing or recording.status == NOT_ACCEPTED


def short_path(path: Path) -> str:
    """A path to print: relative to the working directory, if it is under it."""
    here = Path(os.getcwd()).resolve()
    return printable(str(path.relative_to(here) if path.is_relative_to(here) else path))
