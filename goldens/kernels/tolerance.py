"""Measures how far a floating tensor may be from its truth. docs/methods/tolerances.md lists the parts."""

import math
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from goldens.judge.compare import Finding
from goldens.numerics.masks import MASKED
from goldens.numerics.segment_error import MEASURES, NO_ERROR, SegmentError, largest, segment_error
from goldens.numerics.tensors import root_mean_square
from goldens.spec.keys import Key
from goldens.spec.lanes import Lane
from goldens.tolerance.constants import (
    CANCELLATION,
    HALF_KERNEL_MARGIN,
    KERNEL_FLOOR,
    KERNEL_FLOOR_FACTORS,
    MARGIN,
    MOST_OWN_ROUNDING,
    RECORDED_MARGIN,
    SMALL_MARGIN,
    TWO_ROUNDINGS,
    WORST_ROUNDING,
)
from goldens.tolerance.segments import Margins, Response, SegmentFinding, segment_tolerance

_PIECE = 16
"""A long row is also judged in pieces of this length, so that one wrong element does not vanish in it."""


def _margins(lane: Lane, dtype: torch.dtype) -> Margins:
    floor = KERNEL_FLOOR.times(KERNEL_FLOOR_FACTORS.get(dtype.itemsize, 1))
    margins = Margins(floor, MARGIN, flips=RECORDED_MARGIN, epsilon=torch.finfo(dtype).eps, graded=True)
    if lane.half:
        return replace(margins, recorded=HALF_KERNEL_MARGIN, smooth=TWO_ROUNDINGS, smooth_if_small=WORST_ROUNDING)
    return margins


class Tolerance:
    """The tolerance on some elements of one result. It is what the reference needs, until other runs widen it."""

    def __init__(
        self, key: Key, truth: Tensor, usual: Tensor, dtype: torch.dtype, lane: Lane, where: Tensor | None = None
    ) -> None:
        """`usual` is what the reference gives in the lane, in `dtype`. `where` selects the elements."""
        self.key, self.dtype, self.lane, self._where = key, dtype, lane, where
        self.truth, self._usual = self.selected(truth), usual
        self._margins = _margins(lane, dtype)
        self._nearby_error, self._response, self._absolute = NO_ERROR, Response(), 0.0
        # A half-precision kernel keeps its intermediate values in fp32, where another order costs nothing.
        self._most_own_rounding = 0.0 if lane.half else MOST_OWN_ROUNDING

    def selected(self, tensor: Tensor) -> Tensor:
        return tensor if self._where is None else tensor.where(self._where, 0)

    @cached_property
    def usual_error(self) -> SegmentError:
        return self._error(self._usual)

    @property
    def allowed(self) -> SegmentError:
        """The tolerance as it now stands, in machine epsilons."""
        recorded = largest(self.usual_error, self._nearby_error)
        return segment_tolerance(recorded, None, self._response, self._effective_size, margins=self._margins)

    def judge(self, found: Tensor) -> Finding:
        """Give the error and the tolerance, relative to the truth."""
        judged = SegmentFinding(self.key, self._error(found), self._margins.floor)
        if not judged.ok:  # Most results need nothing measured of the reference.
            judged = SegmentFinding(self.key, judged.error, self.allowed)
        if not judged.ok and self._absolute:
            distance = root_mean_square(self.selected(found).double() - self.truth)
            allowed = self._absolute * self._margins.for_size(self._effective_size)
            if distance <= allowed or not self.truth.any():
                return Finding(self.key, distance, allowed, "absolute")
        index, eps = judged.measure, torch.finfo(self.dtype).eps
        return Finding(self.key, judged.error[index] * eps, judged.allowed[index] * eps, MEASURES[index])

    def allow_response(self, up: Tensor, down: Tensor) -> None:
        """Allow for how far the truth moves when its inputs are disturbed both ways: by an epsilon, in a half lane."""
        response = Response.to(up - self.truth, down - self.truth, self._size_of)
        self._response = self._response.wider(response._replace(jumps=response.flips))

    def allow_error_of(self, usual: Tensor, truth: Tensor) -> None:
        """Allow for the reference's error on other inputs, whose truth is given."""
        self._nearby_error = largest(self._nearby_error, self._size_of(usual - truth))

    def may_be_own_rounding(self, found: Tensor) -> bool:
        """Whether an error is small enough for `allow_own_rounding` to have a chance of explaining it."""
        return self._error(found).distance <= SMALL_MARGIN * self._most_own_rounding

    def allow_own_rounding(self, found: Tensor, nearby: Tensor, nearby_truth: Tensor) -> bool:
        """Allow for the part of the candidate's error that is another on nearby inputs. Wrong math is the same there.

        Gives False, and allows nothing, if that part is more than another order of operations explains.
        """
        scatter = self._size_of((found - self.truth) - (nearby - nearby_truth))
        # It is the difference of two errors, so it is sqrt(2) times one of them.
        if not scatter.distance <= math.sqrt(2) * self._most_own_rounding:
            return False
        self._response = self._response.wider(Response(known=scatter.times(RECORDED_MARGIN)))
        return True

    def expect_cancellation(self, in_fp32: Tensor) -> None:
        """If the reference loses many epsilons in fp32, the candidate's own rounding may be as many of the lane's."""
        lane_eps = torch.finfo(self.lane.dtype).eps
        lost = self._error(in_fp32).distance * lane_eps / torch.finfo(torch.float32).eps
        if lost * torch.finfo(self.dtype).eps > CANCELLATION * lane_eps:
            self._most_own_rounding = SMALL_MARGIN * lost

    def allow_absolute(self, size: float) -> None:
        """Allow errors with this root mean square, however small the truth is."""
        self._absolute = max(self._absolute, size)

    @cached_property
    def _effective_size(self) -> float:
        """How many elements the truth's norm rests on."""
        squares = self.truth.where(self.truth.abs() < MASKED, 0).double().square()
        shares = squares / squares.sum()
        return float(1 / shares.square().sum()) if squares.any() else self.truth.numel()

    def _size_of(self, change: Tensor) -> SegmentError:
        return self._error(self.truth + change)

    def _error(self, found: Tensor) -> SegmentError:
        truth, found = self.truth, self.selected(found)
        error = segment_error(truth, found, self.dtype)
        if truth.dim() and truth.shape[-1] > 4 * _PIECE:
            in_pieces = segment_error(_in_pieces(truth), _in_pieces(found), self.dtype)
            return error._replace(row=max(error.row, in_pieces.row))
        return error


def _in_pieces(tensor: Tensor) -> Tensor:
    flat = tensor.flatten()
    return torch.nn.functional.pad(flat, (0, -len(flat) % _PIECE)).view(-1, _PIECE)
