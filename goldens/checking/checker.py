"""The way of one check, which is the same for every kind of case."""

from dataclasses import dataclass, replace
from typing import ClassVar

from goldens.base.errors import ImpossibleLane
from goldens.base.progress import showing_progress
from goldens.checking.as_recorded import as_recorded
from goldens.checking.result import Result, passed
from goldens.checking.runnable import require_recorded, skipping_what_autocast_bans
from goldens.judge.golden import Golden
from goldens.judge.outcome import Verdict
from goldens.report.text import older_rules
from goldens.run.executors.eager import EAGER, Executor
from goldens.run.libraries import other_versions
from goldens.run.runner import Runner
from goldens.spec.case import Case
from goldens.spec.lanes import Lane
from goldens.spec.options import BINDING

USUAL_RUNS = 3
"""About how many runs a passing check makes, for its progress bar."""


@dataclass(frozen=True)
class Checker:
    """A case and its golden. Each kind of case has a subclass, which names its runner and gives its verdict."""

    case: Case
    golden: Golden

    runner: ClassVar[type[Runner]]
    always_autocasts: ClassVar[bool] = False
    """Whether every half-precision lane is one of mixed precision."""

    def check(self, lane: Lane, executor: Executor = EAGER) -> Result:
        """Check one lane."""
        case, golden = as_recorded(self.case, self.golden)
        autocasts = lane.autocast or self.always_autocasts
        with showing_progress(case.name, USUAL_RUNS), skipping_what_autocast_bans(case, golden, lane, autocasts):
            checker = type(self)(case, golden)
            if (result := checker.precheck(lane, executor.name)) is None:
                result = checker.verdict(self.runner.of(case, golden, executor), lane)
        if not result.ok:
            return replace(result, libraries=other_versions(golden.libraries))
        return result.noting(*older_rules(case.recorded_as.name, golden)) if executor.eager else result

    def precheck(self, lane: Lane, via: str = "") -> Result | None:
        """Raise if the golden cannot judge this lane. Give a "setup" result if the case has other options than it."""
        case, golden = as_recorded(self.case, self.golden)
        if case.same_as and (reason := golden.why_impossible(lane)):
            raise ImpossibleLane(
                f"{case.name} is held to {case.same_as.name}, which has no {lane.precision} lane: {reason}"
            )
        require_recorded(self.runner.of(case.recorded_as, golden), golden, lane)
        was, now = vars(golden.options), vars(case.stored_options)
        changes = [f"option {name} was {was[name]!r}, now {now[name]!r}" for name in BINDING if was[name] != now[name]]
        return replace(passed(case, golden, lane, via), verdict=Verdict.SETUP, changes=changes) if changes else None

    def verdict(self, run: Runner, lane: Lane) -> Result:
        """Run a lane that has passed `precheck`, and judge it. The case and the golden come from `as_recorded`."""
        raise NotImplementedError
