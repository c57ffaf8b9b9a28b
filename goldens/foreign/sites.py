"""Sites: the values of the fp64 run that a port's tensor can stand for, and which were computed from which."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from torch import Tensor

from goldens.base.graphs import reached
from goldens.base.wording import module_label
from goldens.report.segments import describe_segment
from goldens.spec.events import Call, Event
from goldens.spec.keys import SETUP, Key, Kind


@dataclass(eq=False)
class Site:
    """One value of a run. Its copies and its reshaped views are the same site."""

    name: str
    """It is the same in every run of a case."""
    order: int
    shape: tuple[int, ...]
    floating: bool
    operation: str = ""
    calls: tuple[Call, ...] = ()
    """The module calls that it was made in, outermost first."""
    backward: bool = False
    sources: list["Site"] = field(default_factory=list, repr=False)
    active: bool = False
    """Whether it comes from a weight or a floating input. A rotary table and a mask do not."""
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    """Each shape that the run gave to its elements, in their own order."""
    events: list[Event] = field(default_factory=list)
    keys: list[Key] = field(default_factory=list)
    reordered: bool = False
    """Whether it became one of the run's results through a view with another order."""
    values: Tensor | None = field(default=None, repr=False)
    """What the run computed, before a port's tensor took its place. It is kept only if one has this many elements."""
    variants: dict[str, Tensor] = field(default_factory=dict, repr=False)
    """What its operation gives with a common mistake, by that mistake in words."""

    @property
    def given(self) -> bool:
        return any(key.kind in SETUP for key in self.keys)

    @property
    def output(self) -> bool:
        return any(key.kind == Kind.OUTPUT for key in self.keys)

    @property
    def boundary(self) -> bool:
        """Whether it crosses a module's boundary, or is one of the run's results."""
        return bool(self.events or self.keys)

    @property
    def module(self) -> str:
        return self.calls[-1].module if self.calls else ""

    def describe(self) -> str:
        if self.keys:
            return str(self.keys[0])
        if self.events:
            return describe_segment(next((event for event in self.events if event.produced), self.events[0]))
        return f"{self.operation} in {module_label(self.module)}"


def upstream(sites: Iterable[Site], stops: Container[str] = ()) -> set[Site]:
    """The sites that these were computed from. The walk includes those named in `stops`, and goes no further."""
    starts = [source for site in sites for source in site.sources]
    return set(reached(starts, lambda site: () if site.name in stops else site.sources))


def downstream(names: Container[str], sites: Iterable[Site], stops: Container[str] = ()) -> set[str]:
    """The names of the sites that were computed from those in `names`. `sites` are all of a run's, in its order."""
    found: set[str] = set()
    for site in sites:
        if any(s.name in names or (s.name in found and s.name not in stops) for s in site.sources):
            found.add(site.name)
    return found


def culprit_of(site: Site, paired: Container[str]) -> str:
    """The module that a site stands for: of those that return it, the smallest that holds its whole segment."""
    if weights := [key.name for key in site.keys if key.kind == Kind.GRAD]:
        return weights[0].rpartition(".")[0]
    returning = [event.call for event in site.events if event.produced and event.call in site.calls]
    if not returning:
        return site.module
    segment = [each for each in upstream([site], paired) if each.name not in paired and each.active and each.calls]
    return next((call for call in returning if all(call in each.calls for each in segment)), returning[-1]).module
