"""Finds the first optimiser step, and the first stage in it, at which a loop left its golden."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from goldens.judge.compare import Finding, finding
from goldens.judge.golden import Golden, Tolerances
from goldens.numerics.summary import Summary
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Column
from goldens.spec.loop_keys import Part, StepKey, call_name, is_judged, part_of, step_key

NEW, GONE, RESHAPED = "new", "gone", "another shape"
"""The remarks of findings that have no measured error."""
_RANKS = {part: rank for rank, part in enumerate(Part)}
_NAMED_BY_OPTIMISER = (Part.SETTING, Part.STATE)
"""Another implementation may have other names for these. The update shows whether it computes the same."""


@dataclass(frozen=True)
class Departure:
    """The first place at which a run differs, with every finding of that place."""

    step: int
    part: Part
    findings: list[Finding]

    @property
    def follows_model(self) -> bool:
        """Whether the step's calls of the model lead to it directly, so that they may explain it."""
        return self.part in (Part.SKIPPED, Part.GRAD, Part.BUFFER, Part.YIELD)

    @property
    def failed(self) -> list[Finding]:
        return sorted((each for each in self.findings if not each.ok), key=lambda each: -each.excess)


def count_steps(tensors: Mapping[Key, Summary]) -> int:
    return 1 + max((step_key(key).step for key in tensors if part_of(key) in (Part.UPDATE, Part.SKIPPED)), default=-1)


def loop_findings(golden: Golden, tolerances: Tolerances, found: Mapping[Key, Summary]) -> list[Finding]:
    """A finding for each tensor of the loop that can fail a check, in the order of time."""
    findings = []
    for key in sorted(filter(is_judged, {**golden.tensors, **found}), key=_place):
        truth, summary = golden.tensors.get(key), found.get(key)
        if truth is not None and tolerances[key].distance == math.inf:  # Calibration saw it come and go.
            continue
        if truth is not None and summary is not None:
            findings.append(tensor_finding(key, truth, summary, tolerances))
        elif step_key(key).part not in _NAMED_BY_OPTIMISER:
            findings.append(Finding(key, math.inf, 0.0, NEW if truth is None else GONE))
    return findings


def first_departure(findings: list[Finding]) -> Departure | None:
    first = next((each for each in findings if not each.ok), None)
    if first is None:
        return None
    step, part, _ = step_key(first.key)
    return Departure(step, part, [each for each in findings if step_key(each.key)[:2] == (step, part)])


def clue_to(
    departure: Departure, golden: Golden, tolerances: Tolerances, found: Mapping[Key, Summary]
) -> Departure | None:
    """What went wrong in the calls of the model that led to a departure, if anything did."""
    clue = first_clue(golden, tolerances, found, departure.step) if departure.follows_model else None
    # A weight that was frozen or thawed changes what backward makes, through no fault of the loss.
    other_weights = departure.part == Part.GRAD and any(each.remark in (NEW, GONE) for each in departure.failed)
    return None if clue and clue.part == Part.BACKWARD and other_weights else clue


def first_clue(golden: Golden, tolerances: Tolerances, found: Mapping[Key, Summary], step: int) -> Departure | None:
    """The first thing that the model received, returned or sent back differently in one step."""
    for key in found:
        part = part_of(key)
        if part and part.is_clue and part != Part.FIRST_INPUT and key in golden.tensors and step_key(key).step == step:
            clue = tensor_finding(key, golden.tensors[key], found[key], tolerances)
            if not clue.ok:
                # A copy that is wrong at its first call went wrong after the step before.
                is_earlier = step > 0 and key == StepKey(step, Part.COPY, call_name(0)).key
                return Departure(step - is_earlier, part, [clue])
    return None


def starts_alike(golden: Golden, tolerances: Tolerances, found: Mapping[Key, Summary]) -> bool:
    """Whether the very first call of the model got the recorded arguments."""
    was, now = ({key for key in tensors if part_of(key) == Part.FIRST_INPUT} for tensors in (golden.tensors, found))
    return was == now and all(tensor_finding(key, golden.tensors[key], found[key], tolerances).ok for key in was)


def cuts_batches_anew(golden: Golden, tolerances: Tolerances, found: Mapping[Key, Summary]) -> bool:
    """Whether the first step gave the model the recorded rows, but in calls of another size."""
    shared = [key for key in found if key.kind == Kind.STEP and key in golden.tensors and not step_key(key).step]
    firsts, sums = ([key for key in shared if step_key(key).part == part] for part in (Part.FIRST_INPUT, Part.INPUT))
    same_rows = all(tensor_finding(key, golden.tensors[key], found[key], tolerances).ok for key in sums)
    return same_rows and any(golden.tensors[key].shape != found[key].shape for key in firsts)


def blind_from(golden: Golden, column: Column) -> int | None:
    """The step from which rounding has grown so far that zeros would pass for every gradient and update."""
    blind, noise = set(golden.blind_tensors(column)[0]), golden.truth_tolerances
    judged = [key for key in golden.tensors if part_of(key) in (Part.GRAD, Part.UPDATE)]
    seeing = [key for key in judged if key not in blind and golden.tensors[key].norm > noise[key].distance]
    first = 1 + max((step_key(key).step for key in seeing), default=-1)
    return first if any(step >= first and part == Part.GRAD for step, part, _ in map(step_key, judged)) else None


def tensor_finding(key: Key, truth: Summary, found: Summary, tolerances: Tolerances) -> Finding:
    if (truth.shape, truth.buckets) != (found.shape, found.buckets):
        return Finding(key, math.inf, math.inf if tolerances[key].distance == math.inf else 0.0, RESHAPED)
    return finding(key, truth, replace(found, dtype=truth.dtype), tolerances[key])


def _place(key: Key) -> tuple[int, int]:
    step, part, _ = step_key(key)
    return step, _RANKS[part]
