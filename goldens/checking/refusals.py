"""What recording refuses: a golden, or a lane of one, that would protect nothing."""

import math
from collections.abc import Iterable, Mapping
from typing import NoReturn

from torch import Tensor

from goldens.base.errors import CaseError, Refused
from goldens.judge.compare import Finding
from goldens.judge.golden import Golden
from goldens.run.build.subject import Subject
from goldens.run.executors.eager import LOSS, Executor, Forward
from goldens.run.runner import Observation
from goldens.spec import keys
from goldens.spec.case import Case, suggestion
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane
from goldens.store import limits


class WithinLimits(Executor):
    """An eager run that stops as soon as it has a tensor that no golden can hold."""

    def prepared(self, subject: Subject) -> Subject:
        _refuse_over_limits(subject.case, subject.setup)
        return subject

    def forward(self, subject: Subject) -> Forward:
        forward = super().forward(subject)
        _refuse_over_limits(subject.case, {Key(Kind.OUTPUT, name): value for name, value in forward.outputs.items()})
        return forward

    def results(self, subject: Subject, outputs: Mapping[str, Tensor | None]) -> dict[Key, Tensor | None]:
        results = super().results(subject, outputs)
        _refuse_over_limits(subject.case, subject.setup | results)
        sizes = {key: 8 * tensor.numel() for key, tensor in results.items() if tensor is not None}
        budget = subject.case.budget
        if min(sum(sizes.values()), math.inf if budget is None else budget) > limits.MAX_FILE_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            raise Refused(
                f"{subject.case.name}: a golden holds at most {limits.MAX_FILE_BYTES:,} bytes, and {largest} alone "
                f"takes {sizes[largest]:,}. Lower the case's budget, so that large tensors are sketched."
            )
        return results


def _refuse_over_limits(case: Case, tensors: Mapping[Key, Tensor | None]) -> None:
    if len(tensors) > limits.MAX_TENSORS:
        raise Refused(
            f"{case.name}: a golden holds at most {limits.MAX_TENSORS:,} tensors, and this case has {len(tensors):,}, "
            f"up to {list(tensors)[-1]}. Stack small outputs into one tensor, or choose fewer with outputs()."
        )
    for key, tensor in tensors.items():
        if tensor is not None and tensor.dim() > limits.MAX_DIMENSIONS:
            raise Refused(
                f"{case.name}: {key} has {tensor.dim()} dimensions, and a golden holds at most "
                f"{limits.MAX_DIMENSIONS}. Flatten it; for an output, do that in outputs()."
            )


def unopened_outputs(case: Case, run: Observation) -> list[str]:
    """A remark for each output that cannot be opened. Raises if all else that the model gave is counts and names."""
    opaque = {key: kind for key, kind in run.facts.opaque.items() if key.kind == Kind.OUTPUT}
    results = [(key, s) for key, s in run.tensors.items() if key.kind in (Kind.OUTPUT, *keys.GRADIENTS) and s.size]
    if opaque and not any(key.kind != Kind.OUTPUT or (s.size > 1 and s.dtype != "uint8") for key, s in results):
        key, kind = next(iter(opaque.items()))
        raise Refused(
            f"{case.name}: {key} is a {kind}, which cannot be opened, and the model returns no other tensor of values. "
            "So a test would pass whatever it computed. Return its tensors from outputs()."
        )
    return [f"{key} ({kind}) cannot be opened, so it is not checked" for key, kind in opaque.items()]


def refuse_useless_truth(case: Case, run: Observation) -> None:
    unopened_outputs(case, run)
    results = {key: summary for key, summary in run.tensors.items() if key.kind in keys.RESULTS}
    outputs = [s for key, s in results.items() if key.kind == Kind.OUTPUT and s.size]
    if not outputs:
        raise Refused(f"{case.name}: the model returned no values. Return tensors, or choose them with outputs().")
    with_nan = [key for key, summary in results.items() if summary.non_finite.nan]
    if with_nan and "nan" not in case.allow:
        raise Refused(
            f"{case.name}: {with_nan[0]} holds NaN. Fix the model or its inputs, or declare allow=['nan']. "
            "Reading memory from torch.empty gives NaN too."
        )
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


def refuse_miscompiled(case: Case, lane: Lane, findings: Iterable[Finding]) -> None:
    """A fault in compiled code leaves the eager truth intact, and would be measured as noise.

    `findings` hold the run as written to the tolerances of eager code.
    """
    for wrong in findings:
        if wrong.far_beyond_rounding:
            raise Refused(
                f"{case.name}: in {lane}, compiled code puts {wrong.key} off by {wrong.error:.1e}, "
                f"where eager code needs at most {wrong.allowed:.1e}. Fix that, or do not compile it."
            )


def refuse_overflow(case: Case, golden: Golden, lane: Lane, own: Observation) -> None:
    for key, truth in golden.of_kind(*keys.RESULTS).items():
        found = own.tensors.get(key, truth)
        if found.shape == truth.shape and found.non_finite != truth.non_finite and "overflow" not in case.allow:
            refuse_lane(case, lane, f"overflows or gives NaN in {key}", ", or declare allow=['overflow']")


def refuse_blind(case: Case, golden: Golden, lane: Lane) -> None:
    blind, judged = golden.blind_tensors(golden.column_for(lane))
    if judged and len(blind) == judged:
        remedy = ", use a smaller model, or keep large values such as float timesteps in fp32 with cast()"
        refuse_lane(case, lane, "is so noisy that zeros would pass for every tensor", remedy)
