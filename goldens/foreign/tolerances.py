"""Measures each paired tensor's segment, and finds how far an honest port may be off in it."""

from collections.abc import Collection
from operator import le

from torch import Tensor

from goldens.foreign.noise import Noise
from goldens.foreign.overlap import Overlap
from goldens.foreign.survey import Pair, Survey, Surveyor
from goldens.numerics.segment_error import NO_ERROR, SegmentError, largest, segment_error
from goldens.tolerance.constants import DISTURBANCE, FLOOR, PORT_FLOOR_FACTORS, PORT_NOISE_RUNS, ROUNDING_EXCESS
from goldens.tolerance.segments import Margins, Response, segment_tolerance

Measured = tuple[SegmentError, SegmentError]
"""An error and its tolerance, in epsilons. For integers, the distance counts the elements that differ."""


def measure(surveyor: Surveyor, survey: Survey, pairs: Collection[Pair]) -> dict[Pair, Measured]:
    """Judge the pairs that `survey` followed. Only if one is over the floor are runs with noise made."""
    dtype = surveyor.dtype
    overlaps = {pair: overlap for pair in pairs if (overlap := survey.overlap(pair))}
    floating = {pair for pair in overlaps if survey.sites[pair.site].floating}
    errors = {pair: segment_error(overlaps[pair].own, overlaps[pair].theirs, dtype) for pair in floating}
    noise = dict.fromkeys(floating, NO_ERROR)
    unexplained: dict[Pair, Tensor] = {p: o.own != o.theirs for p, o in overlaps.items() if p not in floating}
    margins = Margins(floor=FLOOR.times(PORT_FLOOR_FACTORS[dtype.itemsize]))

    def allowed(pair: Pair) -> SegmentError:
        # A rounded constant scales a whole tensor, which noise of random signs never does.
        found = noise[pair]._replace(along=max(noise[pair].along, noise[pair].distance / 2))
        return segment_tolerance(found, None, Response(), overlaps[pair].own.numel(), margins=margins)

    def is_over(pair: Pair, factor: float = 1) -> bool:
        return not all(map(le, errors[pair], allowed(pair).times(factor)))

    def noisy_overlaps(pattern: int, factor: float, wanted: Collection[Pair]) -> dict[Pair, Overlap]:
        run = surveyor.attempt(pairs, Noise(dtype, pattern, factor), only_paired=True)
        if run is None:
            return {}
        found = {}
        for pair in wanted:
            site, own = survey.sites[pair.site], survey.sites[pair.site].values
            moved = run.sites[pair.site].values if pair.site in run.sites else None
            if own is not None and moved is not None and moved.shape == own.shape:
                found[pair] = Overlap.of(own, moved, survey.real(site))
        return found

    for pattern in range(PORT_NOISE_RUNS):
        over = [pair for pair in floating if is_over(pair)]
        # One run shows smooth noise. More can only add luck in a small tensor, or a flip.
        if not over or (pattern > 1 and not survey.chose and all(is_over(pair, ROUNDING_EXCESS) for pair in over)):
            break
        for pair, moved in noisy_overlaps(pattern, 1, floating).items():
            noise[pair] = largest(noise[pair], segment_error(moved.own, moved.theirs, dtype))
    for pattern in range(2 * PORT_NOISE_RUNS):
        if differing := [pair for pair, places in unexplained.items() if places.any()]:
            for pair, moved in noisy_overlaps(pattern, DISTURBANCE, differing).items():
                unexplained[pair] &= moved.own == moved.theirs
    counts = {pair: (SegmentError(float(places.sum()), 0, 0), NO_ERROR) for pair, places in unexplained.items()}
    return {pair: (errors[pair], allowed(pair)) for pair in floating} | counts
