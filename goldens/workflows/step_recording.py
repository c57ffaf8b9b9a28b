"""Measures what a golden stores of its half-precision lanes' steps."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from goldens.capture.user_code import CannotRun, attempt
from goldens.judge.golden import Golden
from goldens.judge.steps import (
    ANY_ERROR,
    KERNEL_FLOOR,
    RECORDED_MARGIN,
    SMALL,
    RecordedSteps,
    StepFinding,
    name_of,
    widens_bound,
)
from goldens.numerics.step_error import NO_ERROR, StepError, largest
from goldens.numerics.summary import gap
from goldens.report.steps import describe_step
from goldens.spec.case import Case
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP64, Lane, has_device
from goldens.workflows.observing import Observation, observe
from goldens.workflows.stepwise import HOOKS_FAIL, SteppedRun

_FAR_MORE = 1.5
"""A step is called noisy when it errs this many times as much as rounding explains."""
_ONE_ROUNDING = StepError(0.25, 0.0, 0.25)
_ALL_NOISE = 0.25
"""A step that errs by this share of its norm cannot be judged. It may hold uninitialised memory or other draws."""


def with_steps(case: Case, golden: Golden, own_runs: Mapping[Lane, Observation] | None = None) -> Golden:
    """The golden with the steps of each half-precision lane. `own_runs` are runs of the truth's model, if at hand."""
    steps = {}
    for precision in (precision for precision in golden.precisions if precision.half and case.stepwise):
        lane = Lane(case.truth_device, precision)
        run = _measured(case, golden, lane, case.reference is not None, (own_runs or {}).get(lane))
        if isinstance(run, str):
            steps[lane.column.general] = RecordedSteps(unavailable=run)
            continue
        general = RecordedSteps(_notable(_by_name(run), lane))
        if not case.reference:
            general = replace(general, noisy=_described(run.failures(RecordedSteps())))
        elif golden.model_ran and has_device(case.home_device):
            lane = Lane(case.home_device, precision)
            own = _measured(case, golden, lane, False)
            if isinstance(own, str):
                steps[lane.column] = RecordedSteps(unavailable=own)
            else:
                worse = _worse_than_reference(own, _by_name(run))
                steps[lane.column] = replace(general, own=_by_name(own), noisy=_described(worse))
        steps[lane.column.general] = general
    return replace(golden, steps=steps)


def calibrated_steps(case: Case, golden: Golden, lane: Lane) -> tuple[RecordedSteps, list[StepFinding]]:
    """A lane's steps with the model's own errors on that device added, and the steps that failed before that."""
    known = golden.steps_for(lane) or RecordedSteps()
    run = _measured(case, golden, lane, False)
    if isinstance(run, str):
        return RecordedSteps(unavailable=run), []
    failures, own = run.failures(known), _by_name(run)
    return RecordedSteps(
        errors=_merged(known.errors, _notable(own, lane)),
        own=_merged(known.own, own) if case.reference else {},
        noisy=known.noisy | _described(failures),
    ), failures


def _measured(
    case: Case, golden: Golden, lane: Lane, reference: bool, plain: Observation | None = None
) -> SteppedRun | str:
    """A lane's run with its steps measured, or why they cannot be."""
    if golden.truth != FP64:
        return "there is no fp64 run to follow it"
    run = attempt(case, partial(SteppedRun.of, case, golden, lane, reference=reference))
    if isinstance(run, CannotRun):
        return HOOKS_FAIL
    plain = plain or observe(case, lane, golden.tensors, draws=golden.draws, reference=reference)
    hooked, bounds = run.found.tensors, golden.bounds_for(lane)
    for key in golden.of_kind(Kind.OUTPUT).keys() & plain.tensors.keys():
        # A CPU repeats itself bit for bit. Another device may add in any order.
        allowed = 0.0 if lane.device_type == "cpu" else bounds[key].distance
        if key not in hooked or gap(plain.tensors[key], hooked[key]).distance > allowed:
            return "hooks change what the model computes"
    return run.measure() or run


def _worse_than_reference(run: SteppedRun, of_reference: Mapping[str, StepError]) -> list[StepFinding]:
    """The steps that round far more than the reference's. They may be honest, so they are named and do not fail."""
    findings = [
        StepFinding(step, error, largest(KERNEL_FLOOR, of_reference[name_of(step)].times(RECORDED_MARGIN)))
        for step, error in run.errors.items()
        if name_of(step) in of_reference and run.values[step].numel() >= SMALL
    ]
    return [finding for finding in findings if not finding.ok]


def _by_name(run: SteppedRun) -> dict[str, StepError]:
    errors: dict[str, StepError] = {}
    for step, error in run.errors.items():
        value = run.values[step]
        if value.numel() < SMALL and torch.equal(value, value.to(run.lane.dtype).to(value.dtype)):
            error = largest(error, _ONE_ROUNDING)  # It was rounded to half precision, however luckily.
        # Two decimals keep the file small, and equal where two machines differ in the last bits.
        rounded = StepError(*(math.ceil(100 * min(value, 1e9)) / 100 for value in error))
        errors[name_of(step)] = largest(errors.get(name_of(step), NO_ERROR), rounded)
    return errors


def _notable(errors: Mapping[str, StepError], lane: Lane) -> dict[str, StepError]:
    limit = _ALL_NOISE / torch.finfo(lane.dtype).eps
    return {
        name: error if error.distance < limit else ANY_ERROR for name, error in errors.items() if widens_bound(error)
    }


def _merged(first: Mapping[str, StepError], second: Mapping[str, StepError]) -> dict[str, StepError]:
    return {name: largest(first.get(name, NO_ERROR), second.get(name, NO_ERROR)) for name in {**first, **second}}


def _described(failures: list[StepFinding]) -> dict[str, float]:
    worst: dict[str, float] = {}
    for finding in (finding for finding in failures if finding.excess > _FAR_MORE):
        words = describe_step(finding.step)
        worst[words] = max(worst.get(words, 0.0), round(min(finding.excess, 1e9), 1))
    return worst
