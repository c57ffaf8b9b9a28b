"""Judges one floating result of a candidate, with the truth and the reference's own result at hand."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from goldens.judge.compare import Finding
from goldens.kernels.parts import ORDINARY, Given, drowned_parts
from goldens.kernels.tolerance import Tolerance
from goldens.numerics.masks import MASKED
from goldens.numerics.row_norms import comparable
from goldens.numerics.tensors import as_real, root_mean_square
from goldens.spec.keys import GRADIENTS, Key
from goldens.spec.lanes import Lane


class Expectation:
    """What one floating result should be. Elements that others would drown are also judged on their own."""

    def __init__(self, key: Key, truth: Tensor, usual: Tensor, lane: Lane, given: Given = ORDINARY) -> None:
        """`usual` is what the reference gives in the lane."""
        self.key, self.dtype = key, usual.dtype.to_real()
        self.usual = as_real(usual)
        self.truth = self.comparable_form(truth)
        parts = [None, *drowned_parts(self.truth, self.usual, self.dtype, given)]
        self.tolerances = [Tolerance(key, self.truth, self.usual, self.dtype, lane, part) for part in parts]

    @property
    def reference_breaks(self) -> bool:
        """Whether the reference gives a NaN, or an infinity that the truth does not have."""
        return bool((self.usual.isnan() | (self.usual.isinf() & (self.truth.double().abs() < MASKED))).any())

    @property
    def all_nan(self) -> bool:
        """Whether every element is NaN in the truth or in the reference's own result."""
        first = (0,) * self.truth.dim()
        starts_so = math.isnan(self.truth[first].item()) or math.isnan(self.usual[first].item())
        return starts_so and bool((self.truth.isnan() | self.usual.isnan()).all())

    @property
    def noise(self) -> float:
        """The reference's own error, relative to the truth."""
        return self.tolerances[0].usual_error.distance * torch.finfo(self.dtype).eps

    @property
    def zeros_would_pass(self) -> bool:
        """Whether zeros would pass under the tolerances as they now stand, even in the part that nothing drowns."""
        zeros = torch.zeros_like(self.usual)
        return not self.non_finite(zeros) and self.tolerances[-1].judge(zeros).ok

    def judge(self, found: Tensor) -> Finding:
        """Give the error and the tolerance, relative to the truth."""
        found = self.comparable_form(found)
        if remark := self.non_finite(found):
            return Finding(
                self.key, math.inf, self.tolerances[0].allowed.distance * torch.finfo(self.dtype).eps, remark
            )
        return max((tolerance.judge(found) for tolerance in self.tolerances), key=attrgetter("excess"))

    def each_part(self, method: Callable[..., Any], *tensors: Tensor | None) -> list[Any]:
        """Call a method of `Tolerance` on each part with some other runs' tensors, unless one of them has none."""
        alike = [self.comparable_form(tensor) for tensor in tensors if tensor is not None]
        if len(alike) < len(tensors) or any(tensor.shape != self.truth.shape for tensor in alike):
            return []
        return [method(tolerance, *alike) for tolerance in self.tolerances]

    def allow_absolute(self, size: float) -> None:
        for tolerance in self.tolerances:
            tolerance.allow_absolute(size)

    def comparable_form(self, found: Tensor) -> Tensor:
        return as_real(found).to(self.usual.device)

    def non_finite(self, found: Tensor) -> str | None:
        """Say which NaNs, infinities or mask entries are wrong, if any is."""
        found = self.comparable_form(found)
        if float(self.truth.abs().sum() + found.sum(dtype=torch.float64).abs()) < MASKED:
            return None
        wrong = self._wrong_non_finite(found)
        if not wrong.any():
            return None
        nan, infinite = (int((wrong & kind).sum()) for kind in (found.isnan(), found.isinf()))
        return f"{nan} NaN, {infinite} inf" if nan or infinite else f"{int(wrong.sum())} should be NaN, inf or huge"

    def errors(self, found: Tensor) -> tuple[Tensor, float]:
        """The size of each element's error in the part that fails most, and the norm that they may have together."""
        found = self.comparable_form(found)
        tolerance = max(self.tolerances, key=lambda tolerance: tolerance.judge(found).excess)
        errors = tolerance.selected((found.double() - self.truth).abs().where(comparable(self.truth, found), 0))
        norm = root_mean_square(tolerance.truth) * math.sqrt(errors.numel())
        allowed = tolerance.allowed.distance * torch.finfo(self.dtype).eps * norm
        return errors.masked_fill(self._wrong_non_finite(found), math.inf), allowed

    def _wrong_non_finite(self, found: Tensor) -> Tensor:
        truth, usual, found = self.truth.double(), self.usual.double(), found.double()
        excused = ~usual.isfinite() & (truth.abs() < MASKED)  # The reference overflows here too.
        for known in (truth, usual):
            excused |= torch.isclose(found, known, rtol=0.5, atol=0, equal_nan=True)
        if self.key.kind in GRADIENTS:  # Where there is no derivative, each formula has its own answer.
            excused |= ~truth.isfinite()
        return ~comparable(truth, found) & ~excused
