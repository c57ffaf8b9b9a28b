"""Finds the sites that are nearest to a port's tensors.

A sample of each site's elements is held against the same elements of each tensor, in each layout, by one matrix
product. Only the best few are then compared whole, so the cost grows with the number of tensors and not its square.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from goldens.foreign.overlap import MASK_LEVEL
from goldens.foreign.sites import Site
from goldens.foreign.survey import Pair, Survey
from goldens.numerics.summary import Shape

_SAMPLE = 256
_SHORTLIST = 4
_TIE = 1e-7
"""A product of samples resolves no smaller distance."""

Score = Callable[[Tensor, Tensor], Tensor]
"""Given the samples of sites and of tensors, one in each row, gives a [tensors, sites] table. Less is nearer."""


class Candidate(NamedTuple):
    score: float
    order: int
    pair: Pair


def distances(own: Tensor, theirs: Tensor) -> Tensor:
    own_squares, their_squares = own.square().sum(1), theirs.square().sum(1, keepdim=True)
    squares = (own_squares + their_squares - 2 * theirs @ own.T).clamp_(min=0)
    return (squares / torch.maximum(own_squares, their_squares).clamp_(min=1e-300)).sqrt_().clamp_(min=_TIE)


def unlikeness(own: Tensor, theirs: Tensor) -> Tensor:
    """What a correlation leaves unexplained, so that a wrong scale is still near. Distance breaks its ties."""
    ours, others = (torch.nn.functional.normalize(t - t.mean(1, keepdim=True), eps=1e-300) for t in (own, theirs))
    return (1 - (others @ ours.T).square()).clamp_(min=0).sqrt_() + 0.02 * distances(own, theirs)


def shortlists(
    survey: Survey, names: Collection[str], sites: Iterable[Site], score: Score
) -> dict[str, list[Candidate]]:
    """For each tensor, its best few sites by their samples, best first. The earlier site wins a tie."""
    by_shape: dict[Shape, list[str]] = defaultdict(list)
    for name in names:
        by_shape[tuple(survey.tensors[name].shape)].append(name)
    alike: dict[object, list[Site]] = defaultdict(list)
    for site in sites:
        if site.values is not None:
            alike[frozenset(site.shapes), site.given, site.backward and bool(site.keys)].append(site)
    found: dict[str, list[Candidate]] = {name: [] for name in names}
    for group in alike.values():
        fitting = [(same, layouts) for same in by_shape.values() if (layouts := survey.layouts(same[0], group[0]))]
        if not fitting:
            continue
        positions = _positions(int(np.prod(group[0].shape)), survey.real(group[0]))
        own = _samples([site.values for site in group if site.values is not None], positions)
        later = torch.arange(len(group), dtype=torch.float64) * 1e-14
        for same, layouts in fitting:
            places = np.stack([layout.positions(positions) for layout in layouts])
            table = score(own, _samples([survey.tensors[name] for name in same], places).flatten(0, 1)) + later
            best = (
                table.nan_to_num_(nan=9.0)
                .view(len(same), -1)
                .topk(min(_SHORTLIST, table.numel() // len(same)), 1, False)
            )
            for name, scores, indices in zip(same, best.values.tolist(), best.indices.tolist(), strict=True):
                for value, index in zip(scores, indices, strict=True):
                    layout, site = layouts[index // len(group)], group[index % len(group)]
                    found[name].append(Candidate(round(value, 9), site.order, Pair(name, site.name, layout)))
    return {
        name: sorted(each, key=lambda one: (one.score, one.order, len(one.pair.layout.order)))[: 2 * _SHORTLIST]
        for name, each in found.items()
    }


def nearest(survey: Survey, names: Collection[str], within: float) -> dict[str, Pair]:
    """The nearest site of each tensor that has one within this distance. Integers must be equal."""
    found = {}
    for name, candidates in shortlists(survey, names, survey.sites.values(), distances).items():
        # NaNs count as zeros in a sample, and are left out of the whole.
        has_gaps = bool(candidates) and candidates[0].score > within and not survey.tensors[name].isfinite().all()
        pairs = [c.pair for c in candidates if has_gaps or c.score <= min(2 * candidates[0].score, 4 * within + _TIE)]
        pairs = [pair for pair in pairs if survey.distance(pair) <= _limit(survey, pair, within)]
        if pairs:
            found[name] = min(pairs, key=survey.distance)
    return found


def _limit(survey: Survey, pair: Pair, within: float) -> float:
    return within if survey.sites[pair.site].floating and survey.tensors[pair.name].is_floating_point() else 0.0


def _positions(size: int, real: Tensor | None) -> np.ndarray:
    usable = None if real is None else real.nonzero()[:, 0].numpy()
    count = size if usable is None else len(usable)
    chosen = np.arange(count) if count <= _SAMPLE else np.random.default_rng(0).integers(count, size=_SAMPLE)
    return chosen if usable is None else usable[chosen]


def _samples(tensors: list[Tensor], positions: np.ndarray) -> Tensor:
    index = torch.from_numpy(positions)
    samples = torch.stack([tensor.reshape(-1)[index].double() for tensor in tensors])
    return samples.where((samples > MASK_LEVEL) & (samples < 1e100), 0)
