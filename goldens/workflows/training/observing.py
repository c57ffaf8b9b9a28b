"""Runs a case's loop once, and gives the summaries of its optimiser steps."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from goldens.capture.probes import Probe
from goldens.capture.subject import Subject
from goldens.capture.training.running import Looping, in_lane
from goldens.capture.training.steps import LoopLog
from goldens.capture.weights import Jitter
from goldens.numerics.summary import Summary
from goldens.spec.case import Case
from goldens.spec.keys import Key
from goldens.spec.lanes import Lane
from goldens.spec.training import LoopLane, Part, StepKey
from goldens.workflows.observing import Observation, observe

_MOST_RESCALINGS = 4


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
    wrap: Callable[[Subject], nn.Module] | None = None,
) -> LoopRun:
    """Build the model and run the loop. With no `truth`, this run is the truth.

    A scaler that overflows in this lane alone skips steps that the truth takes, and nothing after that could be
    compared. The scale does not change the math, so the loop then runs again with a lower one.
    """
    lane = loop_lane(lane)
    # Any probe makes the run eager, which the hooks need.
    probes = [_WatchDraws() if truth is None else Probe(), *probes]

    def run(scale_limit: float) -> LoopRun:
        executor = Looping(truth or (), clues, scale_limit, wrap)
        with in_lane(lane):
            given = observe(case, lane, truth, executor, probes, draws=draws, jitter=jitter)
        return LoopRun(given.tensors | executor.log.tensors, given.ties, given.facts, executor.log)

    def overflows(found: LoopRun) -> dict[int, float]:
        skips = found.log.skipped_at.items() if truth is not None and lane.half else ()
        return {step: scale for step, scale in skips if StepKey(step, Part.SKIPPED).key not in (truth or ())}

    first = last = run(math.inf)
    for _ in range(_MOST_RESCALINGS):
        limit = min(overflows(last).values(), default=0.0) / 4
        if not limit:
            break
        last = run(limit)
        if not overflows(last):
            remark = (
                f"the scaler overflowed at step {min(overflows(first))}, "
                f"so the loop was judged with a scale of at most {limit:g}"
            )
            return replace(last, remark=remark)
    return first
