"""Judges a candidate's tensor when the truth and the reference's own result are at hand. docs/kernels.md explains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from goldens.judge.compare import Finding
from goldens.judge.steps import KERNEL_FLOOR, RECORDED_MARGIN, SMALL, SMALL_MARGIN, Response, StepFinding
from goldens.judge.tolerances import FP64_MARGIN, MARGIN
from goldens.numerics.row_norms import MASKED, comparable
from goldens.numerics.step_error import NO_ERROR, StepError, largest, step_error
from goldens.spec.keys import GRADIENTS, Key
from goldens.spec.lanes import Lane

_FLOOR_FACTORS = {4: 8, 8: FP64_MARGIN}
"""By a dtype's size. Wide dtypes have no wider accumulator, and their exp() and log() are off by several ulps."""
_HALF_MARGIN = math.sqrt(3)
"""Errors add in squares, so a half-precision kernel may round three times as often as its reference."""
_TWO_ROUNDINGS = 0.3
"""In machine epsilons: what a half-precision kernel may add, on average, to each value that it reads."""
_WORST_ROUNDING = 0.5
"""The same for a small tensor, in which the worst case may happen throughout."""
_CANCELLATION = 64
"""In machine epsilons. An fp32 run loses this much only where large terms cancel."""
_REMARKS = ("", "wrong scale", "worst row")
_PIECE = 16
"""A long row is also judged in pieces of this length, so that one wrong element does not vanish in it."""


def as_real(tensor: Tensor) -> Tensor:
    """A dense tensor of real numbers with the same values, in a dtype that every operation takes."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def root_mean_square(tensor: Tensor) -> float:
    """Of the elements that are finite and are not a mask's."""
    values = as_real(tensor).double()
    return float(values.where(values.abs() < MASKED, 0).norm()) / math.sqrt(max(values.numel(), 1))


@dataclass
class Expectation:
    """What one result should be. Its bound starts as what the reference needs, and other runs may raise it."""

    key: Key
    truth: Tensor
    usual: Tensor
    """What the reference gives in the lane."""
    lane: Lane

    def __post_init__(self) -> None:
        self.dtype = self.usual.dtype.to_real()
        self.truth, self.usual = as_real(self.truth).to(self.usual.device), as_real(self.usual)
        self.exact = not self.usual.is_floating_point()
        self._margin = _HALF_MARGIN if self.lane.half else MARGIN
        self._earned = NO_ERROR
        self._earned_mismatches = 0
        self._absolute = 0.0

    @cached_property
    def usual_error(self) -> StepError:
        return self._error(self.usual)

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
        if self.exact:
            return self._mismatches(self.usual) / self.truth.numel()
        return self.usual_error.distance * torch.finfo(self.dtype).eps

    def judge(self, found: Tensor) -> Finding:
        """Give the error and the bound, relative to the truth. For integers they count elements."""
        found = as_real(found).to(self.usual.device)
        if self.exact:
            allowed = RECORDED_MARGIN * max(self._mismatches(self.usual), self._earned_mismatches)
            return Finding(self.key, self._mismatches(found), allowed, "elements")
        eps = torch.finfo(self.dtype).eps
        floor = KERNEL_FLOOR.times(_FLOOR_FACTORS.get(self.dtype.itemsize, 1))
        if remark := self.non_finite(found):
            return Finding(self.key, math.inf, floor.distance * eps, remark)
        judged = StepFinding(self.key, self._error(found), floor)
        if not judged.ok:  # Most results need nothing measured of the reference.
            usual = self.usual_error.times(self._margin)
            judged = StepFinding(self.key, judged.error, largest(floor, usual, self._earned).times(self._luck))
        if not judged.ok and self._absolute:
            distance = root_mean_square(found.double() - self.truth)
            if distance <= self._absolute * self._luck or not self.truth.any():
                return Finding(self.key, distance, self._absolute * self._luck, "absolute")
        index = judged.measure
        return Finding(self.key, judged.error[index] * eps, judged.allowed[index] * eps, _REMARKS[index])

    def non_finite(self, found: Tensor) -> str:
        """Say which NaNs, infinities or mask entries are wrong, or nothing if none is."""
        found = as_real(found).to(self.usual.device)
        if self.exact or float(self.truth.abs().sum() + found.sum(dtype=torch.float64).abs()) < MASKED:
            return ""
        wrong = self._wrong_non_finite(found)
        if not wrong.any():
            return ""
        nan, infinite = (int((wrong & kind).sum()) for kind in (found.isnan(), found.isinf()))
        return f"{nan} NaN, {infinite} inf" if nan or infinite else f"{int(wrong.sum())} should be NaN, inf or huge"

    def worst_element(self, found: Tensor) -> tuple[list[int], float, float]:
        """The index of the element that is furthest from the truth, its value, and the truth's."""
        found = as_real(found).to(self.usual.device)
        distance = (found.double() - self.truth.double()).abs()
        if not self.exact:
            distance = distance.where(comparable(self.truth, found), 0).masked_fill(
                self._wrong_non_finite(found), 1e308
            )
        flat = int(distance.flatten().argmax())
        index = [flat // math.prod(found.shape[dim + 1 :]) % size for dim, size in enumerate(found.shape)]
        return index, found.flatten()[flat].item(), self.truth.flatten()[flat].item()

    def allow_response(self, up: Tensor | None, down: Tensor | None) -> None:
        """Allow for how far the truth moves when its inputs are disturbed both ways: by an epsilon, in a half lane."""
        moved = self._alike([up, down])
        if self.exact:
            self._earned_mismatches = max([self._earned_mismatches, *map(self._mismatches, moved)])
        elif len(moved) == 2:
            up, down = (tensor - self.truth for tensor in moved)
            response = Response(self._error(self.truth + (up - down) / 2), self._error(self.truth + up + down))
            # A share f of flipped ReLUs gives a distance of sqrt(f), but at most f along the truth.
            along = min(response.flips.distance, response.flips.distance**2 * torch.finfo(self.dtype).eps)
            flips = response.flips._replace(along=along).times(RECORDED_MARGIN)
            share = 1 if not self.lane.half else _WORST_ROUNDING if self._luck > 1 else _TWO_ROUNDINGS
            self._earned = largest(self._earned, response.smooth.times(share), flips)

    def allow_error_of(self, usual: Tensor | None, truth: Tensor | None) -> None:
        """Allow for the reference's error on other inputs, whose truth is given."""
        if len(both := self._alike([usual, truth])) < 2:
            return
        if self.exact:
            self._earned_mismatches = max(self._earned_mismatches, int((both[0] != both[1]).sum()))
        else:
            self._earned = largest(self._earned, self._error(self.truth + (both[0] - both[1])).times(self._margin))

    def allow_cancellation(self, in_fp32: Tensor | None) -> None:
        """If the reference loses many epsilons in fp32, allow as many of the lane's. It may hide that by upcasting."""
        for tensor in self._alike([] if self.exact else [in_fp32]):
            error = self._error(tensor).times(torch.finfo(self.lane.dtype).eps / torch.finfo(torch.float32).eps)
            if error.distance * torch.finfo(self.dtype).eps > _CANCELLATION * torch.finfo(self.lane.dtype).eps:
                self._earned = largest(self._earned, error._replace(along=error.distance).times(self._margin))

    def allow_absolute(self, size: float) -> None:
        """Allow errors with this root mean square, however small the truth is."""
        self._absolute = max(self._absolute, size)

    def _alike(self, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        real = (as_real(tensor).to(self.usual.device) for tensor in tensors if tensor is not None)
        return [tensor for tensor in real if tensor.shape == self.truth.shape]

    @cached_property
    def _luck(self) -> float:
        """A margin for a tensor whose norm rests on few elements, where errors do not average out."""
        squares = self.truth.where(self.truth.abs() < MASKED, 0).double().square()
        shares = squares / squares.sum()
        count = float(1 / shares.square().sum()) if squares.any() else self.truth.numel()
        return min(max(2 * math.sqrt(SMALL / count), 1), SMALL_MARGIN)

    def _mismatches(self, found: Tensor) -> int:
        return int((found != self.truth).sum())

    def _error(self, found: Tensor) -> StepError:
        # The square of fp64's smallest number is zero, which would leave a truth of zeros with no scale.
        unit = torch.float32 if self.dtype is torch.float64 else self.dtype
        truth = self.truth
        error = step_error(truth, found, unit)
        if truth.dim() and truth.shape[-1] > 4 * _PIECE:
            error = error._replace(row=max(error.row, step_error(_in_pieces(truth), _in_pieces(found), unit).row))
        return error.times(torch.finfo(unit).eps / torch.finfo(self.dtype).eps)

    def _wrong_non_finite(self, found: Tensor) -> Tensor:
        truth, usual, found = self.truth.double(), self.usual.double(), found.double()
        excused = ~usual.isfinite() & (truth.abs() < MASKED)  # The reference overflows here too.
        for known in (truth, usual):
            excused |= torch.isclose(found, known, rtol=0.5, atol=0, equal_nan=True)
        if self.key.kind in GRADIENTS:  # Where there is no derivative, each formula has its own answer.
            excused |= ~truth.isfinite()
        return ~comparable(truth, found) & ~excused


def _in_pieces(tensor: Tensor) -> Tensor:
    flat = tensor.flatten()
    return torch.nn.functional.pad(flat, (0, -len(flat) % _PIECE)).view(-1, _PIECE)
