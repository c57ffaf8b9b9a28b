"""Tells whether a loop's model is itself at fault, and where.

The loop's first calls of the model make an ordinary case. It is recorded in the loop's golden, and checked only
after a failure. So a module is blamed by the same means as anywhere else, and never for a weight that the loop spoilt.
"""

from collections.abc import Callable
from dataclasses import replace
from types import MethodType
from typing import Any

from torch import nn

from goldens.base.errors import GoldenError
from goldens.checking.models import ModelChecker
from goldens.judge.golden import Golden
from goldens.judge.outcome import Outcome, Verdict
from goldens.loops.lane import in_lane, loop_lane
from goldens.loops.watch.clues import copied
from goldens.loops.watch.steps import LoopLog
from goldens.run.hooks.modules import modules_of
from goldens.spec.case import ALLOWANCES, Case
from goldens.spec.keys import Kind
from goldens.spec.lanes import Column, Lane


def first_calls_case(case: Case, lane: Lane, log: LoopLog) -> Case:
    """The ordinary case of a run's first calls. It has only the lane of that run, whose tensors it holds."""

    def replay(model: nn.Module) -> list[Any]:
        modules = modules_of(model)
        return [modules[name](*args, **kwargs) for name, (args, kwargs) in copied(log.first_calls).items()]

    def model() -> Callable[..., Any]:
        with in_lane(loop_lane(lane)):
            return MethodType(replay, case.model())  # A module around the model would change the weights' names.

    ordinary = Case(
        case.name,
        model,
        tuple,
        train=True,
        weights=case.weights,
        cast=case.cast,
        gradients="parameters",
        dtypes=[lane.dtype],
        devices=[lane.device],
        allow=ALLOWANCES,
        budget=0,
        seed=case.seed,
        stepwise=False,
    )
    return ordinary.under(case.rules)


def fault_in_model(case: Case, golden: Golden, lane: Lane, log: LoopLog) -> Outcome | None:
    """The failure of the first calls, if their math has changed."""
    if lane.precision != golden.truth or not golden.of_kind(Kind.OUTPUT):
        return None
    ordinary = first_calls_case(case, lane, log)
    tensors = {key: summary for key, summary in golden.tensors.items() if key.kind != Kind.STEP}
    view = replace(
        golden,
        options=ordinary.stored_options,
        tensors=tensors,
        precisions=[golden.truth],
        renames=[],
        tolerances={Column(golden.truth): {key: golden.truth_tolerances[key] for key in tensors}},
    )
    try:
        outcome = ModelChecker(ordinary, view).check(lane)
    except GoldenError:  # The calls cannot be repeated outside the loop, so no module is named.
        return None
    is_cut = outcome.verdict == Verdict.STRUCTURE and outcome.location  # A detach that leaves a weight no gradient.
    return outcome if is_cut or outcome.verdict in (Verdict.MATH, Verdict.CHANGED) else None
