"""Turns every rank's view of a parallel run into one verdict."""

import math
from dataclasses import dataclass, field, replace

from goldens.checking.as_recorded import as_recorded
from goldens.checking.models import judge
from goldens.checking.result import Result
from goldens.decoding.runner import DecodingRunner
from goldens.distributed.batch_split import refuse_batch_statistics
from goldens.distributed.executor import Engine, OnRank
from goldens.distributed.loops import loop_on_ranks
from goldens.distributed.rank_weights import output_weights
from goldens.distributed.world import World
from goldens.judge.compare import finding
from goldens.judge.golden import Golden
from goldens.loops.verdict import LoopChecker, refuse_dropout
from goldens.numerics.summary import Summary
from goldens.run.probes import Probe
from goldens.run.runner import Observation
from goldens.run.subject.builder import Subject, with_subject
from goldens.run.subject.weights import Jitter
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.case import Case
from goldens.spec.keys import Key
from goldens.spec.lanes import Lane
from goldens.spec.loop_keys import Stage
from goldens.verbs.check import check_lane


def check_on_ranks(case: Case, golden: Golden, lane: Lane, engine: Engine, world: World) -> Result:
    """Every rank calls this, and every rank gets the same result."""
    case, golden = as_recorded(case, golden)
    world.exchange(None)  # Ranks arrive at different times, and an error has only a short while to reach them all.
    with world.in_step(case.name):
        lane = Lane(world.device(lane.device_type), lane.precision)
        result = (_check_loop if case.loop else _check_model)(case, golden, lane, engine, world)
        return world.exchange(result)[0]


def _check_model(case: Case, golden: Golden, lane: Lane, engine: Engine, world: World) -> Result:
    result = _judged(case, golden, lane, OnRank(engine, world, golden.tensors, {}))
    if result.ok or not _passes_alone(case, golden, lane, world):
        return result
    if engine.batch_dim is not None:  # The split itself may be the cause.
        weights = output_weights(case, golden, lane, engine.batch_dim, world)
        result = _judged(case, golden, lane, OnRank(engine, world, golden.tensors, weights)) if weights else result
    return result if result.ok else _only_in_parallel(result, world)


@dataclass(frozen=True, kw_only=True)
class _RunnerOnRanks(DecodingRunner):
    """Every rank calls it together, and gets the same run. Through any other executor, it runs one process."""

    golden: Golden
    disagreements: list[str] = field(default_factory=list)

    def __call__(self, lane: Lane, *probes: Probe, jitter: Jitter | None = None) -> Observation:
        case, executor = self.case, self.executor
        if not isinstance(executor, OnRank):
            return super().__call__(lane, *probes, jitter=jitter)

        def on_this_rank(subject: Subject) -> Observation:
            # Callers try again after some errors, which is safe only if all ranks do.
            with executor.world.in_step(case.name):
                return executor.observe(subject)

        with executor.world.in_step(case.name):
            own = with_subject(case, lane, on_this_rank, lazy=executor.engine.reads_own_shards)
            return _worst(own, self.golden, lane, executor.world, self.disagreements)


def _judged(case: Case, golden: Golden, lane: Lane, executor: OnRank) -> Result:
    run = _RunnerOnRanks(case, golden.tensors, golden.draws, executor, golden=golden)
    result = judge(run, golden, lane)
    return result if result.ok else result.noting(*run.disagreements[:1])


def _check_loop(case: Case, golden: Golden, lane: Lane, engine: Engine, world: World) -> Result:
    run = loop_on_ranks(case, golden, engine, world)
    result = LoopChecker(case, golden).verdict(run, lane)
    if result.ok or not _passes_alone(case, golden, lane, world):
        return result
    if result.stage != Stage.DATA:  # The ranks took the recorded rows between them.
        if golden.draws:
            refuse_dropout(case, run(lane).log, f"runs on {world.size} ranks")
        if engine.batch_dim is not None:
            with_subject(case, lane, refuse_batch_statistics)
    return _only_in_parallel(result, world)


def _only_in_parallel(result: Result, world: World) -> Result:
    note = f"one process still matches: the fault shows only on {world.size} ranks"
    return replace(result, only_in_parallel=True).noting(note)


def _passes_alone(case: Case, golden: Golden, lane: Lane, world: World) -> bool:
    result = attempt(case, lambda: check_lane(case, golden, lane))
    return all(world.exchange(not isinstance(result, CannotRun) and result.ok))


def _worst(own: Observation, golden: Golden, lane: Lane, world: World, disagreements: list[str]) -> Observation:
    """For each tensor, the copy that is furthest from the golden, whichever rank has it."""
    tolerances = golden.tolerances_for(lane)

    def excess(key: Key, found: Summary) -> float:
        truth = golden.tensors.get(key)
        if truth is None or truth.shape != found.shape:
            return math.inf
        return 0.0 if truth.values is None else finding(key, truth, found, tolerances[key]).excess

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
