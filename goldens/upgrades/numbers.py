"""Goes on from a check that found another structure, to say whether the numbers changed."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from goldens.base.errors import GoldenError
from goldens.base.wording import record_command, some_of
from goldens.checking.as_recorded import as_recorded
from goldens.checking.checker import Checker
from goldens.checking.models import ModelChecker, judge
from goldens.checking.result import Result
from goldens.decoding.keys import is_scores
from goldens.decoding.runner import DecodingRunner
from goldens.judge.golden import Golden
from goldens.judge.outcome import Numbers, Verdict
from goldens.numerics.summary import Summary
from goldens.run.executors.eager import EAGER, Executor
from goldens.run.subject.builder import with_subject
from goldens.run.user_code import CannotRun, attempt
from goldens.spec import keys
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, Lane
from goldens.upgrades.changes import describe_changes
from goldens.upgrades.doubts import doubt_about
from goldens.upgrades.paired_run import PairedRun
from goldens.upgrades.renames import likely_renames, shortest_renames, with_aliases
from goldens.upgrades.search import PairingSearch, Present
from goldens.upgrades.shared_part import shared_part
from goldens.upgrades.translation import Translation


def with_numbers(result: Result, checker: Checker, executor: Executor) -> Result:
    """The result of a check, with its verdict on the numbers if it is "structure".

    The numbers are the same only if the main output was compared. They have changed only if no guess may be the cause.
    """
    if result.verdict != Verdict.STRUCTURE or checker.case.same_as:
        return result
    case, golden = as_recorded(checker.case, checker.golden)
    if isinstance(checker, ModelChecker):
        search = PairingSearch(case, golden, Lane(case.home_device, golden.widest))
        if not (case.reference and search.has_other_weights):
            return _compared(result, search, executor, checker.golden)
    return _with_rename(result, checker, executor)


def _compared(result: Result, search: PairingSearch, executor: Executor, stored: Golden) -> Result:
    golden, trial = search.golden, search.best()
    if isinstance(trial, CannotRun):
        return result.noting(f"there is no {search.lane.precision} run to pair its tensors by: {trial.reason}")
    doubt = None if trial.has_all_right else doubt_about(search, trial)
    if doubt:
        if result.layers:  # Its traces came from weights that were seeded by their new names.
            result = replace(result, culprit=None, layers=[])
        return result.noting(
            doubt, "If the weights hold the same values in another form, use same_as= and weight_map()"
        )
    # A narrow lane may be too coarse to show a change, and must not call the numbers the same for that.
    is_known_wrong = trial.wrong_outputs and search.lane.precision in search.case.precisions
    lane, way = (search.lane, EAGER) if is_known_wrong else (result.lane, executor)
    judged = attempt(search.case, partial(_judged, search, trial, lane, way))
    if isinstance(judged, CannotRun):
        return result.noting(f"it could not be run with the recorded weights: {judged.reason}")
    shared, lost = judged
    shared = replace(shared, lane=result.lane, via=result.via, libraries=result.libraries)
    is_about_weights = ("weight ", "output", "grad ")
    changes = describe_changes(search, trial, result.changes)
    changes += [line for line in result.changes if not changes or not line.startswith(is_about_weights)]
    if shared.numbers == Numbers.CHANGED:
        shared = shared if lane == result.lane else shared.noting(f"the errors are those of the {lane.precision} run")
        return replace(shared, changes=[*shared.changes, *changes])
    if not shared.ok:
        return replace(result, changes=list(dict.fromkeys([*result.changes, *shared.changes])))
    if lost:
        return result.noting(f"the outputs that both have match, but no gradient reaches {some_of(lost, 2)} any more")
    if (main := golden.main_output) not in trial.output_pairs and not (main and is_scores(main)):
        return result.noting(f"what both have matches, but the main output ({main}) has no counterpart")
    if replaced := trial.replaced_output:
        old, new = replaced
        return result.noting(f"what both have matches, but {new} may be {old} under a new name, with other values")
    culprit = None if search.has_other_weights else result.culprit
    renamed = _pure_rename(search, trial) if golden is stored else None
    return replace(shared, verdict=Verdict.STRUCTURE, compared=True, culprit=culprit, changes=changes, renamed=renamed)


def _judged(search: PairingSearch, trial: PairedRun, lane: Lane, executor: Executor) -> tuple[Result, list[str]]:
    """Check what both sides have. Also gives the tensors that have lost their gradient, though they still take one."""
    case, golden = search.case, search.golden
    outputs = {old.name: new.name for old, new in trial.output_pairs.items()}
    recorded = [key for key, summary in trial.recorded_outputs.items() if summary.inexact]
    gone = [key for key in recorded if key not in trial.output_pairs and not case.loss]
    main_only = bool(gone and golden.of_kind(Kind.MAIN_GRAD)) and golden.main_output not in gone
    wanted = {key for key, summary in golden.of_kind(*keys.GRADIENTS, Kind.BUFFER).items() if summary.size}
    translation = replace(trial.translation, outputs=outputs, wanted=wanted, main_only=main_only)
    found = DecodingRunner.of(translation.applied_to(case), golden)(search.lane).tensors
    shared = {key for key in wanted if key in found and found[key].shape == golden.tensors[key].shape}
    lost = [key for key in wanted - shared if key in found and _is_lost(key, search, translation)]

    def verdict(with_gradients: bool) -> Result:
        kept = {key for key in shared if with_gradients or key.kind == Kind.BUFFER}
        narrowed = replace(translation, wanted=kept)
        held = shared_part(trial, narrowed, with_gradients)
        adapted = narrowed.applied_to(case if with_gradients else replace(case, gradients="none"))
        return judge(DecodingRunner.of(adapted, held, executor), held, lane)

    # The recorded gradients hold a share from each output. One that is gone may have had none.
    is_blurred = bool(gone) and not main_only
    result = verdict(with_gradients=not (lost and not is_blurred))
    if is_blurred and not result.ok and case.gradients != "none":
        advice = f". A golden that is recorded again can: {record_command(case.name, '--force')}"
        note = f"the gradients were not compared, since {gone[0]} is gone and had a share in them"
        result = verdict(with_gradients=False).noting(note + advice if golden.format < 4 else note)
    if main_only and result.findings and all(f.key.kind in keys.GRADIENTS for f in result.findings if not f.ok):
        result = replace(result, culprit=None, location=None, operation=None, source=None)  # No trace fits this pass.
    return result, [] if is_blurred else sorted(key.name for key in lost)


def _is_lost(key: Key, search: PairingSearch, translation: Translation) -> bool:
    """A weight that was frozen, or a mask that is now used as one, has not lost its gradient to a stray detach."""
    golden = search.golden
    truth = golden.tensors[Key(Kind.MAIN_GRAD, key) if translation.main_only and key.kind != Kind.BUFFER else key]
    if key.kind == Kind.BUFFER or truth.norm <= golden.truth_tolerances[key].distance:
        return False
    if key.kind == Kind.INPUT_GRAD:
        return key.name not in search.present.masks
    return any(pair.new.name not in search.present.frozen for pair in translation.pairs if pair.old.name == key.name)


def _pure_rename(search: PairingSearch, trial: PairedRun) -> dict[str, str] | None:
    """The `renamed=` that says all that has changed, if there is one."""
    pairs, shapes = trial.translation.pairs, search.present.shapes
    same_outputs = list(trial.output_pairs) == list(trial.output_pairs.values()) == list(trial.outputs)
    renames_all = all(pair.is_rename and search.recorded[pair.old.name] == shapes[pair.new.name] for pair in pairs)
    if not (same_outputs and renames_all and len(pairs) == len(search.recorded) == len(shapes)):
        return None
    names = {pair.old.name: pair.new.name for pair in pairs}
    return shortest_renames(with_aliases(names, search.golden.ties, search.present.ties)) or None


def _with_rename(result: Result, checker: Checker, executor: Executor) -> Result:
    """For a loop or a reference, whose weights can only be renamed. A guess counts only if the case then passes."""
    case, lane = checker.case, result.lane
    present = with_subject(case, Lane(lane.device, FP32), Present.of, lazy=True)
    shapes = {Key(Kind.WEIGHT, name): Summary(shape) for name, shape in present.shapes.items()}
    for renames in likely_renames(checker.golden, shapes, present.ties):
        with suppress(GoldenError):  # The guess was wrong, which leaves the failure as it is.
            if replace(checker, case=replace(case, renamed=renames)).check(lane, executor).ok:
                return replace(result, compared=True, renamed=renames, culprit=None)
    return result
