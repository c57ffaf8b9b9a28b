"""What the tensors of a loop suggest of one another's rounding."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from goldens.numerics.summary import Gap, Summary
from goldens.spec.keys import Key
from goldens.spec.lanes import Lane
from goldens.spec.loop_keys import Part, StepKey, step_key
from goldens.tolerance.constants import SMALL
from goldens.tolerance.results import LaneNoise, is_all_rounding, result_tolerance, wide_epsilon, worst_of

_OF_WEIGHTS = (Part.UPDATE, Part.MOVED, Part.PRESET, Part.AVERAGE)
"""Differences of weights, which are no more exact than the weights themselves."""
_NEVER_HALF = (Part.FIRST_INPUT, Part.COPY, Part.INPUT, Part.SETTING, *_OF_WEIGHTS)
"""What mixed precision keeps in fp32."""


def loop_tolerances(
    truth: Mapping[Key, Summary],
    errors: Mapping[Key, Sequence[Gap]],
    lane: Lane,
    weight_norms: Mapping[str, float],
    noise: Mapping[Key, Gap] | None,
) -> dict[Key, Gap]:
    """The tolerance of each key of a loop. `noise` holds the tolerances of the truth's lane, or None in that lane."""
    worst = {key: worst_of(errors[key]) for key in truth}
    peers, wide = _Peers(truth, worst), wide_epsilon(lane)

    def expected(key: Key, summary: Summary, rounding: float) -> Iterator[float]:
        step, part, name = step_key(key)
        yield from (worst[key], peers.in_nearby_steps(key), rounding * summary.norm)
        if part == Part.SETTING:  # A schedule that ends at zero gets there only up to rounding.
            yield 4 * wide * peers.largest_norm[part, name]
        elif part == Part.AVERAGE:  # It is rounded again at each step.
            yield wide * math.hypot(*weight_norms.values()) * math.sqrt(step + 1)
        elif part in _OF_WEIGHTS:
            yield wide * weight_norms.get(name, 0.0)
        if part in (Part.GRAD, Part.UPDATE):
            yield peers.usual_error(key)
        if part == Part.GRAD and lane.half and summary.size < SMALL:
            # Micro-batches' gradients are rounded one by one, and so few elements may cancel in their sum.
            yield rounding * peers.largest_norm[part, name]
        if part == Part.UPDATE and lane.half:
            # Adam moves an element by about the learning rate, in the direction of its gradient's sign. Rounding
            # flips a few signs, and calibration may have seen none in a small tensor.
            yield min(peers.largest_error(key), summary.norm / math.sqrt(max(summary.size, 1)))

    def noise_of(key: Key, summary: Summary) -> LaneNoise:
        step, part, name = step_key(key)
        epsilon = wide if part in _NEVER_HALF else torch.finfo(lane.dtype).eps
        gradient = StepKey(step, Part.GRAD, name).key
        is_zero = part in (Part.GRAD, Part.UPDATE) and is_all_rounding(
            gradient, truth[gradient], worst[gradient], noise
        )
        zero_beside = peers.usual_norm(key) if is_zero else None
        return LaneNoise(errors[key], epsilon, max(expected(key, summary, epsilon / 2)), zero_beside)

    return {key: result_tolerance(summary, noise_of(key, summary), lane) for key, summary in truth.items()}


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
