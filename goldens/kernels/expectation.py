"""Judges one floating result of a candidate, with the truth and the reference's own result at hand."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from goldens.judge.compare import Finding
from goldens.kernels.bound import Bound
from goldens.kernels.tensors import as_real, root_mean_square
from goldens.numerics.row_norms import MASKED, comparable
from goldens.spec.keys import GRADIENTS, Key
from goldens.spec.lanes import Lane

_HUGE = (2.0**6, 2.0**10, 2.0**16)
"""The sizes above which some elements may drown the others, as masks of -100, -1e4 and -1e9 do."""
_FAR_BELOW = 8
_FEWEST_ORDINARY = 8
_RESIDUE = 1e-8
"""Beside huge elements, one of this size may be all that fp64 leaves of a zero."""


class Expectation:
    """What one floating result should be. Elements that others would drown are also judged on their own."""

    def __init__(
        self, key: Key, truth: Tensor, usual: Tensor, lane: Lane, leftovers: Sequence[Tensor] = (), split: bool = True
    ) -> None:
        """`usual` is what the reference gives in the lane.

        `leftovers` are the earlier values of the inputs that it writes to. With `split`, huge elements are set apart.
        """
        self.key, self.dtype = key, usual.dtype.to_real()
        self.truth, self.usual = as_real(truth).to(usual.device), as_real(usual)
        written = _written_elements(self.truth, leftovers)
        ordinary = _ordinary_elements(self.truth, written) if split else None
        parts = [None, *(part for part in (written, ordinary) if part is not None)]
        self.bounds = [Bound(key, self.truth, self.usual, self.dtype, lane, part) for part in parts]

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
        return self.bounds[0].usual_error.distance * torch.finfo(self.dtype).eps

    @property
    def zeros_would_pass(self) -> bool:
        """Whether zeros would pass under the bounds as they now stand, for the whole result or its written part."""
        zeros = torch.zeros_like(self.usual)
        return not self.non_finite(zeros) and self.bounds[-1].judge(zeros).ok

    def judge(self, found: Tensor) -> Finding:
        """Give the error and the bound, relative to the truth."""
        found = self.comparable_form(found)
        if remark := self.non_finite(found):
            return Finding(self.key, math.inf, self.bounds[0].allowed.distance * torch.finfo(self.dtype).eps, remark)
        return max((bound.judge(found) for bound in self.bounds), key=attrgetter("excess"))

    def each_part(self, method: Callable[..., Any], *tensors: Tensor | None) -> list[Any]:
        """Call a method of `Bound` on each part with some other runs' tensors, unless one of those runs has none."""
        alike = [self.comparable_form(tensor) for tensor in tensors if tensor is not None]
        if len(alike) < len(tensors) or any(tensor.shape != self.truth.shape for tensor in alike):
            return []
        return [method(bound, *alike) for bound in self.bounds]

    def allow_absolute(self, size: float) -> None:
        for bound in self.bounds:
            bound.allow_absolute(size)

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
        bound = max(self.bounds, key=lambda bound: bound.judge(found).excess)
        errors = bound.selected((found.double() - self.truth).abs().where(comparable(self.truth, found), 0))
        norm = root_mean_square(bound.truth) * math.sqrt(errors.numel())
        allowed = bound.allowed.distance * torch.finfo(self.dtype).eps * norm
        return errors.masked_fill(self._wrong_non_finite(found), math.inf), allowed

    def _wrong_non_finite(self, found: Tensor) -> Tensor:
        truth, usual, found = self.truth.double(), self.usual.double(), found.double()
        excused = ~usual.isfinite() & (truth.abs() < MASKED)  # The reference overflows here too.
        for known in (truth, usual):
            excused |= torch.isclose(found, known, rtol=0.5, atol=0, equal_nan=True)
        if self.key.kind in GRADIENTS:  # Where there is no derivative, each formula has its own answer.
            excused |= ~truth.isfinite()
        return ~comparable(truth, found) & ~excused


def _written_elements(truth: Tensor, leftovers: Sequence[Tensor]) -> Tensor | None:
    """The new elements, if the result is a buffer in which others still hold what they held before the call."""
    for before in map(as_real, leftovers):
        if before.shape == truth.shape:
            written = (truth != before.to(truth)) & ~truth.isnan()
            if truth[written].any() and not written.all():
                return written
    return None


def _ordinary_elements(truth: Tensor, among: Tensor | None) -> Tensor | None:
    """The elements of ordinary size, if some huge ones hold nearly all of the norm."""
    least, most = torch.aminmax(truth)
    if least > -_HUGE[0] and most < _HUGE[0]:
        return None
    sizes = truth.abs().nan_to_num(0.0, 0.0)
    sizes = sizes.where(sizes < MASKED if among is None else among & (sizes < MASKED), 0)
    limit = next(_limits_of_ordinary(sizes), None)
    if limit is None:
        return None
    return truth.abs() < limit if among is None else among & (truth.abs() < limit)


def _limits_of_ordinary(sizes: Tensor) -> Iterator[float]:
    for limit in _HUGE:
        below = sizes[(sizes < limit) & (sizes > _RESIDUE * limit)]
        # The small elements of a tensor that is large throughout are spread evenly up to the limit. They are small
        # because terms cancel, and so cannot be judged on their own.
        apart = len(below) >= _FEWEST_ORDINARY and below.median() < limit / _FAR_BELOW
        if apart and _FAR_BELOW * below.norm() < sizes.norm():
            yield limit
