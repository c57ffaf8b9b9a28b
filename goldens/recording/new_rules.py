"""Decides the rules of a new golden from what the model turns out to be, and says what was decided."""

from contextlib import suppress
from dataclasses import dataclass, replace

from goldens.base.errors import GoldenError, Refused
from goldens.base.progress import announce, showing_progress
from goldens.base.wording import counted, module_label, some_of
from goldens.checking.refusals import refuse_lane
from goldens.judge.golden import Golden
from goldens.quantised.layer_losses import loss_notes
from goldens.recording.new_golden import measure
from goldens.recording.recorder import Recorder
from goldens.run.lean import sizes
from goldens.run.subject.builder import Subject, with_subject
from goldens.run.subject.layer_constraints import padding_rows
from goldens.run.subject.origins import Kept
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, FP64, Lane, require_device

_MOST_NAMED = 4
_RUNS_FOR_TRUTH, _RUNS_PER_LANE = 11, 6
"""About how many runs a recording makes, for its progress bar."""


@dataclass(frozen=True)
class _Build:
    """What one build of the model showed."""

    kept: dict[str, Kept]
    seeded: list[str]
    held: list[str]
    in_eval: list[str]
    has_padding: bool
    is_large: bool
    values_held: int
    is_packed: bool

    @property
    def is_offloaded(self) -> bool:
        return Kept.OFFLOADED in self.kept.values()

    @classmethod
    def of(cls, subject: Subject) -> "_Build":
        has_padding = any(True for _ in padding_rows(subject.module))
        is_large = subject.case.loop is None and sizes.is_large_model(subject.module)
        values = sizes.values_held(subject.case, subject.module)
        return cls(
            subject.kept,
            subject.seeded,
            subject.held,
            subject.in_eval,
            has_padding,
            is_large,
            values,
            bool(subject.packed),
        )


def new_golden(recorder: Recorder) -> Golden:
    """Measure the case under the rules that suit its model. Older rules leave nothing to decide."""
    with showing_progress(recorder.case.name, _RUNS_FOR_TRUTH + _RUNS_PER_LANE * len(recorder.case.precisions)):
        return _under_new_rules(recorder) if recorder.case.rules.as_written else measure(recorder)


def _under_new_rules(recorder: Recorder) -> Golden:
    case = recorder.case
    require_device(case.truth_device)
    case, build = _decided(case)
    if build.is_large and case.truth_device == "cpu" and not build.is_offloaded:
        _announce_lanes_without_room(case, build.values_held)
    try:
        golden = measure(type(recorder)(case).with_rules_decided())
    except Refused as refusal:
        if not (build.has_padding and build.seeded) or case.rules.fills_padding:
            raise
        # Each norm that a row of zeros passes multiplies its gradient by 1 / sqrt(epsilon), which no lane may survive.
        try:
            golden = measure(type(recorder)(case.under(replace(case.rules, fills_padding=True))).with_rules_decided())
        except Refused:
            raise refusal from None
    return replace(golden, notes=[*_notes(build, golden), *golden.notes, *loss_notes(case, golden)])


def _decided(case: Case) -> tuple[Case, _Build]:
    """The case under the rules that building it can decide, and the build of whichever model gives its truth."""
    case = case.under(replace(case.rules, quantised=False))
    build = _build_of(case)
    is_quantised = (not build.is_packed and _has_packed_model(case)) if case.reference else build.is_packed
    if is_quantised:
        case = case.under(replace(case.rules, quantised=True))
        build = _build_of(case) if case.float_model else build
    checkpoint = build.is_packed or (case.rules.knows_checkpoints and (build.is_large or build.is_offloaded))
    kept = frozenset(map(case.seed_name, build.kept))
    return case.under(replace(case.rules, kept=kept, checkpoint=checkpoint)), build


def _has_packed_model(case: Case) -> bool:
    """A model that cannot be built here, for want of its device, is taken not to be."""
    with suppress(GoldenError):
        return _build_of(replace(case, reference=None, weight_map=None, timing={})).is_packed
    return False


def _build_of(case: Case) -> _Build:
    return with_subject(case, Lane(case.truth_device, FP32), _Build.of, reference=True, lazy=True)


def _announce_lanes_without_room(case: Case, values: int) -> None:
    """Say at once which lanes will be left out, and raise for one that the case asks for. fp64 needs no room."""
    for precision in (each for each in case.precisions if each != FP64):
        if no_room := sizes.why_no_room(values, Lane("cpu", precision).weight_dtype):
            if case.lists(precision):
                refuse_lane(
                    case, Lane("cpu", precision), f"cannot be recorded, since {no_room}", ", or use more memory"
                )
            announce(f"{case.name}: the {precision} lane is left out, since {no_room}")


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
    return some_of(names, _MOST_NAMED)
