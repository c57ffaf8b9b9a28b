"""Summarises what every module call receives and produces, so that a failure can name a culprit."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from goldens.base.torch_private import version_of
from goldens.capture.boundaries import BoundaryProbe
from goldens.capture.subject import Subject
from goldens.numerics.summary import Summary, summarise
from goldens.spec.events import Call, Event, Phase
from goldens.spec.keys import Key

TRACE_BUCKETS = 16


class Tracer(BoundaryProbe):
    """After a run, `events` holds a small sketch of each tensor that crossed a boundary, in the order of the run."""

    # A recurrent cell may be called thousands of times. Its later calls count as one, of which each pass sees the
    # first that it meets: backward starts at the very last.
    last_call = 32

    def __init__(self, norms: bool = True) -> None:
        """Only a run that becomes the truth needs `norms`."""
        self.norms = norms
        self.events: dict[Event, Summary] = {}

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self.events = {}
        self._recorded: set[Key] = set()
        self._enclosing: dict[Call, list[Call]] = {}
        self._awaited: dict[Event, tuple[Tensor, int]] = {}
        with super().attached(subject):
            yield subject

    def began(self, call: Call, enclosing: list[Call]) -> None:
        self._enclosing[call] = enclosing

    def awaits(self, event: Event, tensor: Tensor) -> None:
        if event.produced:
            self._awaited[event] = (tensor.detach(), version_of(tensor))

    def crossed(self, event: Event, tensor: Tensor) -> None:
        if event.key not in self._recorded:
            self._recorded.add(event.key)
            self.events[event] = summarise(tensor, TRACE_BUCKETS, masks=True, norm=self.norms)

    def after_backward(self) -> None:
        """Record zeros for each input that got no gradient from a module that received one, as after a stray detach.

        That event belongs after the last one inside the call, and an inner call's comes before an outer one's.
        """
        places = {event: (place, 0) for place, event in enumerate(self.events)}
        last: dict[Call, int] = {}
        for event, (place, _) in places.items():
            if event.backward:
                last |= dict.fromkeys([event.call, *self._enclosing[event.call]], place)
        reached = {event.call for event in places if event.phase == Phase.GRAD_ENTERED}
        for rank, (event, (tensor, version)) in enumerate(reversed(self._awaited.items()), start=1):
            if event.call in reached and event.key not in self._recorded and version_of(tensor) == version:
                self._hand_over(event, torch.zeros_like(tensor))
                places[event] = (last[event.call], rank)
        self.events = {event: self.events[event] for event in sorted(self.events, key=places.__getitem__)}
        self._awaited.clear()
