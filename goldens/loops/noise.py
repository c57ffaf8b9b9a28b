"""Turns the errors of a loop's calibration runs into tolerances. docs/methods/tolerances.md gives the reasons."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from goldens.numerics.summary import UNBOUNDED, Gap, Summary
from goldens.spec.keys import Key
from goldens.spec.lanes import FP64, Lane
from goldens.spec.loop_keys import Part, StepKey, step_key
from goldens.tolerance.results import FP64_MARGIN, MARGIN, NOISE_MARGIN, SMALL, WRONG_SCALE

_OF_WEIGHTS = (Part.UPDATE, Part.MOVED, Part.PRESET, Part.AVERAGE)
"""Differences of weights, which are no more exact than the weights themselves."""
_NEVER_HALF = (Part.FIRST_INPUT, Part.COPY, Part.INPUT, Part.SETTING, *_OF_WEIGHTS)
"""What mixed precision keeps in fp32."""
NUDGED_SHARE = 0.5
"""How much of a nudged run's error counts. The nudge has the margin in it already, but its flips may cancel."""


def loop_bounds(
    truth: Mapping[Key, Summary],
    errors: Mapping[Key, Sequence[Gap]],
    lane: Lane,
    weight_norms: Mapping[str, float],
    noise: Mapping[Key, Gap] | None,
) -> dict[Key, Gap]:
    """The tolerance of each key of a loop. `noise` holds the bounds of the truth's lane, or None in that lane."""
    margin = FP64_MARGIN if lane.precision == FP64 else MARGIN
    wide_ulp = torch.finfo(torch.float64 if lane.precision == FP64 else torch.float32).eps
    worst = {key: max(error.distance for error in errors[key]) for key in truth}
    peers = _Peers(truth, worst)
    bounds = {}
    for key, summary in truth.items():
        _, part, name = step_key(key)
        if worst[key] == math.inf:
            bounds[key] = UNBOUNDED
            continue
        half_ulp = (wide_ulp if part in _NEVER_HALF else torch.finfo(lane.dtype).eps) / 2
        error = max(worst[key], peers.in_nearby_steps(key), half_ulp * summary.norm)
        if part == Part.SETTING:  # A schedule that ends at zero gets there only up to rounding.
            error = max(error, 4 * wide_ulp * peers.largest_norm[part, name])
        elif part == Part.AVERAGE:  # It is rounded again at each step.
            error = max(error, wide_ulp * math.hypot(*weight_norms.values()) * math.sqrt(step_key(key).step + 1))
        elif part in _OF_WEIGHTS:
            error = max(error, wide_ulp * weight_norms.get(name, 0.0))
        if part in (Part.GRAD, Part.UPDATE):
            error = max(error, peers.usual_error(key))
            gradient = StepKey(step_key(key).step, Part.GRAD, name).key
            if truth[gradient].norm <= (noise[gradient].distance if noise else 4 * worst[gradient]):
                # The gradient is mathematically zero, so it is all rounding, which kernels do differently.
                error = max(NOISE_MARGIN * worst[key], error, half_ulp * peers.usual_norm(key))
        if part == Part.GRAD and lane.half and summary.size < SMALL:
            # Micro-batches' gradients are rounded one by one, and so few elements may cancel in their sum.
            error = max(error, half_ulp * peers.largest_norm[part, name])
        if part == Part.UPDATE and lane.half:
            # Adam moves an element by about the learning rate, in the direction of its gradient's sign. Rounding
            # flips a few signs, and calibration may have seen none in a small tensor.
            error = max(error, min(peers.largest_error(key), summary.norm / math.sqrt(max(summary.size, 1))))
        distance = margin * error
        along = max(WRONG_SCALE * summary.norm, 2 * error, MARGIN * max(each.along for each in errors[key]))
        usable = summary.size >= SMALL and along < min(distance, summary.norm)
        bounds[key] = Gap(distance, along if usable else math.inf)
    return bounds


class _Peers:
    """The errors of related tensors.

    A few runs can miss a tensor's usual error by luck, since a handful of elements may cause most of it. With
    thousands of tensors in a loop, that would happen to some.
    """

    def __init__(self, truth: Mapping[Key, Summary], worst: Mapping[Key, float]) -> None:
        self._truth, self._worst = truth, worst
        self.largest_norm: dict[tuple[Part, str], float] = defaultdict(float)
        rows: dict[tuple[int, Part], list[tuple[float, float]]] = defaultdict(list)
        for key, summary in truth.items():
            step, part, name = step_key(key)
            self.largest_norm[part, name] = max(self.largest_norm[part, name], summary.norm)
            if summary.norm and worst[key] < math.inf:
                rows[step, part].append((worst[key], summary.norm))
        self._relative = {place: statistics.median_low(e / norm for e, norm in row) for place, row in rows.items()}
        self._norms = {place: statistics.median(norm for _, norm in row) for place, row in rows.items()}
        self._largest = {place: max(error for error, _ in row) for place, row in rows.items()}

    def in_nearby_steps(self, key: Key) -> float:
        """The same tensor's error one step earlier and one later, scaled down if it was larger there."""
        step, part, name = step_key(key)
        nearby = [other for offset in (-1, 1) if (other := StepKey(step + offset, part, name).key) in self._truth]
        norm = self._truth[key].norm
        return max(
            (
                self._worst[other] * (norm / self._truth[other].norm if self._truth[other].norm > norm else 1.0)
                for other in nearby
                if self._worst[other] < math.inf
            ),
            default=0.0,
        )

    def usual_error(self, key: Key) -> float:
        """What this tensor's error would be if it were the median of its step, relative to the norm."""
        return min(self._relative.get(step_key(key)[:2], 0.0), 1.0) * self._truth[key].norm

    def usual_norm(self, key: Key) -> float:
        return self._norms.get(step_key(key)[:2], 0.0)

    def largest_error(self, key: Key) -> float:
        return self._largest.get(step_key(key)[:2], 0.0)
