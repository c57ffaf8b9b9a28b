"""Guesses where a tensor belongs that is far from every site: by its shape, its spread of values and its place."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cache

import torch
from torch import Tensor

from goldens.foreign.layouts import Layout
from goldens.foreign.mistakes import proven_mistake
from goldens.foreign.sites import Site
from goldens.foreign.survey import Pair, Survey
from goldens.numerics.summary import Shape

_FIRST_SITES = 8
"""How many open sites of a tensor's size are looked at, among the boundaries and again among the others."""
_MOST_LOOKS = 240
_QUANTILES = 64


def guesses(survey: Survey, strays: Sequence[str], open_sites: Sequence[Site], known: Collection[Pair]) -> list[Pair]:
    """Pairs for the strays, likeliest first. The strays are in the port's order, and the sites in the run's."""
    habits = Counter((survey.tensors[pair.name].dim(), pair.layout.order) for pair in known)
    fitting: dict[Shape, list[tuple[float, Site]]] = {}
    rough: list[tuple[float, str, Site]] = []
    spread_at = cache(lambda site: _spread(site.values))
    for place, name in enumerate(strays):
        tensor = survey.tensors[name]
        if tensor.shape not in fitting:
            fitting[tensor.shape] = _first_sites(survey, name, open_sites)
        spread = _spread(tensor)
        for lateness, site in fitting[tensor.shape]:
            if site.floating == tensor.is_floating_point():
                rough.append((lateness + 0.5 * math.log1p(place) + 2 * _apart(spread, spread_at(site)), name, site))
    costs: dict[Pair, float] = {}
    for cost, name, site in sorted(rough, key=lambda each: each[0])[:_MOST_LOOKS]:
        axes = survey.tensors[name].dim()
        layouts: list[Layout] = sorted(survey.layouts(name, site), key=lambda layout: -habits[axes, layout.order])
        for rank, layout in enumerate(layouts[:3]):
            pair = Pair(name, site.name, layout)
            if overlap := survey.overlap(pair):
                beyond_chance = max(overlap.correlation - 3 / math.sqrt(overlap.own.numel()), 0)
                costs[pair] = cost + rank - 8 * beyond_chance
    return sorted(costs, key=costs.__getitem__)


def proven(survey: Survey, pairs: Sequence[Pair], close: float) -> list[Pair]:
    """Those of the guesses that a named mistake explains, with one for each tensor."""
    found: dict[str, Pair] = {}
    for pair in pairs:
        overlap = None if pair.name in found else survey.overlap(pair)
        if overlap and proven_mistake(survey.sites[pair.site], overlap, close):
            found[pair.name] = pair
    return list(found.values())


def _first_sites(survey: Survey, name: str, open_sites: Sequence[Site]) -> list[tuple[float, Site]]:
    """The first sites that have a tensor's shape, each with a cost. Ports mostly save what modules return."""
    kinds: dict[bool, list[Site]] = defaultdict(list)
    for site in open_sites:
        if len(kinds[site.boundary]) < _FIRST_SITES and survey.layouts(name, site):
            kinds[site.boundary].append(site)
    return [
        (0.7 * math.log1p(rank) + (0 if boundary else 1), site)
        for boundary, sites in kinds.items()
        for rank, site in enumerate(sites)
    ]


def _spread(tensor: Tensor) -> Tensor:
    """Quantiles of the values, which no order of axes changes."""
    flat = tensor.reshape(-1)
    sample = flat[torch.randint(len(flat), (16 * _QUANTILES,), generator=torch.Generator().manual_seed(0))]
    return sample.double().nan_to_num(0, 0, 0).clamp(-1e30, 1e30).sort().values[8::16]


def _apart(one: Tensor, other: Tensor) -> float:
    return float((one - other).norm() / max(one.norm(), other.norm(), 1e-300))
