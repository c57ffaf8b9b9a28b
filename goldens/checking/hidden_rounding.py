"""Finds arithmetic that rounds to fp32 where promotion cannot reach it: in NumPy, or in an extension.

A true fp64 run answers a tiny change of its inputs linearly, so opposite changes cancel. One that rounds answers in
steps. Its fp64 results would differ between machines by fp32's rounding.
"""

from dataclasses import replace

from goldens.judge.golden import Golden
from goldens.numerics.summary import Summary, added, gap
from goldens.run.executors.eager import ForwardOnly
from goldens.run.runner import Runner
from goldens.run.subject.weights import Jitter
from goldens.run.user_code import CannotRun
from goldens.spec.keys import GRADIENTS, Kind
from goldens.spec.lanes import FP64, Column, Lane
from goldens.tolerance.results import wider

_CHANGE = 3e-8
"""Half of fp32's spacing, so it moves many roundings. Its square, which is what curvature adds, is below fp64's."""
_UNCANCELLED = 1e-2
"""The share of the movement that is left over in a run that rounds. A smooth one leaves about the change itself."""


def with_hidden_rounding(run: Runner, golden: Golden, port_on: str | None = None) -> Golden:
    """The golden with fp32's tolerances in its fp64 lane, if its fp64 run turns out to round.

    With `port_on`, the run is that of a `same_as` case's own model on that device, backward pass included.
    """
    if golden.truth != FP64:
        return golden
    lane = Lane(port_on or run.case.truth_device, FP64)
    run = run if port_on else replace(run, executor=ForwardOnly(), reference=True)
    up, down = (run.attempt(lane, jitter=Jitter(sign * _CHANGE, 0)) for sign in (1, -1))
    middle = run.attempt(lane) if port_on else golden
    if isinstance(up, CannotRun) or isinstance(down, CannotRun) or isinstance(middle, CannotRun):
        return golden
    narrow = replace(golden, options=replace(golden.options, widen={})).fp32_tolerances(lane.device)
    for key, truth in golden.of_kind(Kind.OUTPUT, *(GRADIENTS if port_on else ())).items():
        alike = all(key in found.tensors and found.tensors[key].shape == truth.shape for found in (up, down, middle))
        if truth.inexact and truth.size and alike:
            left = _uncancelled(middle.tensors[key], up.tensors[key], down.tensors[key])
            moved = gap(up.tensors[key], down.tensors[key]).distance
            # More than fp32 allows is a tie that flipped, and no rounding.
            if max(golden.truth_tolerances[key].distance, _UNCANCELLED * moved) < left < narrow[key].distance:
                tolerances = {key: wider(tolerance, narrow[key]) for key, tolerance in golden.truth_tolerances.items()}
                note = f"something outside torch rounds {key} to fp32, so the fp64 lane has fp32's tolerances"
                return replace(
                    golden, tolerances=golden.tolerances | {Column(FP64): tolerances}, notes=[*golden.notes, note]
                )
    return golden


def _uncancelled(truth: Summary, up: Summary, down: Summary) -> float:
    return gap(added(truth, truth), added(up, down)).distance
