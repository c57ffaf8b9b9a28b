"""Turns every rank's view of a parallel run into one verdict."""

import math
from dataclasses import replace

from goldens.capture.subject import Subject, with_subject
from goldens.capture.user_code import CannotRun, attempt
from goldens.distributed.running import Engine, OnRank
from goldens.distributed.training import loop_on_ranks
from goldens.distributed.world import World
from goldens.judge.compare import finding
from goldens.judge.golden import Golden
from goldens.numerics.summary import Summary
from goldens.spec.case import Case
from goldens.spec.keys import Key
from goldens.spec.lanes import Lane
from goldens.workflows.binding import bound
from goldens.workflows.checking import Result, check_lane, check_loop, judge
from goldens.workflows.observing import Observation


def check_on_ranks(case: Case, golden: Golden, lane: Lane, engine: Engine, world: World) -> Result:
    """Every rank calls this, and every rank gets the same result."""
    case, golden = bound(case, golden)
    disagreements: list[str] = []
    executor = OnRank(engine, world, golden.tensors)

    def on_this_rank(subject: Subject) -> Observation:
        # Callers try again after some errors, which is safe only if all ranks do.
        with world.in_step(case.name):
            return executor.observe(subject)

    def observe(lane: Lane) -> Observation:
        with world.in_step(case.name):
            return _worst(with_subject(case, lane, on_this_rank), golden, lane, world, disagreements)

    world.exchange(None)  # Ranks arrive at different times, and an error has only a short while to reach them all.
    with world.in_step(case.name):
        lane = Lane(world.device(lane.device_type), lane.precision)
        if case.loop:
            run = loop_on_ranks(case, golden, engine.name, engine.wrap_for_loop, world)
            result = check_loop(case, golden, lane, run, engine.name)
        else:
            result = judge(case, golden, lane, executor, observe)
        if not result.ok:
            result.notes.extend(disagreements[:1])
            if _passes_alone(case, golden, lane):
                result.notes.append(f"one process still matches: the fault shows only on {world.size} ranks")
                result = replace(result, only_in_parallel=True)
        return world.exchange(result)[0]


def _passes_alone(case: Case, golden: Golden, lane: Lane) -> bool:
    result = attempt(case, lambda: check_lane(case, golden, lane))
    return not isinstance(result, CannotRun) and result.ok


def _worst(own: Observation, golden: Golden, lane: Lane, world: World, disagreements: list[str]) -> Observation:
    """For each tensor, the copy that is furthest from the golden, whichever rank has it."""
    bounds = golden.bounds_for(lane)

    def excess(key: Key, found: Summary) -> float:
        truth = golden.tensors.get(key)
        if truth is None or truth.shape != found.shape:
            return math.inf
        return 0.0 if truth.values is None else finding(key, truth, found, bounds[key]).excess

    scores = world.exchange({key: excess(key, summary) for key, summary in own.tensors.items()})
    mine = {}
    for key, summary in own.tensors.items():
        by_rank = [score.get(key, -1.0) for score in scores]
        if by_rank.index(max(by_rank)) == world.rank:
            mine[key] = summary
        if min(by_rank) <= 1 < max(by_rank):
            wrong = ", ".join(str(rank) for rank, score in enumerate(by_rank) if score > 1)
            disagreements.append(f"the ranks disagree: {key} is wrong on rank {wrong} only")
    parts = world.exchange(replace(own, tensors=mine))
    tensors = {key: summary for part in parts for key, summary in part.tensors.items()}
    ties = next((part.ties for part in parts if part.ties != golden.ties), golden.ties)
    return Observation(tensors, ties, next((part.facts for part in parts if part.facts.narrow), parts[0].facts))
