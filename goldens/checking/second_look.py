"""Tells a GPU's own rounding from a fault of the model, once a lane has failed there."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from goldens.judge.compare import Finding
from goldens.judge.golden import Golden
from goldens.judge.outcome import AnyOutcome, Verdict
from goldens.run.dispatch.gpu_habits import Habit, looking_for_habits
from goldens.run.runner import Runner
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.lanes import Lane
from goldens.tolerance.constants import HARMFUL_ERROR

T = TypeVar("T")

_MOST_EXPLAINED = {Habit.TANH_GELU: 0.01, Habit.BETAS: 0.01, Habit.MASKED_ROWS: math.inf}
"""The habits that explain less than that, or more. What a masked row holds is arbitrary."""


def second_look(run: Runner, golden: Golden, lane: Lane, judge: Callable[[], T]) -> tuple[T, dict[Habit, str]] | None:
    """If the lane meets habits of its device, call `judge` with those avoided. Gives its answer, and the habits.

    A golden that was recorded or calibrated on the device has measured them already.
    """
    if lane.device_type in ("cpu", golden.device) or lane.column in golden.tolerances:
        return None
    with looking_for_habits() as habits:
        run.attempt(lane)
    if not habits.met:
        return None
    with looking_for_habits(avoided=frozenset(habits.met)):
        again = attempt(run.case, judge)
    return None if isinstance(again, CannotRun) else (again, habits.met)


def with_second_look(run: Runner, golden: Golden, judge: Callable[[], AnyOutcome]) -> AnyOutcome:
    """The verdict of `judge`, which is called once more if it fails in a way that a habit might explain."""
    first = judge()
    is_numeric = first.verdict in (Verdict.PRECISION, Verdict.CHANGED, Verdict.MATH)
    again = second_look(run, golden, first.lane, judge) if is_numeric else None
    return with_habits(again[0], first.findings, again[1]) if again else first


def with_habits(second: AnyOutcome, as_written: Sequence[Finding], habits: dict[Habit, str]) -> AnyOutcome:
    """The lane's verdict, from that of its second look and from the findings of its real kernels."""
    cause = f"on {second.lane.device_type}, torch's " + "; ".join(f"{name} {habit}" for habit, name in habits.items())
    if not second.ok:
        return second.noting(f"{cause}. That is not the cause: these figures are without it")
    limit = max(_MOST_EXPLAINED.get(habit, HARMFUL_ERROR) for habit in habits)
    if any(each.error == math.inf or (each.beyond_rounding and each.error > limit) for each in as_written):
        note = f"{cause}. That alone ruins the result: compute that part in fp32, and cast what it gives"
        return replace(second, verdict=Verdict.PRECISION, findings=list(as_written)).noting(note)
    return second.noting(f"{cause}. Apart from that, the model matches")
