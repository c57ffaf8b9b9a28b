"""Finds the copies of the model's weights that a loop keeps up to date, such as a moving average or a teacher."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from goldens.loops.watch import sketches
from goldens.loops.watch.layouts import Candidate, Layouts
from goldens.loops.watch.loose import FEWEST_ELEMENTS, is_average_of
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
    is_slight: bool
    """Whether it is too small to be taken for a copy, unless the loop keeps others."""


class Averages:
    """Tells, for one optimiser step after another, which copies have taken new values.

    A copy is known by its values alone. So it may be renamed, rebuilt at each step, or saved and loaded.
    """

    def __init__(self, first: Sketches, rounding: Callable[[Summary, torch.dtype], float]) -> None:
        self._first, self._rounding = first, rounding
        self._history: dict[str, list[np.ndarray]] = defaultdict(list)
        """The values that each weight has had. `_earlier` has those of its copies too."""
        self._earlier: dict[str, list[np.ndarray]] = defaultdict(list)
        self.note(first)

    def note(self, state: Sketches) -> None:
        """Remember the weights' values, so that a plain copy of them is not taken for an average."""
        for name, summary in state.items():
            self._history[name].append(values_of(summary))
        self._remember(state)

    def _remember(self, state: Sketches) -> None:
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
        copies = [copy for candidate in layouts.copies_in(holders) if (copy := self._read(candidate, now))]
        if all(copy.is_slight for copy in copies):
            copies = []
        matched = []
        for truth in expected[: len(copies)]:
            matched.append(min(copies, key=lambda copy: (gap(truth, copy.moved).distance, not copy.is_fresh)))
            copies = [copy for copy in copies if copy is not matched[-1]]
        return [copy.moved for copy in matched + sorted((c for c in copies if c.is_fresh), key=lambda c: c.lag)]

    def _read(self, candidate: Candidate, now: Sketches) -> _Copy | None:
        choices = candidate.choices
        by_place = list(sketches.sketched({str(i): tensor for i, tensor in enumerate(choices[0].values())}).values())
        namings = [dict(zip(names, by_place, strict=True)) for names in choices]
        sample = next(iter(choices[0].values()))
        fitting = [i for i, each in enumerate(namings) if not candidate.is_loose or self._is_average(each, sample)]
        if not fitting:
            return None
        if candidate.is_loose:
            best = min(fitting, key=lambda index: (-round(_cosine(namings[index], now), 6), _lag(namings[index], now)))
        else:
            best = max(fitting, key=lambda index: _cosine(namings[index], now))
        copy, tensors = namings[best], choices[best]
        trained = [name for name in copy if name in now]
        is_slight = candidate.is_loose and sample.numel() < FEWEST_ELEMENTS
        if not (trained and (is_slight or _cosine(copy, now) > _PARALLEL)):
            return None
        is_fresh = not all(self._was_seen(name, copy[name], tensors[name].dtype) for name in trained)
        if is_fresh:
            self._remember(copy)
        moved = {name: sketches.change(self._first[name], copy[name]) for name in copy if name in self._first}
        # Its size must not tell whether it holds the frozen weights too.
        return _Copy(replace(sketches.pooled(moved), shape=(sketches.BUCKETS,)), _lag(copy, now), is_fresh, is_slight)

    def _is_average(self, naming: Sketches, tensor: Tensor) -> bool:
        ((name, summary),) = naming.items()
        # The slack is the same in every lane, so that they all find the same copies.
        slack = max(sketches.rounding_of(summary, torch.float32), sketches.rounding_of(summary, tensor.dtype) / 4)
        history = self._history.get(name)
        return history is not None and is_average_of(values_of(summary), history, slack)

    def _was_seen(self, name: str, summary: Summary, dtype: torch.dtype) -> bool:
        distances = np.linalg.norm(np.array(self._earlier[name]) - values_of(summary), axis=1)
        return not (distances > self._rounding(summary, dtype)).all()


def rounding_of_a_copy(summary: Summary, dtype: torch.dtype, weight_dtype: torch.dtype, is_truth: bool) -> float:
    """A copy that is nearer than this to earlier values is only a cast of them.

    The truth's bound is the tighter, so that no other run finds a copy that it did not.
    """
    rounding = max(sketches.rounding_of(summary, each) for each in (dtype, weight_dtype))
    return rounding / (16 if dtype.itemsize < 4 else 2) if is_truth else rounding


def _lag(copy: Sketches, now: Sketches) -> float:
    return sketches.pooled({name: sketches.change(now[name], copy[name]) for name in copy if name in now}).norm


def _cosine(copy: Sketches, now: Sketches) -> float:
    shared = [name for name in copy if name in now]
    first, second = (np.concatenate([np.zeros(1), *(values_of(side[name]) for name in shared)]) for side in (copy, now))
    lengths = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / lengths) if 0 < lengths < np.inf else 0.0
