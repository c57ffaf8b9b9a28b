"""Tells from an input's values what range they are meant to stay in."""

import enum
from collections.abc import Callable

import torch
from torch import Tensor

from goldens.base.devices import as_fp64
from goldens.numerics.tensors import holds_whole_numbers, is_dense
from goldens.spec.lanes import DTYPES

_SLACK = 16
"""In machine epsilons: how far rounding may leave a row's total from 1."""
_LEAST_SLACK, _MOST_SLACK = 1e-4, 0.03


class Range(enum.Enum):
    ANY = enum.auto()
    POSITIVE = enum.auto()
    """Such as variances and step sizes."""
    NEGATIVE = enum.auto()
    """Such as log decays."""
    UNIT = enum.auto()
    """From 0 to 1, such as probabilities, gates and decays."""
    FIXED = enum.auto()
    """Any other scale would be invalid, as for masks, positions, distributions and unit vectors."""


def range_of(tensor: Tensor) -> Range:
    if tensor.dtype not in DTYPES.values() or not is_dense(tensor) or holds_whole_numbers(tensor):
        return Range.FIXED
    if _normaliser(tensor):
        return Range.FIXED
    least, most = torch.aminmax(tensor[~tensor.isnan()].nan_to_num()) if not tensor.isnan().all() else (0, 0)
    if least >= 0:
        return Range.UNIT if most <= 1 else Range.POSITIVE
    return Range.NEGATIVE if most <= 0 else Range.ANY


def renormalised(part: Tensor, whole: Tensor) -> Tensor:
    """Make a part of some distributions or unit vectors into such again. Other tensors stay as they are."""
    normalise = _normaliser(whole) if whole.dtype in DTYPES.values() else None
    return normalise(as_fp64(part)).to(part.dtype).to(part.device) if normalise else part


def _normaliser(tensor: Tensor) -> Callable[[Tensor], Tensor] | None:
    """What makes probabilities, log probabilities or unit vectors, if the tensor holds one of these."""
    values = as_fp64(tensor)
    slack = min(max(_SLACK * torch.finfo(tensor.dtype).eps, _LEAST_SLACK), _MOST_SLACK)

    def are_ones(totals: Tensor) -> bool:
        return bool(((totals - 1).abs() <= slack).all())

    for dim in (dim for dim in reversed(range(tensor.dim())) if tensor.shape[dim] > 1):
        if are_ones(values.sum(dim)) and values.min() >= 0:
            return lambda part: part / part.sum(dim, keepdim=True)
        if are_ones(values.exp().sum(dim)):
            return lambda part: part.log_softmax(dim)
        if are_ones(values.norm(dim=dim)):
            return lambda part: part / part.norm(dim=dim, keepdim=True)
    return None
