"""Spots a likely rename behind a "structure" failure, and tries it."""

from collections.abc import Callable
from dataclasses import replace

from goldens.base.errors import GoldenError
from goldens.judge.golden import Golden
from goldens.judge.new_names import likely_renames
from goldens.judge.outcome import Outcome, RenameTrial
from goldens.numerics.summary import Summary
from goldens.run.subject.builder import Subject, with_subject
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane


def _weights_of(subject: Subject) -> tuple[dict[Key, Summary], list[list[str]]]:
    shapes = {
        key: Summary(tuple(t.shape)) for key, t in subject.setup.items() if key.kind == Kind.WEIGHT and t is not None
    }
    return shapes, subject.ties


def tried_rename(case: Case, stored: Golden, lane: Lane, check: Callable[[Case], Outcome]) -> RenameTrial | None:
    """The first likely rename under which the case passes, or else the likeliest. `stored` is the golden on file."""
    trials = []
    for renames in likely_renames(stored, *with_subject(case, lane, _weights_of)):
        try:
            trials.append(RenameTrial(renames, check(replace(case, renamed=renames))))
        except GoldenError:  # The guess was wrong, which leaves the failure as it is.
            continue
        if trials[-1].outcome.ok:
            return trials[-1]
    return trials[0] if trials else None
