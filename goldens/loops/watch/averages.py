"""Finds the copies of the model's weights that a loop keeps up to date, such as a moving average or a teacher."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from goldens.loops.watch import sketches
from goldens.loops.watch.layouts import Layouts
from goldens.loops.watch.sketches import values_of
from goldens.numerics.summary import Summary, gap

_PARALLEL = 0.8
"""A copy's cosine with the weights is above this, even if it started from zeros. That of gradients is near 0."""

Sketches = dict[str, Summary]


@dataclass(frozen=True)
class _Copy:
    moved: Summary
    """How far it is from the model's first weights and buffers, in one sketch."""
    lag: float
    """Its distance from the present weights."""
    is_fresh: bool
    """Whether it holds values that no weight and no copy has had before. A checkpoint holds none."""


class Averages:
    """Tells, for one optimiser step after another, which copies have taken new values.

    A copy is known by its values alone. So it may be renamed, rebuilt at each step, or saved and loaded.
    """

    def __init__(self, first: Sketches) -> None:
        self._first = first
        self._earlier: dict[str, list[np.ndarray]] = defaultdict(list)
        self.note(first)

    def note(self, state: Sketches) -> None:
        """Remember values, so that a plain copy of them is not taken for an average."""
        for name, summary in state.items():
            self._earlier[name].append(values_of(summary))

    def found(
        self, holders: Iterable[Any], layouts: Layouts, now: Sketches, expected: Sequence[Summary]
    ) -> list[Summary]:
        """The copies that have changed, the closest to the weights first.

        Each `expected` one gets the copy that is most like it, changed or not: a slow average may change by less
        than this lane's rounding.
        """
        self.note(now)
        copies = [copy for choices in layouts.copies_in(holders) if (copy := self._read(choices, now))]
        matched = []
        for truth in expected[: len(copies)]:
            matched.append(min(copies, key=lambda copy: (gap(truth, copy.moved).distance, not copy.is_fresh)))
            copies = [copy for copy in copies if copy is not matched[-1]]
        return [copy.moved for copy in matched + sorted((c for c in copies if c.is_fresh), key=lambda c: c.lag)]

    def _read(self, choices: list[dict[str, Tensor]], now: Sketches) -> _Copy | None:
        """`choices` are the ways to name one copy's tensors, as for a copy of one of several equal blocks."""
        by_place = list(sketches.sketched({str(i): tensor for i, tensor in enumerate(choices[0].values())}).values())
        namings = [dict(zip(names, by_place, strict=True)) for names in choices]
        best = max(range(len(choices)), key=lambda index: _cosine(namings[index], now))
        copy, tensors = namings[best], choices[best]
        if not _cosine(copy, now) > _PARALLEL:
            return None
        trained = [name for name in copy if name in now]
        is_fresh = not all(self._was_seen(name, copy[name], tensors[name].dtype) for name in trained)
        if is_fresh:
            self.note(copy)
        moved = {name: sketches.change(self._first[name], copy[name]) for name in copy if name in self._first}
        lag = sketches.pooled({name: sketches.change(now[name], copy[name]) for name in trained}).norm
        # Its size must not tell whether it holds the frozen weights too.
        return _Copy(replace(sketches.pooled(moved), shape=(sketches.BUCKETS,)), lag, is_fresh)

    def _was_seen(self, name: str, summary: Summary, dtype: torch.dtype) -> bool:
        distances = np.linalg.norm(np.array(self._earlier[name]) - values_of(summary), axis=1)
        return not (distances > sketches.rounding_of(summary, dtype)).all()


def _cosine(copy: Sketches, now: Sketches) -> float:
    shared = [name for name in copy if name in now]
    first, second = (np.concatenate([np.zeros(1), *(values_of(side[name]) for name in shared)]) for side in (copy, now))
    lengths = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / lengths) if 0 < lengths < np.inf else 0.0
