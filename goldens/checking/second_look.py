"""Tells a GPU's own rounding from a fault of the model, once a lane has failed there."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from goldens.judge.compare import Finding
from goldens.judge.golden import Golden
from goldens.judge.outcome import AnyOutcome, Verdict
from goldens.run.dispatch.gpu_habits import Habit, looking_for_habits
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.case import Case
from goldens.spec.lanes import Lane

T = TypeVar("T")

_HARMFUL = 0.1
"""A tensor that is this far off is of no use to the user, whoever is at fault."""
_MOST_EXPLAINED = {Habit.TANH_GELU: 0.01, Habit.BETAS: 0.01, Habit.MASKED_ROWS: math.inf}
"""The habits that explain less than that, or more. What a masked row holds is arbitrary."""


def second_look(
    case: Case, golden: Golden, lane: Lane, run: Callable[[Lane], object], judge: Callable[[], T]
) -> tuple[T, dict[Habit, str]] | None:
    """If the lane meets habits of its device, call `judge` with those avoided. Gives its answer, and the habits.

    A golden that was recorded or calibrated on the device has measured them already.
    """
    if lane.device_type in ("cpu", golden.device) or lane.column in golden.bounds:
        return None
    with looking_for_habits() as habits:
        attempt(case, partial(run, lane))
    if not habits.met:
        return None
    with looking_for_habits(avoided=frozenset(habits.met)):
        again = attempt(case, judge)
    return None if isinstance(again, CannotRun) else (again, habits.met)


def with_second_look(
    case: Case, golden: Golden, run: Callable[[Lane], object], judge: Callable[[], AnyOutcome]
) -> AnyOutcome:
    """The verdict of `judge`, which is called once more if it fails in a way that a habit might explain."""
    first = judge()
    is_numeric = first.verdict in (Verdict.PRECISION, Verdict.CHANGED, Verdict.MATH)
    again = second_look(case, golden, first.lane, run, judge) if is_numeric else None
    return with_habits(again[0], first.findings, again[1]) if again else first


def with_habits(second: AnyOutcome, as_written: Sequence[Finding], habits: dict[Habit, str]) -> AnyOutcome:
    """The lane's verdict, from that of its second look and from the findings of its real kernels."""
    cause = f"on {second.lane.device_type}, torch's " + "; ".join(f"{name} {habit}" for habit, name in habits.items())
    if not second.ok:
        return replace(second, notes=[*second.notes, f"{cause}. That is not the cause: these figures are without it"])
    limit = max(_MOST_EXPLAINED.get(habit, _HARMFUL) for habit in habits)
    if any(each.error == math.inf or (each.beyond_rounding and each.error > limit) for each in as_written):
        note = f"{cause}. That alone ruins the result: compute that part in fp32, and cast what it gives"
        return replace(second, verdict=Verdict.PRECISION, findings=list(as_written), notes=[*second.notes, note])
    return replace(second, notes=list(dict.fromkeys([*second.notes, f"{cause}. Apart from that, the model matches"])))
