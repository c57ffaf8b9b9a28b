"""Draws error over tolerance along a model's layers, as inline SVG."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from goldens.base.wording import module_label, printable
from goldens.judge.blame import first_to_differ
from goldens.judge.compare import Finding
from goldens.judge.outcome import Outcome
from goldens.spec import keys

_GROUPS = {keys.OUTPUT: "outputs", keys.GRAD: "gradients", keys.INPUT_GRAD: "gradients", keys.BUFFER: "buffers"}
_FLOOR = -3
"""Errors below a thousandth of the tolerance are all drawn alike."""


@dataclass(frozen=True)
class _Point:
    label: str
    group: str
    finding: Finding
    culprit: bool = False


def escape(text: str) -> str:
    return html.escape(printable(text))


def times(excess: float) -> str:
    """An error as a multiple of its tolerance."""
    return "∞" if excess == math.inf else f"{excess:.2f}×" if excess < 10 else f"{excess:.3g}×"


def large_plot(outcome: Outcome) -> str:
    """With axes, a tooltip on each bar, and the culprit marked."""
    points = _binned(_points(outcome), 200)
    if not points:
        return ""
    left, width, top, bottom = 64, 826, 28, 208
    finite = [point.finding.excess for point in points if point.finding.excess < math.inf]
    ceiling = math.ceil(math.log10(max([5, *finite])) + 0.3)
    step = width / len(points)
    thickness = min(0.8 * step, 28)

    def level(excess: float) -> int:
        return round(bottom - (bottom - top) * _height(excess, ceiling))

    parts = []
    stride = math.ceil((ceiling - _FLOOR) / 8)
    for power in (p for p in range(_FLOOR, ceiling + 1) if p % stride == 0):
        y, label = level(10.0**power), f"1e{power}×" if power else "tolerance"
        parts.append(f'<path class="rule" d="M{left} {y}h{width}"/>')
        parts.append(f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{label}</text>')
    start = 0
    for group, members in groupby(point.group for point in points):
        x, count = left + start * step, len(list(members))
        start += count
        parts.append(f'<path class="rule" d="M{x:.0f} {top}V{bottom + 18}"/>')
        if count * step > 7 * len(group):
            parts.append(f'<text x="{x + 4:.0f}" y="{bottom + 16}">{group}</text>')
    for index, point in enumerate(points):
        x, y = left + (index + 0.5) * step, min(level(point.finding.excess), bottom - 2)
        parts.append(
            f'<path class="{"within" if point.finding.ok else "over"}" d="M{x:.1f} {bottom}V{y}">'
            f"<title>{escape(point.label)}: {times(point.finding.excess)}</title></path>"
        )
        if point.culprit:
            parts.append(_marker(module_label(outcome.culprit or ""), x, y, x > left + width / 2))
    parts.append(f'<path class="limit" d="M{left} {level(1)}h{width}"/>')
    return _svg(900, 230, thickness, parts)


def small_plot(outcome: Outcome) -> str:
    """For a result that passed: a page holds hundreds of these, so all bars are one path."""
    points = _binned(_points(outcome), 50)
    if not points:
        return ""
    step = 200 // len(points)
    bars = "".join(
        f"M{index * step + step // 2} 44v-{max(1, round(40 * _height(point.finding.excess, 0)))}"
        for index, point in enumerate(points)
    )
    parts = [f'<path class="within" d="{bars}"/>', '<path class="limit" d="M0 4h200"/>']
    return _svg(200, 44, min(0.75 * step, 16), parts)


def _svg(width: int, height: int, thickness: float, parts: Sequence[str]) -> str:
    return (
        f'<svg viewBox="0 0 {width} {height}" stroke-width="{thickness:.1f}" role="img" '
        f'aria-label="Error over tolerance">{"".join(parts)}</svg>'
    )


def _marker(name: str, x: float, y: int, flip: bool) -> str:
    shown = name if len(name) <= 48 else f"…{name[-47:]}"
    return (
        f'<g class="culprit"><path d="M{x:.1f} 4V{y}"/><circle cx="{x:.1f}" cy="{y}" r="4"/>'
        f'<text x="{x + (-6 if flip else 6):.0f}" y="15" text-anchor="{"end" if flip else "start"}">'
        f"culprit: {escape(shown)}</text></g>"
    )


def _height(excess: float, ceiling: int) -> float:
    """From 0 to 1 on a logarithmic axis."""
    power = math.log10(excess) if excess > 0 else _FLOOR
    return (min(max(power, _FLOOR), ceiling) - _FLOOR) / (ceiling - _FLOOR)


def _points(outcome: Outcome) -> list[_Point]:
    """The traced events if one of them is the evidence, and otherwise the tensors that were judged."""
    first = first_to_differ(outcome.layers)
    if first:
        return [
            _Point(
                f"{module_label(layer.event.call.module)} {layer.event.phase} {layer.event.path}".rstrip(),
                "backward" if layer.event.backward else "forward",
                layer.finding,
                layer.event == first[1] and outcome.culprit is not None,
            )
            for layer in outcome.layers
        ]
    prefix = f"{outcome.culprit}." if outcome.culprit else ""
    failed = [finding for finding in outcome.findings if not finding.ok and outcome.culprit is not None]
    marked = next((finding for finding in failed if keys.name_of(finding.key).startswith(prefix)), None)
    return [_Point(f.key, _GROUPS[keys.kind_of(f.key)], f, f is marked) for f in outcome.findings]


def _binned(points: Sequence[_Point], most: int) -> list[_Point]:
    """Each run of neighbours is drawn as its culprit or its worst, so that no failure drops out."""
    count = min(len(points), most)
    runs = (points[index * len(points) // count : (index + 1) * len(points) // count] for index in range(count))
    return [max(run, key=lambda point: (point.culprit, point.finding.excess)) for run in runs]
