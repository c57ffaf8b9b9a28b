"""The ways in which a port may lay out a value: other orders of axes, split or joined heads, dropped axes of one."""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, permutations
from operator import mul
from typing import NamedTuple

import numpy as np
from torch import Tensor

from goldens.numerics.summary import Shape

_MOST_AXES = 5
"""With more axes than this, only one of them may move."""


class Layout(NamedTuple):
    """Puts a port's elements in a site's order: they get this `shape`, whose axes are then put in this `order`."""

    shape: Shape
    order: Shape

    @property
    def plain(self) -> bool:
        return len(self.order) < 2

    def applied(self, tensor: Tensor, shape: Iterable[int]) -> Tensor:
        return tensor.reshape(self.shape).permute(self.order).reshape(tuple(shape))

    def positions(self, in_site: np.ndarray) -> np.ndarray:
        """Where the port's tensor has these elements of the site. Both count through the flattened tensors."""
        index = np.unravel_index(in_site, [self.shape[axis] for axis in self.order])
        return np.ravel_multi_index([index[self.order.index(axis)] for axis in range(len(self.order))], self.shape)


@lru_cache(maxsize=4096)
def layouts_between(port: Shape, site: frozenset[Shape]) -> tuple[Layout, ...]:
    """Each layout that turns a port's shape into one of a site's shapes. Those that split no axis come first."""
    theirs, found = _squeezed(port), []
    for ours in sorted(map(_squeezed, site)):
        if math.prod(ours) != math.prod(theirs):
            continue
        for order in _orders(len(theirs)):  # The port's axes are the finer ones.
            moved = tuple(theirs[axis] for axis in order)
            if _cuts(ours) <= _cuts(moved):
                found.append((moved != ours, _simplified(theirs, order)))
        for order in _orders(len(ours)):  # The site's are.
            moved = tuple(ours[axis] for axis in order)
            if _cuts(theirs) < _cuts(moved):
                found.append((True, _simplified(moved, tuple(map(order.index, range(len(order)))))))
    found.sort(key=lambda each: (each[0], len(each[1].order)))
    return tuple(dict.fromkeys(layout for _, layout in found))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1) or (1,)


def _cuts(shape: Shape) -> set[int]:
    return set(accumulate(shape, mul))


def _orders(count: int) -> Iterable[Shape]:
    if count <= _MOST_AXES:
        return permutations(range(count))
    rests = {axis: [other for other in range(count) if other != axis] for axis in range(count)}
    return dict.fromkeys((*rest[:to], axis, *rest[to:]) for axis, rest in rests.items() for to in range(count))


def _simplified(shape: Shape, order: Shape) -> Layout:
    """Join the axes that stay neighbours, so that layouts which do the same are equal."""
    runs: list[list[int]] = []
    for axis in order:
        if runs and runs[-1][-1] + 1 == axis:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    in_port = sorted(runs)
    return Layout(tuple(math.prod(shape[axis] for axis in run) for run in in_port), tuple(map(in_port.index, runs)))
