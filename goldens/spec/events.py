"""The moments of a run at which a culprit can be found."""

import re
from dataclasses import dataclass
from functools import cached_property

from goldens.base.enums import TextEnum
from goldens.spec.keys import Key, Kind


class Crossing(TextEnum):
    """Which way a tensor crosses a module's boundary."""

    ENTERED = "input"
    RETURNED = "output"
    GRAD_ENTERED = "grad_output"
    GRAD_RETURNED = "grad_input"


@dataclass(frozen=True)
class Call:
    """One call of a module."""

    module: str
    index: int
    """How often the module was called before."""
    caller: str


@dataclass(frozen=True)
class Event:
    """One tensor crossing a module's boundary."""

    call: Call
    phase: Crossing
    path: str

    @cached_property
    def key(self) -> Key:
        return Key(Kind.TRACE, f"{self.call.module}#{self.call.index} {self.phase} {self.path}".rstrip())

    @property
    def backward(self) -> bool:
        return self.phase in (Crossing.GRAD_ENTERED, Crossing.GRAD_RETURNED)

    @property
    def maker(self) -> str:
        """The module whose own code made this tensor."""
        return self.call.module if self.produced else self.call.caller

    @property
    def produced(self) -> bool:
        """Whether the module made this tensor, as opposed to being handed it."""
        return self.phase in (Crossing.RETURNED, Crossing.GRAD_RETURNED)


_TRACE = re.compile(rf"(.*?)#([0-9]{{1,9}}) ({'|'.join(Crossing)})(?: (.*))?", re.DOTALL)


def parse_trace(key: Key) -> Event | None:
    """The event that a trace's key names. The key does not say who the caller was, so that is left empty."""
    match = _TRACE.fullmatch(key.name)
    return match and Event(Call(match[1], int(match[2]), ""), Crossing(match[3]), match[4] or "")


Segment = Event | Key
"""The code between two module boundaries, named by the tensor that it ends in: an event, or one of a run's results."""
