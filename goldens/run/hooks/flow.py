"""Traces a run, and also notes what each traced tensor was computed from."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from goldens.run.dispatch.modes import Args, Intercept, Kwargs, name_of, only_creates, written_by
from goldens.run.executors.eager import Forward
from goldens.run.hooks.operations import dense_tensors
from goldens.run.hooks.trace import Tracer
from goldens.run.state.layouts import is_whole, layout_of, overlaps
from goldens.run.subject import weights
from goldens.run.subject.builder import Subject
from goldens.spec.events import Call, Crossing, Event
from goldens.spec.keys import Key, Kind

FlowNode = Event | Key
"""A tensor at a module's boundary, or a weight."""
_REST = "the rest of the memory"


class Flow(Tracer):
    """After a run, `parents` gives for each event the nearest events and the weights that its tensor comes from."""

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self.parents: dict[Event, frozenset[FlowNode]] = {}
        self.of_results: dict[Key, frozenset[FlowNode]] = {}
        """What each of the run's results comes from."""
        self._sources: WeakKeyDictionary[Any, dict[object, frozenset[FlowNode]]] = WeakKeyDictionary()
        self._arguments: dict[Call, frozenset[FlowNode]] = {}
        for name, weight in weights.parameters_of(subject.module).items():
            self._mark(weight, frozenset([Key(Kind.WEIGHT, name)]))
        with super().attached(subject), Intercept(self._handle):
            yield subject

    def sources_of(self, *values: Any) -> frozenset[FlowNode]:
        found: frozenset[FlowNode] = frozenset()
        for tensor in dense_tensors(*values):
            memory = self._sources.get(tensor.untyped_storage(), {})
            found |= memory.get(layout_of(tensor), memory.get(_REST, frozenset()))
        return found

    def crossed(self, event: Event, tensor: Tensor) -> None:
        if event.key not in self._recorded:
            sources = self.sources_of(tensor)
            if event.phase == Crossing.ENTERED:
                self._arguments[event.call] = self._arguments.get(event.call, frozenset()) | {event}
            elif event.phase == Crossing.RETURNED and not any(isinstance(node, Event) for node in sources):
                sources |= self._arguments.get(event.call, frozenset())  # It may have gone through NumPy.
            self.parents[event] = sources
            self._mark(tensor, frozenset([event]))
        super().crossed(event, tensor)

    def note_gradient(self, key: Key, gradient: Tensor) -> None:
        self.of_results[key] = self.sources_of(gradient)

    def after_run(self, subject: Subject, results: Mapping[Key, Tensor | None], forward: Forward) -> None:
        self.of_results = {key: self.sources_of(tensor) for key, tensor in results.items()} | self.of_results

    def _handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        sources = frozenset() if only_creates(name_of(func)) else self.sources_of(*args, *kwargs.values())
        result = func(*args, **kwargs)
        for tensor in dense_tensors(*written_by(func, args, kwargs)):
            memory = self._sources.get(tensor.untyped_storage(), {})
            memory.update({layout: earlier | sources for layout, earlier in memory.items()})
        for tensor in dense_tensors(result):
            self._mark(tensor, sources)
        return result

    def _mark(self, value: Tensor, sources: frozenset[FlowNode]) -> None:
        for tensor in dense_tensors(value):
            memory = self._sources.setdefault(tensor.untyped_storage(), {_REST: sources})
            if is_whole(tensor) and not overlaps(tensor):
                memory.update(dict.fromkeys(memory, sources))
            memory[layout_of(tensor)] = sources
