"""A half lane as `model.half()` leaves it, with its non-persistent buffers rounded too.

The lane's own run keeps them wide, as `from_pretrained` does, since a rounded rotary table would hide small faults.
This further run shows that rounding them does not break the model.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from goldens.base.errors import ModelError
from goldens.checking.refusals import refuse_lane
from goldens.judge.blame import owner
from goldens.judge.compare import Finding, compare
from goldens.judge.golden import Golden
from goldens.judge.outcome import AnyOutcome, Verdict
from goldens.run.build.lane_dtypes import Tables, cast_model
from goldens.run.build.subject import Subject
from goldens.run.executors.eager import ForwardOnly
from goldens.run.probes import Probe
from goldens.run.runner import Observation, observe
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane

_NEAR_THE_LIMIT = 2
"""An error of this many tolerances at recording might pass the limit on another machine."""
_REMEDY = "keep it wide with cast(), if that is how the model is deployed"


class _RoundedTables(Probe):
    needs_eager = False
    before_modes = True

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        cast_model(subject.case, subject.lane, subject.module, Tables.ALL)
        yield subject


def _excuse(lane: Lane, what: str) -> str:
    return f"{lane.precision} {what} with rounded tables"


def _findings(case: Case, golden: Golden, lane: Lane) -> list[Finding] | CannotRun:
    run = partial(observe, case, lane, golden.tensors, ForwardOnly(), [_RoundedTables()], draws=golden.draws)
    found = attempt(case, run)
    if isinstance(found, CannotRun):
        return found
    comparison = compare(replace(golden, output_dtypes={}), lane, found.tensors, found.ties, (Kind.OUTPUT,))
    return comparison.findings or [Finding(Key(Kind.OUTPUT), math.inf, 0.0, change) for change in comparison.structure]


def _tables(run: Observation) -> str:
    first, *others = run.facts.wide_tables
    return f"the non-persistent buffer {first}" + (f" and {len(others)} more" if others else "")


def with_rounded_tables(passed: AnyOutcome, case: Case, golden: Golden, run: Observation) -> AnyOutcome:
    """The result of a lane that passed in `run`, once it has also run with its tables rounded."""
    lane = passed.lane
    if not run.facts.wide_tables or _excuse(lane, "run") in golden.excused:
        return passed
    findings = _findings(case, golden, lane)
    if isinstance(findings, CannotRun):
        raise ModelError(
            f"{findings.error}, once model.half() has rounded {_tables(run)}. To avoid that, {_REMEDY}"
        ) from findings.error.__cause__
    only_overflow = _excuse(lane, "accuracy") in golden.excused
    if not any(each.excess == math.inf if only_overflow else each.far_beyond_rounding for each in findings):
        return passed
    note = f"this shows only once model.half() has rounded {_tables(run)}. Compute it in forward(), or {_REMEDY}"
    modules = {name.rpartition(".")[0] for name in run.facts.wide_tables}
    culprit = owner(run.facts.wide_tables, modules)
    return replace(passed, verdict=Verdict.PRECISION, findings=findings, culprit=culprit, notes=[*passed.notes, note])


def table_excuses(case: Case, golden: Golden, lane: Lane, run: Observation) -> dict[str, str]:
    """What a new golden must excuse of the run with rounded tables. Raises Refused if that run overflows."""
    findings = _findings(case, golden, lane) if run.facts.wide_tables else []
    if isinstance(findings, CannotRun):
        return {_excuse(lane, "run"): findings.reason}
    worst = max(findings, key=lambda finding: finding.excess, default=None)
    if worst is None or worst.excess <= _NEAR_THE_LIMIT:
        return {}
    if worst.error < math.inf:
        return {_excuse(lane, "accuracy"): f"rounding {_tables(run)} already puts {worst.key} off by {worst.error:.1e}"}
    if "overflow" not in case.allow:
        problem = f"overflows or gives NaN in {worst.key}, once model.half() has rounded {_tables(run)}"
        refuse_lane(case, lane, problem, f", or {_REMEDY}")
    return {_excuse(lane, "run"): f"rounding {_tables(run)} overflows {worst.key}"}
