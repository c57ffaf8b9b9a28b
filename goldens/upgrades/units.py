"""Sorts the weights whose names or shapes have changed into small groups, within which they are to be paired."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from goldens.numerics.summary import Shape
from goldens.spec.renames import parts_of

_INDEX = re.compile(r"(?<![^._])\d+(?![^._])")


@dataclass(frozen=True)
class Unit:
    """One weight, or the like weights of a list of experts as if they were stacked."""

    names: tuple[str, ...]
    shape: Shape
    rank: int
    """Its place in the order of first use."""

    @property
    def is_list(self) -> bool:
        return len(self.names) > 1


Group = tuple[list[Unit], list[Unit]]
"""Old units and new ones."""


def pattern_of(name: str) -> str:
    """A name with `*` for each index, which the layers of a model share."""
    return ".".join("*" if part.isdigit() else part for part in parts_of(name))


def groups_of(old: Mapping[str, Shape], new: Mapping[str, Shape], shared: Collection[str]) -> list[Group]:
    """`old` and `new` are in the order of first use. `shared` names the modules that both sides have."""

    def place(unit: Unit, depth: int) -> object:
        parts = parts_of(unit.names[0])
        prefix = max(size for size in range(len(parts)) if not size or ".".join(parts[:size]) in shared)
        indices = _indices(_stem(unit.names[0]) if unit.is_list else unit.names[0])
        # From the module that both have, to the layer's number alone, and last to anywhere.
        return (tuple(parts[:prefix]), indices) if depth > len(indices) else indices[:depth]

    def grouped(left: Group, depth: int, is_closed: Callable[[Group], bool]) -> Group:
        places: dict[object, Group] = defaultdict(lambda: ([], []))
        for side, units in enumerate(left):
            for unit in units:
                places[place(unit, depth)][side].append(unit)
        groups.extend(filter(is_closed, places.values()))
        rest = [group for group in places.values() if not is_closed(group)]
        olds, news = (sorted((u for group in rest for u in group[side]), key=lambda u: u.rank) for side in (0, 1))
        return olds, news

    groups: list[Group] = []
    left = _units(old, new), _units(new, old)
    finest = 1 + max((len(_indices(name)) for name in (*old, *new)), default=0)
    for depth in range(finest, -1, -1):
        left = grouped(left, depth, _is_balanced)
    for depth in (finest, 1, 0):
        left = grouped(left, depth, all)
    return sorted(groups, key=lambda group: group[1][0].rank)


def _is_balanced(group: Group) -> bool:
    sizes = [sum(math.prod(unit.shape) for unit in units) for units in group]
    return all(group) and sizes[0] == sizes[1]


def _indices(name: str) -> tuple[str, ...]:
    return tuple(filter(str.isdigit, parts_of(name)))


def _stem(name: str) -> str:
    """The name with `#` for its last index."""
    last = [*_INDEX.finditer(name)][-1:]
    return f"{name[: last[0].start()]}#{name[last[0].end() :]}" if last else name


def _units(own: Mapping[str, Shape], other: Mapping[str, Shape]) -> list[Unit]:
    """Weights that differ only in their last index are one unit, if the other side has a stack that could hold them."""
    ranks = {name: rank for rank, name in enumerate(own)}
    lists: dict[tuple[str, Shape], list[str]] = defaultdict(list)
    for name, shape in own.items():
        lists[_stem(name), shape].append(name)
    stacks = {(_indices(name), shape[0], len(shape) - 1) for name, shape in other.items() if shape}
    units = []
    for (stem, shape), names in lists.items():
        if len(names) > 1 and (_indices(stem), len(names), len(shape)) in stacks:
            ordered = sorted(names, key=lambda name: int(_INDEX.findall(name)[-1]))
            units.append(Unit(tuple(ordered), (len(names), *shape), ranks[names[0]]))
        else:
            units += [Unit((name,), shape, ranks[name]) for name in names]
    return sorted(units, key=lambda unit: unit.rank)
