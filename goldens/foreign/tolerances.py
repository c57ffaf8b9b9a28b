"""Measures each paired tensor's segment, and finds how far an honest port may be off in it."""

from collections.abc import Collection
from functools import partial

from torch import Tensor

from goldens.foreign.noise import Noise
from goldens.foreign.overlap import Overlap
from goldens.foreign.survey import Pair, Survey, Surveyor
from goldens.judge.indices import WrongIndices
from goldens.judge.second_opinions import judged
from goldens.numerics.segment_error import NO_ERROR, largest, segment_error
from goldens.spec.keys import Key, Kind
from goldens.tolerance.constants import DISTURBANCE, FLOOR, PORT_FLOOR_FACTORS, PORT_NOISE_RUNS, ROUNDING_EXCESS
from goldens.tolerance.segments import Margins, Response, SegmentFinding, segment_tolerance


def measure(surveyor: Surveyor, survey: Survey, pairs: Collection[Pair]) -> dict[Pair, SegmentFinding]:
    """Judge the pairs that `survey` followed. Only if one is over the floor are runs with noise made."""
    dtype = surveyor.dtype
    overlaps = {pair: overlap for pair in pairs if (overlap := survey.overlap(pair))}
    floating = {pair for pair in overlaps if survey.sites[pair.site].floating}
    errors = {pair: segment_error(overlaps[pair].own, overlaps[pair].theirs, dtype) for pair in floating}
    noise = dict.fromkeys(floating, NO_ERROR)
    unexplained: dict[Pair, Tensor] = {p: o.own != o.theirs for p, o in overlaps.items() if p not in floating}
    margins = Margins(floor=FLOOR.times(PORT_FLOOR_FACTORS[dtype.itemsize]))

    def finding(pair: Pair) -> SegmentFinding:
        key = Key(Kind.TRACE, pair.site)
        if pair in unexplained:
            return WrongIndices.of(key, int(unexplained[pair].sum()))
        # A rounded constant scales a whole tensor, which noise of random signs never does.
        found = noise[pair]._replace(along=max(noise[pair].along, noise[pair].distance / 2))
        allowed = segment_tolerance(found, None, Response(), overlaps[pair].own.numel(), margins=margins)
        return SegmentFinding(key, errors[pair], allowed)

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

    def allow_noise(pattern: int, failing: list[Pair]) -> None:
        # One run shows smooth noise. More can only add luck in a small tensor, or a flip.
        if pattern <= 1 or survey.chose or any(finding(pair).excess <= ROUNDING_EXCESS for pair in failing):
            for pair, moved in noisy_overlaps(pattern, 1, floating).items():
                noise[pair] = largest(noise[pair], segment_error(moved.own, moved.theirs, dtype))

    def excuse_moved(pattern: int, failing: list[Pair]) -> None:
        for pair, moved in noisy_overlaps(pattern, DISTURBANCE, failing).items():
            unexplained[pair] &= moved.own == moved.theirs

    judged(floating, finding, (partial(allow_noise, pattern) for pattern in range(PORT_NOISE_RUNS)))
    judged(unexplained, finding, (partial(excuse_moved, pattern) for pattern in range(2 * PORT_NOISE_RUNS)))
    return {pair: finding(pair) for pair in overlaps}  # The noise has widened those that passed too.
