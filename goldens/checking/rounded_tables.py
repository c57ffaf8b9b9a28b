"""A half lane as `model.half()` leaves it, with its non-persistent buffers rounded too.

The lane's own run keeps them wide, as `from_pretrained` does, since a rounded rotary table would hide small faults.
This further run shows that rounding them does not break the model.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from goldens.base.errors import ModelError
from goldens.base.wording import some_of
from goldens.checking.refusals import refuse_lane
from goldens.judge.blame import owner
from goldens.judge.compare import Finding, compare
from goldens.judge.golden import Golden
from goldens.judge.outcome import AnyOutcome, Verdict
from goldens.run.executors.eager import ForwardOnly
from goldens.run.probes import Probe
from goldens.run.runner import Observation, Runner
from goldens.run.subject.builder import Subject
from goldens.run.subject.lane_dtypes import Tables, cast_model
from goldens.run.user_code import CannotRun
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane
from goldens.tolerance.constants import ROUNDED_TABLE_EXCESS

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


def _findings(run: Runner, golden: Golden, lane: Lane) -> list[Finding] | CannotRun:
    found = run.through(ForwardOnly()).attempt(lane, _RoundedTables())
    if isinstance(found, CannotRun):
        return found
    comparison = compare(replace(golden, output_dtypes={}), lane, found, (Kind.OUTPUT,))
    return comparison.findings or [Finding(Key(Kind.OUTPUT), math.inf, 0.0, change) for change in comparison.structure]


def _tables(found: Observation) -> str:
    return f"the non-persistent buffer {some_of(found.facts.wide_tables, 1)}"


def with_rounded_tables(passed: AnyOutcome, run: Runner, golden: Golden, found: Observation) -> AnyOutcome:
    """The result of a lane that passed in `found`, once it has also run with its tables rounded."""
    lane = passed.lane
    if not found.facts.wide_tables or _excuse(lane, "run") in golden.excused:
        return passed
    findings = _findings(run, golden, lane)
    if isinstance(findings, CannotRun):
        raise ModelError(
            f"{findings.error}, once model.half() has rounded {_tables(found)}. To avoid that, {_REMEDY}"
        ) from findings.error.__cause__
    only_overflow = _excuse(lane, "accuracy") in golden.excused
    if not any(each.excess == math.inf if only_overflow else each.far_beyond_rounding for each in findings):
        return passed
    note = f"this shows only once model.half() has rounded {_tables(found)}. Compute it in forward(), or {_REMEDY}"
    modules = {name.rpartition(".")[0] for name in found.facts.wide_tables}
    culprit = owner(found.facts.wide_tables, modules)
    return replace(passed, verdict=Verdict.PRECISION, findings=findings, culprit=culprit).noting(note)


def table_excuses(run: Runner, golden: Golden, lane: Lane, found: Observation) -> dict[str, str]:
    """What a new golden must excuse of the run with rounded tables. Raises Refused if that run overflows."""
    findings = _findings(run, golden, lane) if found.facts.wide_tables else []
    if isinstance(findings, CannotRun):
        return {_excuse(lane, "run"): findings.reason}
    worst = max(findings, key=lambda finding: finding.excess, default=None)
    if worst is None or worst.excess <= ROUNDED_TABLE_EXCESS:
        return {}
    if worst.error < math.inf:
        return {
            _excuse(lane, "accuracy"): f"rounding {_tables(found)} already puts {worst.key} off by {worst.error:.1e}"
        }
    if "overflow" not in run.case.allow:
        problem = f"overflows or gives NaN in {worst.key}, once model.half() has rounded {_tables(found)}"
        refuse_lane(run.case, lane, problem, f", or {_REMEDY}")
    return {_excuse(lane, "run"): f"rounding {_tables(found)} overflows {worst.key}"}
