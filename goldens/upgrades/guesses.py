"""Lists the ways to pair a group of weights, the likeliest first. Only the numbers can say which is right."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import accumulate, permutations

from goldens.numerics.summary import Shape
from goldens.upgrades.pairs import Pair, Piece
from goldens.upgrades.units import Group, Unit

_BEAM = 150
_MOST_PARTS = 4
_NEAREST = 6
"""Only this many weights of a fitting shape are tried, those that are used first."""

# What speaks against a guess. A name that has nothing in common with the other counts 1.
_OUT_OF_ORDER = 0.4
_OTHER_ROLE = 4.0
"""A weight for a bias."""
_SQUARE_TRANSPOSE = 2.0
_OTHER_MODULE = 4.0
"""The weight and the bias of one module come from two."""
_UNPAIRED = 8.0


@dataclass(frozen=True)
class _Match:
    """One unit, and those of the other side that lie end to end in it."""

    whole: Unit
    parts: tuple[Unit, ...]
    whole_is_new: bool
    transposed: bool = False
    dim: int | None = None

    @property
    def sides(self) -> tuple[tuple[Unit, ...], tuple[Unit, ...]]:
        """The old units and the new."""
        return (self.parts, (self.whole,)) if self.whole_is_new else ((self.whole,), self.parts)

    def pairs(self) -> Iterator[Pair]:
        count = max(len(unit.names) for unit in (self.whole, *self.parts))

        def piece(unit: Unit, index: int) -> Piece:
            return Piece(unit.names[index]) if unit.is_list else Piece(unit.names[0], index if count > 1 else None)

        sizes = [_padded(part, self.whole)[self.dim] for part in self.parts] if self.dim else [0]
        for part, size, end in zip(self.parts, sizes, accumulate(sizes), strict=True):
            span = (self.dim, end - size, size) if self.dim else None
            for index in range(count):
                outer, inner = (
                    replace(piece(self.whole, index), transposed=self.transposed, span=span),
                    piece(part, index),
                )
                yield Pair(inner, outer) if self.whole_is_new else Pair(outer, inner)


@dataclass(frozen=True)
class _Partial:
    cost: float
    olds: tuple[Unit, ...]
    news: tuple[Unit, ...]
    """Those that are still to be paired."""
    matches: tuple[_Match, ...] = ()


def guesses_for(group: Group) -> list[list[Pair]]:
    """The likely pairings of a group. The last ones that a beam search keeps may be far-fetched, and are left out."""
    beam, finished = [_Partial(0.0, tuple(group[0]), tuple(group[1]))], []
    while beam:
        longer = [each for partial in beam for each in _extended(partial)]
        finished += [replace(each, cost=each.cost + _UNPAIRED * len(each.olds)) for each in longer if not each.news]
        beam = sorted((each for each in longer if each.news), key=lambda each: each.cost)[:_BEAM]
    finished.sort(key=lambda each: each.cost)
    likely = (each for each in finished if each.cost < finished[0].cost + _UNPAIRED - 1)
    return [[pair for match in each.matches for pair in match.pairs()] for each in likely]


def _extended(partial: _Partial) -> Iterator[_Partial]:
    """Each way to pair the next new unit, or to leave it."""
    first, *others = partial.news
    matches = list(_fitting(first, partial.olds, whole_is_new=True))
    for old in [old for old in partial.olds if math.prod(old.shape) > math.prod(first.shape)][:_NEAREST]:
        matches += [each for each in _fitting(old, partial.news, whole_is_new=False) if first in each.parts]
    for match in matches:
        olds, news = match.sides
        yield _Partial(
            partial.cost + _cost(match, partial),
            tuple(unit for unit in partial.olds if unit not in olds),
            tuple(unit for unit in partial.news if unit not in news),
            (*partial.matches, match),
        )
    yield replace(partial, cost=partial.cost + _UNPAIRED, news=tuple(others))


def _padded(part: Unit, whole: Unit) -> Shape:
    """A part with one dimension fewer than the whole is one layer of a stack."""
    return (1, *part.shape) if len(part.shape) + 1 == len(whole.shape) else part.shape


def _fitting(whole: Unit, pool: Sequence[Unit], whole_is_new: bool) -> Iterator[_Match]:
    """The units of the pool that have the whole's shape: alone, transposed or end to end."""
    for transposed in (False, True) if len(whole.shape) >= 2 + whole.is_list else (False,):
        shape = (*whole.shape[:-2], *whole.shape[:-3:-1]) if transposed else whole.shape
        alone = [unit for unit in pool if _is_alike(unit, shape, exactly=whole.is_list or unit.is_list)]
        for unit in alone[:_NEAREST] if whole_is_new else ():
            if not (transposed and (len(unit.shape) < 2 + unit.is_list or 1 in shape[-2:])):
                yield _Match(whole, (unit,), whole_is_new, transposed)
        for dim in range(-len(shape), 0):
            sizes = {unit: _padded(unit, whole) for unit in pool}
            parts = [unit for unit, size in sizes.items() if _differs_only_in(dim, size, shape)][:_NEAREST]
            if dim == -len(shape):  # That dimension counts the experts of a list.
                parts = [unit for unit in parts if not (unit.is_list or whole.is_list)]
            for count in range(2, _MOST_PARTS + 1):
                for chosen in permutations(parts, count):
                    if sum(sizes[unit][dim] for unit in chosen) == shape[dim]:
                        yield _Match(whole, chosen, whole_is_new, transposed, dim)


def _is_alike(unit: Unit, shape: Shape, exactly: bool) -> bool:
    """A linear layer may have become a convolution of size 1."""
    return unit.shape == shape or (not exactly and [n for n in unit.shape if n != 1] == [n for n in shape if n != 1])


def _differs_only_in(dim: int, part: Shape, whole: Shape) -> bool:
    others = (index for index in range(-len(whole), 0) if index != dim)
    return len(part) == len(whole) and part[dim] < whole[dim] and all(part[index] == whole[index] for index in others)


def _cost(match: _Match, partial: _Partial) -> float:
    whole, parts = match.whole, match.parts
    cost = sum(_name_distance(whole.names[0], part.names[0]) for part in parts) / len(parts)
    left = list(partial.olds if match.whole_is_new else partial.news)
    for part in parts:
        rivals = (unit for unit in left[: left.index(part)] if unit.shape == part.shape)
        cost += _OUT_OF_ORDER * sum(_is_bias(unit.names[0]) == _is_bias(part.names[0]) for unit in rivals)
        cost += _OTHER_ROLE if _is_bias(part.names[0]) != _is_bias(whole.names[0]) else 0.0
        left.remove(part)
    if match.transposed:
        cost += _SQUARE_TRANSPOSE if whole.shape[-1] == whole.shape[-2] else _OUT_OF_ORDER
    olds, news = _owners(match)
    if any((was == olds) != (now == news) for was, now in map(_owners, partial.matches)) and _is_of_a_layer(match):
        cost += _OTHER_MODULE
    return cost


def _owners(match: _Match) -> tuple[list[str], list[str]]:
    olds, news = ([unit.names[0].rpartition(".")[0] for unit in side] for side in match.sides)
    return olds, news


def _is_of_a_layer(match: _Match) -> bool:
    return all(unit.names[0].endswith(("weight", "bias")) for unit in (match.whole, *match.parts))


def _is_bias(name: str) -> bool:
    return any(word in name.rpartition(".")[2] for word in ("bias", "beta"))


@lru_cache(maxsize=2**14)
def _name_distance(first: str, second: str) -> float:
    """From 0 to 1, by the words that only one of the names has. `q` is close to `query`."""
    ours, theirs = (re.split(r"[._]", name) for name in (first, second))
    own = [" ".join(word for word in one if word not in other) for one, other in ((ours, theirs), (theirs, ours))]
    initials = {word[:1] for word in own[0].split()} & {word[:1] for word in own[1].split()}
    return 0.0 if not all(own) else 1 - (SequenceMatcher(None, own[0], own[1]).ratio() + bool(initials)) / 2
