"""Finds the first operation whose protected part moves, on the way to an output that does."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache

import torch
from torch import Tensor

from goldens.diagnosis.value_log import ValueLog
from goldens.diagnosis.value_search import reached
from goldens.invariants.runs import Change, Runs, movement
from goldens.run.executors.eager import ForwardOnly
from goldens.run.runner import Observation
from goldens.run.subject.builder import Subject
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


class _NotingOutputs(ForwardOnly):
    def __init__(self, log: ValueLog) -> None:
        self._log = log

    def results(self, subject: Subject, outputs: Mapping[str, Tensor | None]) -> dict[Key, Tensor | None]:
        self._log.note_results(subject, outputs)
        return {}


def first_move(runs: Runs, change: Change, moved: Collection[Key], allowed: float) -> Operation | None:
    """Walk back from the outputs that moved, and stop at each tensor whose protected part did not.

    So a tensor that only looks wrong, such as tokens sorted by expert, is not reached once they are back in order.
    """
    logs = []
    for inputs in (runs.inputs, change.inputs, change.gauge):
        log = _KeptValues()
        ran = inputs is not None and runs.runner(inputs, _NotingOutputs(log)).attempt(runs.lane, log)
        logs.append(log if isinstance(ran, Observation) else _KeptValues())
    before, after, gauge = logs

    @cache
    def size_of(value: Value) -> float | None:
        place = before.places.get(value)
        if place is None:
            return None if value.operation is None and value.sources else 0.0
        if place not in after.tensors:
            return None
        was, now = before.tensors[place], after.tensors[place]
        if was.shape == now.shape and torch.equal(was, now):
            return 0.0
        return movement(change.aligned(was, now, gauge.tensors.get(place)))

    def is_suspect(value: Value) -> bool:
        return (size := size_of(value)) is None or size > allowed

    suspects = reached((before.results[key] for key in moved if key in before.results), is_suspect)
    # A view only rearranges, so what it shows as moved was moved by the operation before it.
    first = next((value for value in before.values if value in suspects and size_of(value) is not None), None)
    while first and first.is_view and (source := next((old for old in first.sources if old in suspects), None)):
        if source.operation is None or first.operation is None or source.operation.calls != first.operation.calls:
            break
        first = source
    return first.operation if first else None
