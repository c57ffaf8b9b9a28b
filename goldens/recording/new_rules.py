"""Decides the rules of a new golden from what the model turns out to be, and says what was decided."""

import math
import statistics
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from goldens.base.errors import Refused
from goldens.base.wording import counted, module_label
from goldens.checking.refusals import WithinLimits
from goldens.judge.golden import Golden
from goldens.numerics.summary import Summary
from goldens.run.build.layer_constraints import padding_rows
from goldens.run.build.origins import Kept
from goldens.run.build.subject import Subject, with_subject
from goldens.run.probes import Probe
from goldens.run.runner import observe
from goldens.run.user_code import CannotRun, attempt
from goldens.spec import keys
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, Lane, require_device

_MOST_NAMED = 4
_MOST_SMALL_OUTPUTS = 8
_SMALL_SHARE = 1 / 256
"""An output with this share of the largest one's elements, or with just one, may drown in the backward pass."""
_DROWNS = 4
_LARGEST_EXPONENT, _SMALLEST_EXPONENT = 14, -6
"""Within these, an upstream gradient is a normal number in fp16."""


@dataclass(frozen=True)
class _Build:
    """What one build of the model showed."""

    kept: dict[str, Kept]
    seeded: list[str]
    held: list[str]
    in_eval: list[str]
    has_padding: bool

    @classmethod
    def of(cls, subject: Subject) -> "_Build":
        has_padding = any(True for _ in padding_rows(subject.module))
        return cls(subject.kept, subject.seeded, subject.held, subject.in_eval, has_padding)


def new_golden(case: Case, measure: Callable[[Case], Golden]) -> Golden:
    """Call `measure` with the case under the rules that suit its model. Older rules leave nothing to decide."""
    if not case.rules.as_written:
        return measure(case)
    require_device(case.truth_device)
    build = with_subject(case, Lane(case.truth_device, FP32), _Build.of, reference=True)
    case = case.under(replace(case.rules, kept=frozenset(map(case.seed_name, build.kept))))
    try:
        golden = measure(_with_balanced_outputs(case))
    except Refused as refusal:
        if not (build.has_padding and build.seeded) or case.rules.fills_padding:
            raise
        # Each norm that a row of zeros passes multiplies its gradient by 1 / sqrt(epsilon), which no lane may survive.
        try:
            golden = measure(_with_balanced_outputs(case.under(replace(case.rules, fills_padding=True))))
        except Refused:
            raise refusal from None
    return replace(golden, notes=[*_notes(build, golden), *golden.notes])


def _notes(build: _Build, golden: Golden) -> list[str]:
    notes = []
    for why in Kept:
        if names := [name for name, reason in build.kept.items() if reason == why]:
            notes.append(f"kept {counted(len(names), 'weight')} {why}: {_some(names)}")
    if Kept.HELD in build.kept.values():
        notes.append("if those weights are random, the next process will have others: declare weights='seeded'")
    if build.kept and build.seeded:
        notes.append(f"seeded the other {counted(len(build.seeded), 'weight')}: {_some(build.seeded)}")
    if build.held:
        notes.append(
            f"seeded {counted(len(build.held), 'weight')} that existed before model() was called and seemed new: "
            f"{_some(build.held)}. If they are trained, declare weights='keep'"
        )
    if build.in_eval:
        notes.append(f"model() left in eval mode, where it stays: {_some(list(map(module_label, build.in_eval)))}")
    if golden.rules.fills_padding:
        notes.append("padding rows are seeded like the others, since a row of zeros cannot be recorded in every lane")
    if golden.writes:
        notes.append(f"the model writes to {_some([Key(Kind.INPUT, name) for name in golden.writes])}")
    return notes


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _with_balanced_outputs(case: Case) -> Case:
    """The case with upstream gradients under which a small output, such as a loss, counts as much as the large ones."""
    if case.loop or case.loss or case.gradients == "none":
        return case
    found = _run(case, silenced=())
    sizes = {key.name: s.size for key, s in found.items() if key.kind == Kind.OUTPUT and s.inexact and s.size}
    largest = max(sizes.values(), default=0)
    small = [name for name, size in sizes.items() if size < largest and size <= max(1, _SMALL_SHARE * largest)]
    small = small[:_MOST_SMALL_OUTPUTS]
    of_large = _run(case, silenced=small) if small else {}
    exponents = {name: _exponent(of_large, _run(case, silenced=sizes.keys() - {name})) for name in small}
    shift = max(min(_LARGEST_EXPONENT - max(exponents.values(), default=0), 0), _SMALLEST_EXPONENT)
    factors = {name: 2.0 ** min(exponents.get(name, 0) + shift, _LARGEST_EXPONENT) for name in sizes}
    return case.under(replace(case.rules, upstream={name: factor for name, factor in factors.items() if factor != 1}))


def _run(case: Case, silenced: Collection[str]) -> dict[Key, Summary]:
    """The results of an eager fp32 run in which some outputs send no gradient back. There are none if it raises."""
    case = replace(case, budget=0).under(replace(case.rules, upstream=dict.fromkeys(silenced, 0.0)))
    run = partial(
        observe, case, Lane(case.truth_device, FP32), None, WithinLimits(), [Probe()], draws=True, reference=True
    )
    found = attempt(case, run)
    return {} if isinstance(found, CannotRun) else found.tensors


def _exponent(of_large: dict[Key, Summary], of_small: dict[Key, Summary]) -> int:
    """The power of two by which the large outputs outweigh a small one, in the gradients that both reach."""
    pairs = [
        (s.norm, of_small[key].norm) for key, s in of_large.items() if key.kind in keys.GRADIENTS and key in of_small
    ]
    ratio = statistics.median([large / small for large, small in pairs if large and small] or [1.0])
    # Far beyond what a mean explains, the small output's gradient is zero but for rounding.
    return int(math.log2(ratio)) if _DROWNS <= ratio < 2 ** (_LARGEST_EXPONENT - _SMALLEST_EXPONENT + 1) else 0
