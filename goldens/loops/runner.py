"""Runs a case's loop once, and gives the summaries of its optimiser steps."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from goldens.loops.executor import Looping, in_lane
from goldens.loops.watch.nudges import Nudge
from goldens.loops.watch.steps import LoopLog, Plan
from goldens.numerics.summary import Summary
from goldens.run.build.subject import Subject
from goldens.run.build.weights import Jitter
from goldens.run.probes import Probe
from goldens.run.runner import Observation, observe
from goldens.spec.case import Case
from goldens.spec.keys import Key
from goldens.spec.lanes import Lane
from goldens.spec.loop_keys import LoopLane, Part, StepKey, is_judged, step_key
from goldens.store import limits

_MOST_RESCALINGS = 4
_FAR_ABOVE = 8
"""A run that has skipped steps has other weights, but its gradients are not this many times as large."""
_KEPT_FOR_GOOD = (Part.UPDATE, Part.STATE, Part.MOVED, Part.AVERAGE)


@dataclass(frozen=True)
class LoopRun(Observation):
    """`tensors` holds the weights that the loop was given, and all that its log has."""

    log: LoopLog
    remark: str = ""


class _WatchDraws(Probe):
    watches_draws = True


def loop_lane(lane: Lane) -> LoopLane:
    return lane if isinstance(lane, LoopLane) else LoopLane(lane.device, lane.precision)


def observe_loop(
    case: Case,
    lane: Lane,
    truth: Mapping[Key, Summary] | None,
    probes: Sequence[Probe] = (),
    *,
    draws: bool,
    clues: bool = False,
    jitter: Jitter | None = None,
    nudge: Nudge | None = None,
    wrap: Callable[[Subject], nn.Module] | None = None,
) -> LoopRun:
    """Build the model and run the loop. With no `truth`, this run is the truth.

    A scaler that overflows in this lane alone skips steps that the truth takes, and nothing after that could be
    compared. The scale does not change the math, so the loop then runs again with a lower one. That
    stands for the run as written only if the scaler would have come down to it.
    """
    lane = loop_lane(lane)
    probes = [_WatchDraws(), *probes] if truth is None else probes

    def run(scale_limit: float) -> LoopRun:
        executor = Looping(Plan(truth or {}, limits.MAX_TENSORS, clues, scale_limit, nudge), wrap)
        with in_lane(lane):
            given = observe(case, lane, truth, executor, probes, draws=draws, jitter=jitter)
        return LoopRun(given.tensors | executor.log.tensors, given.ties, given.facts, executor.log)

    def overflows(found: LoopRun) -> dict[int, float]:
        skips = found.log.skipped_at.items() if truth is not None and lane.half else ()
        return {step: scale for step, scale in skips if StepKey(step, Part.SKIPPED).key not in (truth or ())}

    def never_recovers(scales: dict[int, float]) -> str | None:
        higher = _FAR_ABOVE * min(scales.values())
        if higher >= max(scales.values()) or overflows(run(higher)):
            return None
        return (
            f"the loop still overflows at a scale of {min(scales.values()):g}, though it would not if it began at "
            f"{higher:g}. Clear the gradients after a step that is skipped"
        )

    first = last = run(math.inf)
    if case.rules.as_written and overflows(first) and (held := first.log.scale_held_at) is not None:
        remark = (
            f"the loss scale did not fall below {first.log.skipped_at[held]:g} after the overflow at step {held}. "
            "Keep one GradScaler for the whole loop, and call its update() after each step"
        )
        return replace(first, remark=remark)
    for _ in range(_MOST_RESCALINGS):
        limit = min(overflows(last).values(), default=0.0) / 4
        if not limit:
            break
        last = run(limit)
        if not overflows(last):
            if case.rules.as_written and (harm := _spoilt(first, last) or never_recovers(overflows(first))):
                return replace(first, remark=harm)
            remark = (
                f"the scaler overflowed at step {min(overflows(first))}, "
                f"so the loop was judged with a scale of at most {limit:g}"
            )
            return replace(last, remark=remark)
    return first


def _spoilt(first: LoopRun, lowered: LoopRun) -> str | None:
    """What an overflow has left in the run as written, which the run at a lower scale never met."""
    for key, summary in first.tensors.items():
        is_spoilt = any(summary.non_finite) and not any(lowered.tensors.get(key, Summary(())).non_finite)
        if is_spoilt and is_judged(key) and step_key(key).part in _KEPT_FOR_GOOD:
            return f"after an overflow, {key} is not finite"
    return None
