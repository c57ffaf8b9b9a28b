"""Runs a training loop on every rank, and merges the ranks' views into one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import nn

from goldens.distributed.executor import Engine, OnRank, setting_up
from goldens.distributed.world import World
from goldens.judge.golden import Golden
from goldens.loops.lane import LoopLane
from goldens.loops.runner import LoopRun, LoopRunner
from goldens.loops.watch import sketches
from goldens.numerics.summary import Summary, gap
from goldens.run.probes import Probe
from goldens.run.subject.builder import Subject
from goldens.run.subject.weights import Jitter
from goldens.spec.case import Case
from goldens.spec.keys import Key
from goldens.spec.lanes import Lane
from goldens.spec.loop_keys import Part, part_of


@dataclass(frozen=True, kw_only=True)
class _LoopOnRanks(LoopRunner):
    """Every rank calls it together, and gets the same run."""

    world: World

    def __call__(self, lane: Lane, *probes: Probe, jitter: Jitter | None = None) -> LoopRun:
        world = self.world
        with world.in_step(self.case.name):
            own = super().__call__(LoopLane(lane.device, lane.precision, world.rank, world.size), *probes)
        runs = world.exchange(replace(own, log=replace(own.log, first_calls={})))
        found = {key: [run.tensors[key] for run in runs if key in run.tensors] for run in runs for key in run.tensors}
        merged = {key: _merged(key, parts, self.truth or {}) for key, parts in found.items()}
        return replace(runs[0], tensors={key: summary for key, summary in merged.items() if summary is not None})


def loop_on_ranks(case: Case, golden: Golden, engine: Engine, world: World) -> LoopRunner:
    """The runner of a loop whose model an engine has wrapped."""

    def wrapped(subject: Subject) -> nn.Module:
        with setting_up(case, engine):
            return engine.wrap_for_loop(subject.module, world.mesh(subject.lane.device_type))

    executor = OnRank(engine, world, golden.tensors, {})  # A loop runs itself, so this only names the run.
    return _LoopOnRanks(case, golden.tensors, golden.draws, executor, wrap=wrapped, world=world)


def _merged(key: Key, parts: list[Summary], truth: Mapping[Key, Summary]) -> Summary | None:
    """Batches add up, and yielded values are put together. Of anything else, the furthest from the truth counts."""

    def error(summary: Summary) -> float:
        return gap(truth[key], summary).distance if key in truth else 0.0

    part = part_of(key)
    alike = len({(summary.shape, summary.buckets) for summary in parts}) == 1
    if part and part.is_clue:
        # What is named by a count of calls says nothing of one process, which made other calls.
        adds_up = alike and part in (Part.INPUT, Part.OUTPUT) and not key.endswith((" time)", " times)"))
        return reduce(sketches.total, parts) if adds_up else None
    if part == Part.YIELD and (wholes := _wholes(parts, alike)):
        return min(wholes, key=error)
    # Often one rank alone keeps an average up to date.
    return parts[0] if part == Part.AVERAGE else max(parts, key=error)


def _wholes(parts: list[Summary], alike: bool) -> list[Summary]:
    """What one process may have yielded for the ranks' values: their mean, their sum, or all their rows."""
    wholes = []
    if alike:
        total = reduce(sketches.total, parts)
        wholes += [sketches.with_values(total, sketches.values_of(total) / len(parts)), total]
    if all(part.shape and not part.buckets for part in parts):
        values = [sketches.values_of(part).reshape(part.shape or ()) for part in parts]
        if len({each.shape[1:] for each in values}) == 1:
            wholes.append(sketches.kept({"": torch.from_numpy(np.concatenate(values))})[""])
    return wholes
