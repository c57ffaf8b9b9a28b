"""Moves the gradient elements that are close to zero, to measure what an optimiser makes of their rounding.

Adam and its kin divide an element by its own size. So one that rounding takes across zero moves its weight the other
way by the whole learning rate, and every later step inherits that. It is too rare for a few jittered runs to meet.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from goldens.loops.watch.sketches import unobserved
from goldens.spec.keys import Key
from goldens.spec.loop_keys import Part, StepKey

_REACH = 8
"""How many nudges from zero an element may be. Further out the optimiser is smooth, and jitter has measured it."""


@dataclass(frozen=True)
class Nudge:
    """Moves small elements towards zero and across it, each by its share of the gradient's tolerance."""

    sizes: Mapping[Key, float]
    """Each gradient's tolerance, relative to its norm."""
    alternates: bool
    """Move them away from zero in even steps, since an update also depends on the ratio of two steps' elements."""

    def apply(self, step: int, name: str, gradient: Tensor) -> None:
        size = self.sizes.get(StepKey(step, Part.GRAD, name).key)
        if not size or gradient.layout is not torch.strided or not gradient.is_floating_point():
            return
        with unobserved():
            reach = size * _usual_size(gradient)
            shift = torch.where(gradient.abs() < _REACH * reach, gradient.sign() * reach, 0)
            gradient.add_(shift.to(gradient.dtype), alpha=1 if self.alternates and step % 2 == 0 else -1)


def _usual_size(gradient: Tensor) -> Tensor:
    """Each element's expected size, from its row and its column. A rare token's row is small, and so is its error."""
    squares = gradient.float().square().reshape(len(gradient) if gradient.dim() > 1 else 1, -1)
    if len(squares) == 1 or squares.shape[1] == 1:
        return squares.mean().sqrt()
    expected = squares.mean(1, keepdim=True) * squares.mean(0) / squares.mean()
    return expected.sqrt().view(gradient.shape)
