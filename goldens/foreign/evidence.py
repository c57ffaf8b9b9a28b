"""Asks the later tensors of a port whether it really went on with one that differs from its site.

A port has values that torch never holds, such as a product before its bias, and they may be near a site. A wrong
tensor differs from those in one way: once the fp64 run follows it, the next tensor agrees better.
"""

from collections.abc import Collection, Container
from enum import Enum, auto

import torch

from goldens.foreign.mistakes import NO_BIAS
from goldens.foreign.overlap import Overlap
from goldens.foreign.sites import downstream
from goldens.foreign.survey import Pair, Survey

_CHANGE = 1.05
"""A distance that changes by less than this factor has only been rounded differently."""
_CLEAR_CHANGE = 1.3
"""The same for a tensor that is wrong in any case."""
_SHORTEST_LINE = 6


class Evidence(Enum):
    FOR = auto()
    AGAINST = auto()
    UNMOVED = auto()
    """The later tensors do not depend on the difference, as a softmax does not on a shift."""
    UNCLEAR = auto()
    """The later tensors are about as wrong either way."""
    NONE = auto()
    """No later tensor was saved."""


def evidence_on(
    suspect: Pair, witnesses: Collection[Pair], followed: Survey, ignored: Survey, stops: Container[str], close: float
) -> Evidence:
    """`followed` is a run that followed the suspect, and `ignored` one that did not. Both followed the `stops`."""
    later = downstream({suspect.site}, followed.sites.values(), stops)
    heard = [pair for pair in witnesses if pair.site in later and pair.name != suspect.name]
    if not heard:
        return Evidence.NONE
    # One that is far off in both runs may have no counterpart itself.
    exact = [pair for pair in heard if min(followed.distance(pair), ignored.distance(pair)) <= close]
    for pair in sorted(dict.fromkeys(exact or heard), key=lambda pair: followed.sites[pair.site].order)[:3]:
        if followed.distance(pair) > (_CHANGE if exact else _CLEAR_CHANGE) * ignored.distance(pair):
            return Evidence.AGAINST
        if ignored.distance(pair) > _CHANGE * followed.distance(pair):
            return Evidence.FOR
    return Evidence.UNMOVED if exact else Evidence.UNCLEAR


def stands(suspect: Pair, evidence: Evidence, survey: Survey, output_agrees: bool, close: float) -> bool:
    """Whether a tensor that differs from its site is still taken for that site's counterpart."""
    site = survey.sites[suspect.site]
    if (overlap := survey.overlap(suspect)) and overlap.broken and survey.tensors[suspect.name].isnan().any():
        return True  # The run does not follow a NaN, so later tensors say nothing of it.
    if evidence in (Evidence.FOR, Evidence.AGAINST):
        return evidence is Evidence.FOR
    if evidence is Evidence.NONE:
        return bool(site.keys) or not output_agrees or (site.backward and site.boundary)
    if evidence is Evidence.UNCLEAR:
        return not is_half_done(suspect, survey, close)
    before_bias = survey.overlap(suspect, site.variants[NO_BIAS]) if NO_BIAS in site.variants else None
    return site.boundary and not (before_bias and before_bias.distance <= close)


def is_half_done(pair: Pair, survey: Survey, close: float) -> bool:
    """Whether a tensor is its site's value but for a scale and a shift of each row, or of each channel.

    So are scores before their scale, a softmax before its division, and a norm before its gain.
    """
    overlap = survey.overlap(pair)
    if overlap is None or overlap.own.dim() == 0:
        return False
    used = torch.ones_like(overlap.own) if overlap.compared is None else overlap.compared.to(overlap.own.dtype)
    axes = range(overlap.own.dim())
    for along in (axes[-1:], axes[:-1], [axis for axis in axes if axis != 1]):
        if along and (counts := used.sum(tuple(along), keepdim=True)).max() >= _SHORTEST_LINE:
            own, theirs = (
                (t.double() - t.double().sum(tuple(along), keepdim=True) / counts.clamp(min=1)) * used
                for t in (overlap.own, overlap.theirs)
            )
            slope = (own * theirs).sum(tuple(along), keepdim=True) / own.square().sum(tuple(along), keepdim=True)
            if Overlap.of(own * slope.nan_to_num(0, 0, 0), theirs, None).distance <= close:
                return True
    return False
