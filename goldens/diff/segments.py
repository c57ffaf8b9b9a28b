"""What changed between the half-precision segments of two goldens."""

from collections.abc import Iterator

from goldens.judge.golden import Golden
from goldens.numerics.segment_error import NO_ERROR, SegmentError
from goldens.spec.lanes import Column
from goldens.tolerance.constants import SMALL
from goldens.tolerance.segments import RecordedSegments, Response, segment_tolerance


def segment_facts(old: Golden, new: Golden) -> list[str]:
    """The lanes that gained or lost their segments, and the segments that became noisy or stopped being so."""
    facts = []
    for column in {**old.segments, **new.segments}:
        before, after = _judged(old, column), _judged(new, column)
        if (before is None) != (after is None):
            facts.append(f"{column} is {'no longer' if after is None else 'now'} judged segment by segment")
        was, now = (segments.noisy if segments else {} for segments in (before, after))
        facts += [f"NOISY in {column}: {segment}" for segment in now if segment not in was]
        facts += [f"no longer noisy in {column}: {segment}" for segment in was if after and segment not in now]
    return facts


def widened_segments(old: Golden, new: Golden) -> Iterator[tuple[str, str, float, float]]:
    """Each segment that may now err more: its column, name, and old and new tolerance in machine epsilons."""
    for column in {**old.segments, **new.segments}:
        before, after = _judged(old, column), _judged(new, column)
        if before and after:
            for name in {**after.errors, **before.own}:
                growth = [
                    pair for pair in zip(_bound(before, name), _bound(after, name), strict=True) if pair[1] > pair[0]
                ]
                yield from ((column, f"segment {name}", was, now) for was, now in growth[:1])


def _judged(golden: Golden, column: Column) -> RecordedSegments | None:
    segments = golden.segments_of(column)
    return None if segments is None or segments.unavailable else segments


def _bound(segments: RecordedSegments, name: str) -> SegmentError:
    return segment_tolerance(segments.errors.get(name, NO_ERROR), segments.own.get(name), Response(), SMALL)
