"""A case as a test class declares it: its golden's place and every check that it asks for."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from goldens.base.errors import CaseError
from goldens.checking.result import Result
from goldens.invariants.invariant import Invariant
from goldens.invariants.runs import refuse_loop
from goldens.run.executors.compiled import Compiled
from goldens.run.executors.deployed import Backend, Deployed
from goldens.spec.case import Case
from goldens.spec.lanes import FP32, FP64, Lane
from goldens.timing.cases import TimingResult, check_timing, timed
from goldens.verbs.check import check_lane


@dataclass(frozen=True)
class Check:
    """One lane of a case, run in one way. In a GoldenCase, each check is a test."""

    lane: Lane
    via: str
    """Empty for a plain eager run."""
    run: Callable[[Any], Result | TimingResult]
    """It is given the golden, unless it needs none."""
    needs_golden: bool = True

    @property
    def label(self) -> str:
        return f"{self.lane} {self.via}".rstrip()

    @property
    def method_suffix(self) -> str:
        return re.sub(r"\W+", "_", f"{self.lane.device} {self.lane.precision} {self.via}".rstrip())


@dataclass(frozen=True)
class Declared:
    """A case, the file that it is held to, and its checks."""

    case: Case
    path: Path
    checks: list[Check]


def checks_of(case: Case, backends: Sequence[Backend], invariants: Sequence[Invariant]) -> list[Check]:
    """Every check of a case that runs in this process."""
    if not isinstance(backends, list | tuple) or not all(
        not isinstance(backend, type) and isinstance(getattr(backend, "name", None), str) and hasattr(backend, "run")
        for backend in backends
    ):
        raise CaseError(
            f"{case.name}: backends must be a list of objects with a name and run(), such as [goldens.export.C()]."
        )
    if backends and case.loop:
        raise CaseError(f"{case.name}: back ends cannot train. List them on a GoldenCase of the same model.")
    if backends and case.train:
        raise CaseError(
            f"{case.name}: back ends run the forward pass in eval mode. List them on a case without train=True."
        )
    lanes = case.lanes
    checks = [Check(lane, "", partial(check_lane, case, lane=lane)) for lane in lanes]
    if case.compile:
        # fp64 needs the mode that promotes each operation, and no mode may be active in a compiled run.
        narrow = [lane for lane in lanes if lane.precision != FP64]
        checks += [
            Check(lane, "compiled", partial(check_lane, case, lane=lane, executor=Compiled())) for lane in narrow
        ]
    deployed = Lane("cpu", FP32)
    checks += [
        Check(deployed, b.name, partial(check_lane, case, lane=deployed, executor=Deployed(b))) for b in backends
    ]
    checks += [
        Check(lane, f"{part} time", partial(check_timing, case, lane=lane, part=part)) for lane, part in timed(case)
    ]
    return checks + _invariant_checks(case, invariants)


def _invariant_checks(case: Case, invariants: Sequence[Invariant]) -> list[Check]:
    if not isinstance(invariants, list | tuple) or not all(isinstance(each, Invariant) for each in invariants):
        raise CaseError(f"{case.name}: invariants must be a list such as [goldens.invariants.Causal()].")
    if invariants:
        refuse_loop(case)
    names = [each.name for each in invariants]

    def check(invariant: Invariant, device: str, golden: None) -> Result:
        return invariant.check(case, device)

    checks = []
    for index, invariant in enumerate(invariants):
        earlier = names[:index].count(invariant.name)
        via = f"{invariant.name} {earlier + 1}" if earlier else invariant.name
        # Each counts as a check of the case's widest lane.
        lanes = (Lane(device, case.precisions[0]) for device in case.devices)
        checks += [Check(lane, via, partial(check, invariant, lane.device), needs_golden=False) for lane in lanes]
    return checks


def parallel_checks_of(case: Case, parallel: object, owner: type) -> list[Check]:
    """`owner` is the class that declares the case, which other processes import."""
    if not isinstance(parallel, list | tuple) or not all(
        not isinstance(way, type) and hasattr(way, "ranks") and hasattr(way, "check") for way in parallel
    ):
        raise CaseError(f"{case.name}: parallel must be a list such as [goldens.distributed.DDP()].")
    return [
        Check(lane, way.name, partial(way.check, case, lane=lane, owner=owner))
        for way in parallel
        for lane in case.lanes
    ]
