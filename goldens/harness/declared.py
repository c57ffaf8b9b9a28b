"""A case as a test class declares it: its golden's place and every check that it asks for."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import SkipTest

from goldens.base.errors import CaseError, GoldenError, ImpossibleLane, Unavailable
from goldens.capture.deployed import Backend
from goldens.judge.checked import FAILED, PASSED, SKIPPED, Checked
from goldens.judge.golden import Golden
from goldens.spec.case import Case
from goldens.spec.lanes import Lane, require_device, required
from goldens.timing.cases import TimingResult, check_timing, timed
from goldens.workflows.checking import Result, check_lane, load_golden


@dataclass(frozen=True)
class Check:
    """One test."""

    lane: Lane
    via: str
    """Empty for a plain eager run."""
    run: Callable[[Golden], Result | TimingResult]

    @property
    def label(self) -> str:
        return f"{self.lane} {self.via}".rstrip()

    @property
    def method_suffix(self) -> str:
        return re.sub(r"\W+", "_", f"{self.lane.device} {self.lane.precision} {self.via}".rstrip())


@dataclass(frozen=True)
class Declared:
    case: Case
    path: Path
    checks: list[Check]


def checks_of(case: Case, backends: list[Backend]) -> list[Check]:
    lanes = case.lanes
    checks = [Check(lane, "", partial(check_lane, case, lane=lane)) for lane in lanes]
    if case.compile:
        # fp64 needs the widening mode, and no mode may be active in a compiled run.
        narrow = [lane for lane in lanes if lane.precision != "fp64"]
        checks += [Check(lane, "compiled", partial(check_lane, case, lane=lane, compiled=True)) for lane in narrow]
    deployed = Lane("cpu", "fp32")
    checks += [Check(deployed, b.name, partial(check_lane, case, lane=deployed, backend=b)) for b in backends]
    checks += [
        Check(lane, f"{part} time", partial(check_timing, case, lane=lane, part=part)) for lane, part in timed(case)
    ]
    return checks


def parallel_checks_of(case: Case, parallel: object, owner: type) -> list[Check]:
    """`owner` is the class that declares the case, which other processes import."""
    if not isinstance(parallel, list | tuple) or not all(
        not isinstance(way, type) and hasattr(way, "ranks") and hasattr(way, "check") for way in parallel
    ):
        raise CaseError(f"{case.name}: parallel must be a list such as [goldens.distributed.DDP()].")
    return [
        Check(lane, way.name, partial(way.check, case, lane=lane, owner=owner))
        for way in parallel
        for lane in case.lanes
    ]


def run_check(declared: Declared, check: Check) -> Checked:
    """Raises GoldenError when nothing could be compared and that is no reason to skip."""
    case = declared.case
    ended = partial(Checked, case.name, check.label)
    needed = required()
    # Read first: a missing golden is a failure even in a lane that would skip.
    golden = load_golden(case, declared.path)
    absent = check.lane.device_type
    try:
        require_device(check.lane.device)
        absent = check.via.lower()
        result = check.run(golden)
    except Unavailable as error:
        if absent in needed:
            raise GoldenError(f"{case.name} [{check.label}]: GOLDENS_REQUIRE names {absent}, but {error}") from None
        return ended(SKIPPED, str(error))
    except (ImpossibleLane, SkipTest) as error:
        return ended(SKIPPED, str(error))
    status = {"ok": PASSED, "inconclusive": SKIPPED}.get(result.verdict, FAILED)
    return ended(status, str(result), result if isinstance(result, Result) else None)
