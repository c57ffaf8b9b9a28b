"""Picks the operation that is to blame for a loss of precision."""

from collections.abc import Callable, Sequence

import torch

from goldens.diagnosis.value_search import Suspect
from goldens.numerics.summary import dtype_name
from goldens.spec.lanes import Lane
from goldens.spec.operations import OperationLoss

_FAR_MORE = 4
"""In machine epsilons. One rounding loses 0.2."""


def lossy_operation(losses: Sequence[OperationLoss], lane: Lane, backward_only: bool) -> Suspect | None:
    """The first operation with the strongest kind of evidence against it. `losses` are those of the blamed module."""
    eps = torch.finfo(lane.dtype).eps
    kinds: dict[str, Callable[[OperationLoss], bool]] = {
        "values overflow in": lambda loss: loss.overflows,
        "bits are dropped by": lambda loss: loss.is_cast and loss.error > eps / 2,
        "far more than one rounding is lost in": lambda loss: loss.error > _FAR_MORE * eps,
        "the fp64 run does not have this": lambda loss: loss.extra > eps / 4,
        "earlier rounding is magnified by": lambda loss: loss.magnified > _FAR_MORE * eps,
    }
    for backward in (True, False) if backward_only else (False,):
        of_pass = [loss for loss in losses if loss.operation.backward == backward]
        for what, applies in kinds.items():
            if guilty := [loss for loss in of_pass if applies(loss)]:
                lines = {loss.operation.lines[:1] for loss in guilty}
                doubt = "later lines of this module look as lossy, so the fault may be on one of them"
                return Suspect(guilty[0].operation, what, doubt if len(lines) > 1 else "", cast_to=_target(guilty[0]))
    return None


def _target(loss: OperationLoss) -> str:
    return dtype_name(loss.dtype) if loss.is_cast else ""
