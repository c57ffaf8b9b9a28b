"""Can this golden fail? Plants faults module by module, and finds the smallest that each lane catches."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from goldens.audit import faults
from goldens.audit.result import GRADIENT, OUTPUT, ROUNDING, WEIGHTS, Audit, Caught
from goldens.base.errors import GoldenError
from goldens.checking.as_recorded import as_recorded
from goldens.half.segmented_run import SegmentedRun, segmented_run
from goldens.judge.golden import Golden
from goldens.run.probes import Probe
from goldens.run.user_code import CannotRun
from goldens.spec.case import Case
from goldens.spec.keys import Kind
from goldens.spec.lanes import DTYPES, HALF, Lane
from goldens.verbs.kinds import kind_of

SIZES = (*(float(f"{digit}e{power}") for power in range(-16, 0) for digit in (1, 3)), 1.0)


def audit(case: Case, golden: Golden, lanes: Sequence[Lane]) -> Audit:
    """Raises GoldenError unless the case passes in every lane: a failing test would seem to catch every fault."""
    case, golden = as_recorded(case, golden)
    auditors = [_Auditor(case, golden, lane) for lane in lanes]
    caught = {str(auditor.lane): {name: auditor.caught(name) for name in auditor.modules} for auditor in auditors}
    modules = {name: traits for auditor in auditors for name, traits in auditor.modules.items()}
    seen = {name for rows in caught.values() for name, row in rows.items() if any(row.values())}
    unreached: dict[str, str] = {}
    unknown: dict[str, str] = {}
    for name, traits in reversed(modules.items()):  # Children first, since a fault in one is a fault in its parent.
        if name in seen or any(_is_inside(other, name) for other in seen):
            continue
        if any(auditor.sees_garbage(name) for auditor in auditors):
            seen.add(name)
        elif any(name in auditor.called for auditor in auditors):
            unreached[name] = "it is called, but nothing that is checked depends on what it returns"
        elif not traits.weighted and any(name in auditor.unhookable for auditor in auditors):
            unknown[name] = "it bears no hook and has no weights"
        elif not traits.weighted and any(name in auditor.tensorless for auditor in auditors):
            unknown[name] = "it returns no tensor and has no weights"
        elif traits.inert:
            unknown[name] = "it is never called, and holds no arithmetic to test"
        elif not any(_is_inside(other, name) for other in unknown) or any(_is_inside(o, name) for o in unreached):
            unreached[name] = "it is never called, or only on empty tensors"
    unreached, unknown = (dict(reversed(found.items())) for found in (unreached, unknown))
    for name in (name for name in modules if name not in unreached):
        for index in range(modules[name].experts):
            if not any(auditor.sees_expert(name, index) for auditor in auditors):
                unreached[f"{name}[{index}]"] = "nothing that is checked depends on this expert's weights"
    return Audit(case.name, caught, unreached, unknown)


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))


def smallest_caught(excess_at: Callable[[float], float], guess: float, noise: float) -> float | None:
    """The least of SIZES whose error is over the tolerance. `noise` is the excess of a run with no fault.

    Error is nearly proportional to a small fault, so one run predicts the answer. Where it does not, this bisects.
    """
    missed, caught, index = -1, len(SIZES), min(bisect_left(SIZES, guess), len(SIZES) - 1)
    while caught - missed > 1:
        excess = excess_at(SIZES[index])
        missed, caught = (missed, index) if excess > 1 else (index, caught)
        predicted = bisect_left(SIZES, SIZES[index] / excess) if min(2 * noise, 1) < excess < math.inf else None
        if predicted == caught == index:
            break
        if predicted is not None and missed < predicted < caught:
            index = predicted
        else:
            index = caught - 1 if caught >= len(SIZES) - 1 else (missed + caught) // 2
    return SIZES[caught] if caught < len(SIZES) else None


class _Auditor:
    """One case in one lane."""

    def __init__(self, case: Case, golden: Golden, lane: Lane) -> None:
        checker = kind_of(case).checker(case, golden)
        self.run, self.golden, self.lane = checker.runner.of(case, golden), golden, lane
        self.called: set[str] = set()
        self.differentiable: set[str] = set()
        self.tensorless: set[str] = set()
        inventory = faults.Inventory()
        self.noise = self._excess(inventory)
        if self.noise > 1 or checker.precheck(lane) is not None:
            result = checker.check(lane)
            why = "it gives other results when torch.compile is off" if result.ok else f"it fails as it is.\n{result}"
            raise GoldenError(f"{case.name} cannot be audited in {lane}: {why}")
        self.modules = inventory.modules
        self.unhookable = {name for name, traits in self.modules.items() if name and traits.scripted}
        hookable = [name for name in self.modules if name not in self.unhookable]
        if not self._bears_hooks(hookable):
            self.unhookable |= {name for name in hookable if not self._bears_hooks([name])}
            self.called -= self.unhookable
        self.guesses = dict.fromkeys(
            (OUTPUT, GRADIENT, WEIGHTS), 3 * torch.finfo(lane.dtype).eps if lane.half else 1e-5
        )

    def caught(self, name: str) -> Caught:
        if name not in self.called:
            if not self.modules[name].weighted:
                return {}
            return {WEIGHTS: self._smallest(WEIGHTS, lambda size: self._weights(name, partial(faults.scaled, size)))}
        row: Caught = {OUTPUT: self._smallest(OUTPUT, lambda size: self._output(name, partial(faults.scaled, size)))}
        if name in self.differentiable:
            row[GRADIENT] = self._smallest(
                GRADIENT, lambda size: self._output(name, partial(faults.scaled_gradient, size))
            )
        if not self.lane.half:
            trips = (half for half in HALF if self._output(name, partial(faults.rounded, DTYPES[half])) > 1)
            row[ROUNDING] = next(trips, None)
        return row

    def sees_garbage(self, name: str) -> bool:
        if name in self.called:
            return self._output(name, faults.garbled) > 1
        return name in self.modules and self.modules[name].weighted and self._weights(name, faults.garbled) > 1

    def sees_expert(self, name: str, index: int) -> bool:
        return name in self.modules and self._weights(name, partial(faults.garbled_expert, index)) > 1

    def _smallest(self, kind: str, excess_at: Callable[[float], float]) -> float | None:
        size = smallest_caught(excess_at, self.guesses[kind], self.noise)
        if size and size < SIZES[-1]:  # Neighbours have much the same answer.
            self.guesses[kind] = size
        return size

    def _bears_hooks(self, names: Sequence[str]) -> bool:
        """Plants faults of size 0, which must pass, and notes which modules they reach."""

        def note(name: str, tensor: Tensor) -> Tensor:
            self.called.add(name)
            if tensor.requires_grad:
                self.differentiable.add(name)
            return faults.scaled_gradient(0.0, faults.scaled(0.0, tensor))

        notes = {name: partial(note, name) for name in names}
        return self._excess(faults.OutputFaults(notes, self.tensorless)) <= 1

    def _output(self, name: str, fault: faults.Planted) -> float:
        # The fault is in this lane alone, so a half-precision lane's segments can see it too.
        return self._excess(faults.OutputFaults({name: fault}, self.tensorless), segments=True)

    def _weights(self, name: str, fault: faults.Planted) -> float:
        # A spoilt buffer would give itself away, whether or not the model uses it.
        return self._excess(faults.WeightFault(name, fault), buffers=False)

    def _excess(self, probe: Probe, buffers: bool = True, segments: bool = False) -> float:
        """The worst error over tolerance in one run. Above 1, the test would fail."""
        segmented = segmented_run(self.run, self.golden, self.lane, probe) if segments else None
        found = segmented.found if isinstance(segmented, SegmentedRun) else self.run.attempt(self.lane, probe)
        if isinstance(found, CannotRun):
            return math.inf
        comparison = self.run.compare(self.golden, self.lane, found)
        judged = [finding for finding in comparison.findings if buffers or finding.key.kind != Kind.BUFFER]
        excess = replace(comparison, findings=judged).excess
        if excess <= 1 and isinstance(segmented, SegmentedRun) and not segmented.measure():
            return max(excess, segmented.worst_excess())
        return excess
