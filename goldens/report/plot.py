"""Lay out plots of error over tolerance along a model's layers. plots.html.jinja draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar, Protocol

from goldens.base.wording import module_label
from goldens.judge.blame import first_to_differ
from goldens.judge.outcome import Outcome
from goldens.spec.keys import Key, Kind
from goldens.spec.loop_keys import step_key

_GROUPS = {Kind.OUTPUT: "outputs", Kind.GRAD: "gradients", Kind.INPUT_GRAD: "gradients", Kind.BUFFER: "buffers"}
_FLOOR = -3
"""Errors below a thousandth of the tolerance are all drawn alike."""


class Judged(Protocol):
    @property
    def ok(self) -> bool: ...

    @property
    def excess(self) -> float: ...


@dataclass(frozen=True)
class Point:
    """One tensor to plot."""

    label: str
    group: str
    finding: Judged
    culprit: bool = False


@dataclass(frozen=True)
class Bar:
    """One tensor in a large plot. `culprit` is the blamed module's name, on the one bar that is marked."""

    x: float
    y: int
    ok: bool
    title: str
    culprit: str | None


class Frame:
    """The size of a plot with axes, and where they lie in it, in SVG units."""

    width, height = 900, 230
    left, right, top, bottom = 64, 890, 28, 208


@dataclass(frozen=True)
class LargePlot(Frame):
    """A failure's plot, in SVG units. `levels` labels heights, and `groups` labels where each kind of tensor starts."""

    bars: list[Bar]
    thickness: float
    tolerance: int
    levels: list[tuple[int, str]]
    groups: list[tuple[int, str]]


@dataclass(frozen=True)
class SmallPlot:
    """A passed check's plot, in SVG units. Each bar is a position and a length."""

    width: ClassVar = 200
    height: ClassVar = 44
    tolerance: ClassVar = 4

    bars: list[tuple[int, int]]
    thickness: float


def times(excess: float) -> str:
    """Format an error as a multiple of its tolerance."""
    return "∞" if excess == math.inf else f"{excess:.2f}×" if excess < 10 else f"{excess:.3g}×"


def large_plot(outcome: Outcome) -> LargePlot | None:
    """Lay out a plot with axes, a title for each bar and the culprit marked. None means there is nothing to draw."""
    return plot_of(_points(outcome), outcome.culprit)


def plot_of(points: Sequence[Point], blamed: str | None) -> LargePlot | None:
    """As `large_plot`, for any tensors. `blamed` is the module that the marked point stands for."""
    points = _binned(points, 200)
    if not points:
        return None
    left, top, bottom = LargePlot.left, LargePlot.top, LargePlot.bottom
    finite = [point.finding.excess for point in points if point.finding.excess < math.inf]
    ceiling = math.ceil(math.log10(max([5, *finite])) + 0.3)
    step = (LargePlot.right - left) / len(points)

    def level(excess: float) -> int:
        return round(bottom - (bottom - top) * _height(excess, ceiling))

    stride = math.ceil((ceiling - _FLOOR) / 8)
    powers = [power for power in range(_FLOOR, ceiling + 1) if power % stride == 0]
    levels = [(level(10.0**power), f"1e{power}×" if power else "tolerance") for power in powers]
    groups, start = [], 0
    for group, members in groupby(point.group for point in points):
        count = len(list(members))
        groups.append((round(left + start * step), group if count * step > 7 * len(group) else ""))
        start += count
    name = module_label(blamed or "")
    culprit = name if len(name) <= 48 else f"…{name[-47:]}"
    bars = [
        Bar(
            x=round(left + (index + 0.5) * step, 1),
            y=min(level(point.finding.excess), bottom - 2),
            ok=point.finding.ok,
            title=f"{point.label}: {times(point.finding.excess)}",
            culprit=culprit if point.culprit else None,
        )
        for index, point in enumerate(points)
    ]
    return LargePlot(bars, round(min(0.8 * step, 28), 1), level(1), levels, groups)


def small_plot(outcome: Outcome) -> SmallPlot | None:
    """Lay out a plot without axes, whose top is the tolerance. None means there is nothing to draw."""
    points = _binned(_points(outcome), 50)
    if not points:
        return None
    step, full = SmallPlot.width // len(points), SmallPlot.height - SmallPlot.tolerance
    bars = [
        (index * step + step // 2, max(1, round(full * _height(point.finding.excess, 0))))
        for index, point in enumerate(points)
    ]
    return SmallPlot(bars, min(0.75 * step, 16))


def _height(excess: float, ceiling: int) -> float:
    """Return a height from 0 to 1, on a logarithmic axis that ends at `10 ** ceiling`."""
    power = math.log10(excess) if excess > 0 else _FLOOR
    return (min(max(power, _FLOOR), ceiling) - _FLOOR) / (ceiling - _FLOOR)


def _points(outcome: Outcome) -> list[Point]:
    """Return the traced layers if one of them differs, and otherwise the tensors that were judged."""
    first = first_to_differ(outcome.layers)
    if first:
        return [
            Point(
                f"{module_label(layer.event.call.module)} {layer.event.phase} {layer.event.path}".rstrip(),
                "backward" if layer.event.backward else "forward",
                layer.finding,
                layer.event == first[1] and outcome.culprit is not None,
            )
            for layer in outcome.layers
        ]
    prefix = f"{outcome.culprit}." if outcome.culprit else ""
    failed = [finding for finding in outcome.findings if not finding.ok and outcome.culprit is not None]
    marked = next((finding for finding in failed if finding.key.name.startswith(prefix)), None)
    return [Point(f.key, _group(f.key), f, f is marked) for f in outcome.findings]


def _group(key: Key) -> str:
    return f"step {step_key(key).step}" if key.kind == Kind.STEP else _GROUPS[key.kind]


def _binned(points: Sequence[Point], most: int) -> list[Point]:
    """Keep at most `most` points. Each run of neighbours gives its culprit or its worst, so no failure drops out."""
    count = min(len(points), most)
    runs = (points[index * len(points) // count : (index + 1) * len(points) // count] for index in range(count))
    return [max(run, key=lambda point: (point.culprit, point.finding.excess)) for run in runs]
