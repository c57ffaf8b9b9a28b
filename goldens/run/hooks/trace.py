"""Summarises what every module call receives and produces, so that a failure can name a culprit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from goldens.base.torch_private import version_of
from goldens.numerics.summary import Summary, identical, summarise
from goldens.numerics.tensors import is_plain
from goldens.run.hooks.boundaries import BoundaryProbe
from goldens.run.subject.builder import Subject
from goldens.run.tensor_memo import TensorMemo
from goldens.spec.events import Call, Crossing, Event
from goldens.spec.keys import Key

TRACE_BUCKETS = 16


class Tracer(BoundaryProbe):
    """After a run, `events` holds a small sketch of each tensor that crossed a boundary, in the order of the run."""

    # A recurrent cell may be called thousands of times. Its later calls count as one, of which each pass sees the
    # first that it meets: backward starts at the very last.
    last_call = 32

    def __init__(self, truth: Mapping[Key, Summary] | None = None) -> None:
        """Give `truth` only for a run of the very code that it came from, as in calibration.

        Norms are then left out, and a tensor that crosses several boundaries unchanged is sketched once.
        """
        self.truth = truth
        self.events: dict[Event, Summary] = {}

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self.events = {}
        self._recorded: set[Key] = set()
        self._sketched = TensorMemo[Event]()
        self._enclosing: dict[Call, list[Call]] = {}
        self._awaited: dict[Event, tuple[Tensor, int]] = {}
        with super().attached(subject):
            yield subject

    def began(self, call: Call, enclosing: list[Call]) -> None:
        self._enclosing[call] = enclosing

    def awaits(self, event: Event, tensor: Tensor) -> None:
        if event.produced:
            self._awaited[event] = (self._witness(tensor), version_of(tensor))

    def crossed(self, event: Event, tensor: Tensor) -> None:
        if event.key not in self._recorded:
            self._recorded.add(event.key)
            known = self._earlier_summary(event, tensor)
            self.events[event] = known or summarise(tensor, TRACE_BUCKETS, masks=True, norm=self.truth is None)

    def _earlier_summary(self, event: Event, tensor: Tensor) -> Summary | None:
        """The summary that this tensor got at another boundary, if the truth shows that nothing writes in between."""
        if self.truth is None or not is_plain(tensor):
            return None
        events, place = self._sketched.slot(tensor)
        earlier = events.setdefault(place, event)
        was, now = self.truth.get(earlier.key), self.truth.get(event.key)
        return self.events[earlier] if earlier is not event and was and now and identical(was, now) else None

    def after_backward(self) -> None:
        """Record zeros for each input that got no gradient from a module that received one, as after a stray detach.

        That event belongs after the last one inside the call, and an inner call's comes before an outer one's.
        """
        places = {event: (place, 0) for place, event in enumerate(self.events)}
        last: dict[Call, int] = {}
        for event, (place, _) in places.items():
            if event.backward:
                last |= dict.fromkeys([event.call, *self._enclosing[event.call]], place)
        reached = {event.call for event in places if event.phase == Crossing.GRAD_ENTERED}
        for rank, (event, (tensor, version)) in enumerate(reversed(self._awaited.items()), start=1):
            if event.call in reached and event.key not in self._recorded and version_of(tensor) == version:
                self._hand_over(event, torch.zeros_like(tensor))
                places[event] = (last[event.call], rank)
        self.events = {event: self.events[event] for event in sorted(self.events, key=places.__getitem__)}
        self._awaited.clear()
