"""Runs a case's loop once, and gives the summaries of its optimiser steps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import nn

from goldens.judge.compare import Comparison, Finding, compare
from goldens.judge.golden import Golden, Tolerances
from goldens.loops.departure import loop_findings
from goldens.loops.equal_loops import of_equal_loop
from goldens.loops.executor import Looping
from goldens.loops.lane import in_lane, loop_lane
from goldens.loops.watch.nudges import Nudge
from goldens.loops.watch.steps import LoopLog, Plan
from goldens.numerics.summary import Summary
from goldens.run.probes import Probe
from goldens.run.runner import Observation, Runner
from goldens.run.subject.builder import Subject
from goldens.run.subject.weights import Jitter
from goldens.spec.keys import Key
from goldens.spec.lanes import Lane
from goldens.spec.loop_keys import Part, StepKey, is_judged, step_key

_MOST_RESCALINGS = 4
_FAR_ABOVE = 8
"""A run that has skipped steps has other weights, but its gradients are not this many times as large."""
_KEPT_FOR_GOOD = (Part.UPDATE, Part.STATE, Part.MOVED, Part.AVERAGE)


@dataclass(frozen=True)
class LoopRun(Observation):
    """`tensors` holds the weights that the loop was given, and all that its log has."""

    log: LoopLog
    remark: str = ""


@dataclass(frozen=True)
class LoopRunner(Runner):
    """Builds the model and runs the loop."""

    clues: bool = False
    """Whether to gather what only helps to place a failure."""
    nudge: Nudge | None = None
    wrap: Callable[[Subject], nn.Module] | None = None
    """Turns the model into what the loop is given."""

    def __call__(self, lane: Lane, *probes: Probe, jitter: Jitter | None = None) -> LoopRun:
        def run(scale_limit: float) -> LoopRun:
            looping = Looping(Plan(self.truth or {}, self.clues, scale_limit, self.nudge), self.wrap)
            with in_lane(loop_lane(lane)):
                given = Runner(self.case, self.truth, self.draws, looping)(loop_lane(lane), *probes, jitter=jitter)
            return LoopRun(given.tensors | looping.log.tensors, given.ties, given.facts, looping.log)

        if self.truth is None or not lane.half:
            return run(math.inf)
        return _past_overflows(run, self.truth, self.case.rules.as_written)

    def compare(self, golden: Golden, lane: Lane, found: Observation, as_fp32: bool = False) -> Comparison:
        """The findings are those of the optimiser steps, in the order of time."""

        def of_steps(tolerances: Tolerances) -> list[Finding]:
            findings = loop_findings(golden, tolerances, found.tensors)
            return of_equal_loop(findings, golden, tolerances, found.tensors) if self.case.same_as else findings

        return compare(golden, lane, found, kinds=(), as_fp32=as_fp32, more=of_steps)


def as_loop_run(found: Observation) -> LoopRun:
    """A run of a LoopRunner, as it comes back from code that serves every kind of case."""
    assert isinstance(found, LoopRun)
    return found


def _past_overflows(run: Callable[[float], LoopRun], truth: Mapping[Key, Summary], as_written: bool) -> LoopRun:
    """Make a run of mixed precision. `run` takes a limit on the loss scale.

    A scaler that overflows in this lane alone skips steps that the truth takes, and nothing after that could be
    compared. The scale does not change the math, so the loop then runs again with a lower one. That stands for the run
    as written only if the scaler would have come down to it.
    """

    def overflows(found: LoopRun) -> dict[int, float]:
        skips = found.log.skipped_at.items()
        return {step: scale for step, scale in skips if StepKey(step, Part.SKIPPED).key not in truth}

    def never_recovers(scales: dict[int, float]) -> str | None:
        higher = _FAR_ABOVE * min(scales.values())
        if higher >= max(scales.values()) or overflows(run(higher)):
            return None
        return (
            f"the loop still overflows at a scale of {min(scales.values()):g}, though it would not if it began at "
            f"{higher:g}. Clear the gradients after a step that is skipped"
        )

    first = last = run(math.inf)
    if as_written and overflows(first) and (held := first.log.scale_held_at) is not None:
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
            if as_written and (harm := _spoilt(first, last) or never_recovers(overflows(first))):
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
