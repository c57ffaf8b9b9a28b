"""Finds the first operation whose protected part moves, on the way to an output that does."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cache

import torch
from torch import Tensor

from goldens.diagnosis.value_log import ValueLog
from goldens.diagnosis.value_search import ancestors
from goldens.invariants.runs import Change, Runs, movement
from goldens.run.executors.eager import ForwardOnly
from goldens.run.runner import Observation
from goldens.spec.keys import Key
from goldens.spec.operations import Operation, Value


class _KeptValues(ValueLog):
    """Also keeps each tensor that was computed from the inputs, by its place in the code."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[object, Tensor] = {}
        self.places: dict[Value, object] = {}
        self._repeats: Counter[object] = Counter()

    def _add(self, tensor: Tensor, operation: Operation | None, sources: list[Value]) -> Value:
        value = super()._add(tensor, operation, sources)
        if operation and value.from_input:
            code = operation.calls, operation.lines, operation.name
            self._repeats[code] += 1
            place = self.places[value] = code, self._repeats[code]
            self.tensors[place] = tensor.detach().to("cpu", copy=True)
        return value


def first_move(runs: Runs, change: Change, moved: Collection[Key], allowed: float) -> Operation | None:
    """Walk back from the outputs that moved, and stop at each tensor whose protected part did not.

    So a tensor that only looks wrong, such as tokens sorted by expert, is not reached once they are back in order.
    """
    logs = []
    for inputs in (runs.inputs, change.inputs, change.gauge):
        log = _KeptValues()
        ran = inputs is not None and runs.runner(inputs, ForwardOnly()).attempt(runs.lane, log)
        logs.append(log if isinstance(ran, Observation) else _KeptValues())
    before, after, gauge = logs

    @cache
    def sizes_of(value: Value) -> list[float]:
        """How far a value has moved in each reading of its axes. It has none if that cannot be told."""
        place = before.places.get(value)
        if place is None:
            return [] if value.operation is None and value.sources else [0.0]
        if place not in after.tensors:
            return []
        was, now = before.tensors[place], after.tensors[place]
        if was.shape == now.shape and torch.equal(was, now):
            return [0.0]
        readings = change.aligned(was, now, gauge.tensors.get(place))
        return [size for reading in readings if (size := movement([reading])) is not None]

    def first_among(goes_on: Callable[[Iterable[float]], float]) -> Value | None:
        ends = (before.results[key] for key in moved if key in before.results)
        suspects = ancestors(ends, lambda value: not sizes_of(value) or goes_on(sizes_of(value)) > allowed)
        first = next((v for v in before.values if v in suspects and min(sizes_of(v), default=0) > allowed), None)
        # A view only rearranges, so what it shows as moved was moved by the operation before it.
        while first and first.is_view and (source := next((old for old in first.sources if old in suspects), None)):
            is_same_call = source.operation and first.operation and source.operation.calls == first.operation.calls
            if not is_same_call or min(sizes_of(source), default=math.inf) <= allowed:
                break
            first = source
        return first

    first = first_among(min)
    # After a wrong reshape, a flattened tensor is right in its other reading, so the next reshape would be blamed.
    if _is_reshape(first) and _is_reshape(earlier := first_among(max)):
        first = earlier
    return first.operation if first else None


def _is_reshape(value: Value | None) -> bool:
    return value is not None and value.operation is not None and value.operation.name in ("view", "_unsafe_view")
