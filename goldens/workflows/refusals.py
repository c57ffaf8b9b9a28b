"""What recording refuses: a golden, or a lane of one, that would protect nothing."""

from typing import NoReturn

from goldens.base.errors import CaseError, Refused
from goldens.base.wording import record_command
from goldens.capture.executors import LOSS
from goldens.judge.compare import compare
from goldens.judge.golden import Golden
from goldens.numerics.summary import Summary
from goldens.spec import keys
from goldens.spec.case import Case, suggestion
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane
from goldens.workflows.observing import Observation


def refuse_useless_truth(case: Case, tensors: dict[Key, Summary]) -> None:
    results = {key: summary for key, summary in tensors.items() if key.kind in keys.RESULTS}
    outputs = [s for key, s in results.items() if key.kind == Kind.OUTPUT and s.size]
    if not outputs:
        raise Refused(f"{case.name}: the model returned no values. Return tensors, or choose them with outputs().")
    with_nan = [key for key, summary in results.items() if summary.non_finite.nan]
    if with_nan and "nan" not in case.allow:
        raise Refused(f"{case.name}: {with_nan[0]} holds NaN. Fix the model or its inputs, or declare allow=['nan'].")
    # A loss can be far from zero when all that the model gave it is zero.
    own = [s for s in outputs if not (case.loss and s is results[Key(Kind.OUTPUT, LOSS)])] or outputs
    if "zeros" not in case.allow and not any(summary.norm or any(summary.non_finite) for summary in own):
        raise Refused(f"{case.name}: every output is zero. Change the inputs or the seed, or declare allow=['zeros'].")
    for pattern in case.widen:
        if not any(keys.matches(pattern, key) for key in results):
            hint = suggestion(pattern, results)
            raise CaseError(f"{case.name}: widen names {pattern!r}, which matches no tensor.{hint}")


def refuse_lane(case: Case, lane: Lane, problem: str, remedy: str = "") -> NoReturn:
    leave_out = "Set autocast=False" if lane.autocast else f"Leave {lane.dtype} out of the case's dtypes"
    raise Refused(f"{case.name}: the {lane.precision} lane {problem}. {leave_out}{remedy}.")


def refuse_overflow(case: Case, golden: Golden, lane: Lane, own: Observation) -> None:
    for key, truth in golden.of_kind(*keys.RESULTS).items():
        found = own.tensors.get(key, truth)
        if found.shape == truth.shape and found.non_finite != truth.non_finite and "overflow" not in case.allow:
            refuse_lane(case, lane, f"overflows or gives NaN in {key}", ", or declare allow=['overflow']")


def refuse_more_than_noise(case: Case, golden: Golden, lane: Lane, own: Observation) -> None:
    """A bug in a kernel that only this lane runs leaves fp64 intact, and would be measured as noise."""
    if lane.precision not in golden.bounds:
        return
    suspects = [found for found in compare(golden, lane, own.tensors, own.ties).findings if found.beyond_rounding]
    if worst := max(suspects, key=lambda found: found.excess, default=None):
        command = record_command(case.name, "--calibrate", lane.device, "--accept-precision")
        raise Refused(
            f"{case.name}: in {lane}, {worst.key} is off by {worst.error:.1e} where {worst.allowed:.1e} is allowed. "
            f"That looks like a bug, not like rounding. See `goldens check`; if it is intended: {command}"
        )


def refuse_blind(case: Case, golden: Golden, lane: Lane) -> None:
    blind, judged = golden.blind_tensors(golden.bounds_for(lane))
    if judged and len(blind) == judged:
        remedy = ", use a smaller model, or keep large values such as float timesteps in fp32 with cast()"
        refuse_lane(case, lane, "is so noisy that zeros would pass for every tensor", remedy)
