"""Stops a recording as soon as it has a tensor that no golden can hold."""

import math
from collections.abc import Mapping

from torch import Tensor

from goldens.base.errors import Refused
from goldens.run.executors.eager import Executor, Forward
from goldens.run.subject.builder import Subject
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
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
