"""Lays a port's tensor over a site's values, and sets apart the elements that have no distance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from goldens.numerics.masks import MASKED, MASKED_BY_HAND

MASK_LEVEL = -0.9 * MASKED_BY_HAND
"""A mask's entry is below this, even once a score is added to it."""
_FP16_MOST = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Overlap:
    """Two tensors of one shape. Both are zero at masks, at padded positions and at values that are not finite."""

    own: Tensor
    theirs: Tensor
    compared: Tensor | None = None
    """None means that every element is."""
    broken: int = 0
    """How many elements are a NaN, an infinity or a mask's entry on one side only."""

    @classmethod
    def of(cls, own: Tensor, theirs: Tensor, real: Tensor | None) -> "Overlap":
        """`real` marks the elements that are not padding."""
        theirs = theirs.to(own.dtype)
        if real is None and _is_ordinary(own) and _is_ordinary(theirs):
            return cls(own, theirs)
        masked = _masks_in(own)
        compared = ~masked & own.isfinite() & theirs.isfinite()
        alike = (masked & (theirs < MASK_LEVEL)) | (own == theirs) | (own.isnan() & theirs.isnan())
        broken = ~compared & ~alike
        if real is not None:
            compared, broken = compared & real.view(own.shape), broken & real.view(own.shape)
        return cls(own.where(compared, 0), theirs.where(compared, 0), compared, int(broken.sum()))

    @property
    def distance(self) -> float:
        """The L2 distance over the larger norm. It is infinite if most elements are broken and the rest say nothing."""
        scale = max(_norm(self.own), _norm(self.theirs))
        if not scale:
            return math.inf if self.broken else 0.0
        return _norm(self.own - self.theirs) / scale

    @property
    def correlation(self) -> float:
        """From 0 to 1, whatever its sign."""
        own, theirs = (t.flatten() if self.compared is None else t[self.compared] for t in (self.own, self.theirs))
        own, theirs = own.double() - own.double().mean(), theirs.double() - theirs.double().mean()
        scale = _norm(own) * _norm(theirs)
        return min(abs(float(own @ theirs)) / scale, 1.0) if scale > 0 else 0.0

    def to_go_on_with(self, own: Tensor) -> Tensor:
        """The port's values, with the run's own wherever they are not compared."""
        return self.theirs if self.compared is None else self.theirs.where(self.compared, own)


def _masks_in(tensor: Tensor) -> Tensor:
    """Where a mask was added. One that was written by hand is a round number, far apart from the other values."""
    low, infinite = tensor < MASK_LEVEL, tensor < -MASKED
    if low.all() or (~low & (tensor.abs() > MASKED_BY_HAND / 10)).any():
        return infinite
    sizes = tensor[low & ~infinite].double().neg()
    is_round = ((sizes.log10() - sizes.log10().round()).abs() < 0.005) | ((sizes / _FP16_MOST - 1).abs() < 0.01)
    return low if is_round.all() else infinite


def _is_ordinary(tensor: Tensor) -> bool:
    least, most = map(float, torch.aminmax(tensor))
    return least > MASK_LEVEL and most < math.inf


def _norm(tensor: Tensor) -> float:
    norm = float(torch.linalg.vector_norm(tensor))
    return norm if 1e-15 < norm < 1e15 else float(torch.linalg.vector_norm(tensor.double()))
