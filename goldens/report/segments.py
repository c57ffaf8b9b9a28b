"""Half precision's segments in words."""

from collections.abc import Sequence

from goldens.base.wording import counted, module_label, printable
from goldens.judge.golden import Golden
from goldens.judge.indices import WrongIndices
from goldens.numerics.segment_error import MEASURES
from goldens.spec.events import Crossing, Event, Segment
from goldens.tolerance.segments import SegmentFinding

_PHASES = {
    Crossing.ENTERED: "the input of",
    Crossing.RETURNED: "the output of",
    Crossing.GRAD_ENTERED: "the gradient into",
    Crossing.GRAD_RETURNED: "the gradient out of",
}


def describe_segment(segment: Segment) -> str:
    """Name a segment by the tensor that it ends in."""
    if not isinstance(segment, Event):
        return str(segment)
    which = "" if segment.path in ("", "0") else f" ({segment.path})"
    return f"{_PHASES[segment.phase]} {module_label(segment.call.module)}{which}"


def segments_table(failures: Sequence[SegmentFinding], limit: int) -> list[str]:
    """The first failed segments of a run, with errors and tolerances in machine epsilons."""
    names = [printable(describe_segment(finding.segment)) for finding in failures[:limit]]
    title = f"{counted(len(failures), 'segment')} failed, ending in"
    width = max(map(len, [title, *names]))
    rows = [f"{name:{width}} {_figures(finding)}".rstrip() for name, finding in zip(names, failures, strict=False)]
    return [f"{title:{width}} {'error':>8} {'allowed':>8} (in machine epsilons)", *rows]


def _figures(finding: SegmentFinding) -> str:
    if isinstance(finding, WrongIndices):
        return f"{finding.error.distance:8.0f} {0:8} elements that no near-tie explains"
    index = finding.measure
    return f"{finding.error[index]:8.3g} {finding.allowed[index]:8.3g} {MEASURES[index]}"


def segment_remarks(golden: Golden, limit: int | None = None) -> list[str]:
    """The lanes that are judged end to end only, and the segments that were already noisy at recording."""
    remarks = []
    for column, segments in golden.segments.items():
        if segments.unavailable:
            remarks.append(f"{column} is judged end to end only: {segments.unavailable}")
        noisy = sorted(segments.noisy.items(), key=lambda item: -item[1])
        remarks += [
            f"NOISY in {column}: {segment} already loses {excess:g} times what rounding explains"
            for segment, excess in noisy[:limit]
        ]
        if limit is not None and len(noisy) > limit:
            remarks.append(
                f"NOISY in {column}: {counted(len(noisy) - limit, 'more segment')}, which `goldens show` lists"
            )
    return remarks
