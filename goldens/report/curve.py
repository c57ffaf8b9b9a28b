"""Lay out a training loop's loss against its golden's. plots.html.jinja draws it as SVG."""

import math
from dataclasses import dataclass

from goldens.judge.curve import CurvePoint
from goldens.judge.outcome import Outcome
from goldens.report.plot import Frame

_LEVELS = 4
_MOST_TICKS = 20


@dataclass(frozen=True)
class CurvePlot(Frame):
    """In SVG units. `expected`, `found` and `band` are the points of two lines and of a polygon."""

    name: str
    expected: str
    found: str
    band: str
    levels: list[tuple[float, str]]
    ticks: list[tuple[float, int]]
    first_bad: tuple[float, str] | None
    """Where the first step that differs is, and its label."""


def curve_plot(outcome: Outcome) -> CurvePlot | None:
    """None means that there is nothing to draw."""
    points = [point for point in outcome.curve.points if math.isfinite(point.expected)] if outcome.curve else []
    if not outcome.curve or len(points) < 2:
        return None
    found = [(point.step, point.found) for point in points if point.found is not None and math.isfinite(point.found)]
    values = [point.expected for point in points] + [value for _, value in found]
    margin = 0.1 * (max(values) - min(values)) or 0.1 * abs(values[0]) or 1.0
    low, high, last = min(values) - margin, max(values) + margin, max(points[-1].step, outcome.step or 0)

    def x(step: int) -> float:
        return round(CurvePlot.left + (CurvePlot.right - CurvePlot.left - 10) * step / last, 1)

    def y(value: float) -> float:
        share = (min(max(value, low), high) - low) / (high - low)
        return round(CurvePlot.bottom - (CurvePlot.bottom - CurvePlot.top) * share, 1)

    def line(pairs: list[tuple[int, float]]) -> str:
        return " ".join(f"{x(step)},{y(value)}" for step, value in pairs)

    def edge(sign: int, ordered: list[CurvePoint]) -> list[tuple[int, float]]:
        return [(point.step, point.expected + sign * point.allowed) for point in ordered]

    heights = [low + (high - low) * index / _LEVELS for index in range(_LEVELS + 1)]
    label = f"first differs at step {outcome.step}: {outcome.stage}"
    return CurvePlot(
        name=outcome.curve.name,
        expected=line([(point.step, point.expected) for point in points]),
        found=line(found),
        band=line(edge(1, points) + edge(-1, points[::-1])),
        levels=[(y(value), f"{value:.4g}") for value in heights],
        ticks=[(x(step), step) for step in range(0, last + 1, math.ceil((last + 1) / _MOST_TICKS))],
        first_bad=None if outcome.step is None else (x(outcome.step), label),
    )
