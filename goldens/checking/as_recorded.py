"""Makes a case run the way that it did when its golden was recorded, and gives the golden the case's names."""

from collections import Counter
from dataclasses import replace

from goldens.base.errors import CaseError
from goldens.judge.golden import Golden
from goldens.judge.new_names import module_names, renamed_like, weight_names
from goldens.numerics.summary import Gap
from goldens.run.hooks.modules import modules_of
from goldens.run.state.environment import isolated
from goldens.run.subject.builder import Subject, with_subject
from goldens.run.subject.user_objects import build_inputs
from goldens.run.subject.weight_holder import WeightHolder
from goldens.run.trees import flatten
from goldens.spec import keys
from goldens.spec.case import Case, RecordedCase, suggestion
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, Column, Lane
from goldens.spec.renames import Renames, entry_for, new_name, parts_of, pending

_ANY_LANE = Lane("cpu", FP32)
_DROPPED_WITHOUT = {"all": (), "parameters": (Kind.INPUT_GRAD,), "none": keys.GRADIENTS}


def as_recorded(case: Case, golden: Golden) -> tuple[Case, Golden]:
    """Return the case, seeded as its golden was, and the golden, as the case is held to it.

    The golden takes in the case's `renamed=`. For a case with `same_as=`, the other case's weights become its
    reference. Giving it the result again changes nothing.
    """
    if case.same_as:
        return (case, golden) if isinstance(case, RecordedCase) else _held_to(case, *as_recorded(case.same_as, golden))
    if renames := pending(case.renamed, golden.renames):
        golden = _with_renames(case, golden, renames)
    return case.under(golden.rules), golden


def _with_renames(case: Case, golden: Golden, renames: dict[str, str]) -> Golden:
    names, modules = weight_names(golden), module_names(golden)
    _check_renames(case, renames, names, modules)
    present = with_subject(case, _ANY_LANE, _names_in, lazy=True) if case.reference else (set(), set())
    new = replace(renamed_like(golden, renames, *present), renames=[*golden.renames, renames])
    # The case's patterns stand in for the golden's if they widen the same tensors by the same factors.
    declared = replace(new, options=replace(new.options, widen=case.stored_options.widen))
    column = next(iter(golden.tolerances))
    if _result_tolerances(declared, column) == _result_tolerances(golden, column):
        return declared
    return new


def _result_tolerances(golden: Golden, column: Column) -> list[Gap]:
    return [tolerance for key, tolerance in golden.widened(column).items() if key.kind in keys.RESULTS]


def _names_in(subject: Subject) -> tuple[set[str], set[str]]:
    return {key.name for key in subject.setup if key.kind == Kind.WEIGHT}, set(modules_of(subject.module))


def _check_renames(case: Case, renames: Renames, names: set[str], modules: set[str]) -> None:
    known = {".".join(path[:depth]) for path in map(parts_of, names | modules) for depth in range(len(path) + 1)}
    for old in renames:
        if not any(entry_for({old: old}, name) is not None for name in known):
            inner = sorted(name for name in known if name.endswith(f".{old}"))
            hint = f" Give the whole name, such as {inner[0]!r}." if inner else suggestion(old, sorted(known))
            raise CaseError(
                f"{case.name}: renamed= lists {old!r}, but its golden has no module or weight of that name.{hint} "
                "Each entry goes from the old name to the new one."
            )
    for name, count in Counter(new_name(renames, name) for name in sorted(names)).items():
        if count > 1:
            raise CaseError(f"{case.name}: renamed= would give {count} weights the name {name!r}. Give each its own.")


def _held_to(case: Case, original: Case, golden: Golden) -> tuple[Case, Golden]:
    """Prepare a `same_as` case. It takes its weights from the original's, as a model does from its reference's."""
    if case.loop:  # Its weights have the original's names, so they are seeded alike.
        held = replace(golden, options=replace(golden.options, widen=case.stored_options.widen))
        return case.under(original.rules), held
    source = original.reference or original.model
    if golden.blueprint:
        source = WeightHolder(golden.tensors, golden.ties, golden.blueprint)
    # It may compute fewer gradients than the original, as cached decoding does.
    fewer = len(_DROPPED_WITHOUT[case.gradients]) > len(_DROPPED_WITHOUT.get(golden.options.gradients, ()))
    # Traces go by the names of modules, which may mean something else in this model.
    dropped = (Kind.TRACE, *(_DROPPED_WITHOUT[case.gradients] if fewer else ()))
    inputs = _input_keys(case, golden)
    gradients = case.gradients if fewer else golden.options.gradients
    held = replace(
        golden.with_keys(lambda key: None if key.kind in dropped else inputs.get(key, key)),
        options=replace(golden.options, gradients=gradients, widen=case.stored_options.widen),
        writes=[inputs.get(Key(Kind.INPUT, name), Key(Kind.INPUT, name)).name for name in golden.writes],
        segments={column: replace(segments, own={}) for column, segments in golden.segments.items()},
    )
    return replace(case, reference=source).under(original.rules), held


def _input_keys(case: Case, golden: Golden) -> dict[Key, Key]:
    """Pair the inputs in order, if the case passes them under other names than the golden's."""
    with isolated("cpu"):
        present = list(flatten(build_inputs(case.under(golden.rules), _ANY_LANE)[0], golden.rules.as_written)[0])
    recorded = [key.name for key in golden.of_kind(Kind.INPUT)]
    if len(recorded) != len(present):
        return {}
    pairs = zip((n for n in recorded if n not in present), (n for n in present if n not in recorded), strict=True)
    return {Key(kind, old): Key(kind, new) for old, new in pairs for kind in (Kind.INPUT, Kind.INPUT_GRAD)}
