"""A model's truth: its widest run, the traces of its modules, and what other code needs of it."""

from collections.abc import Sequence
from dataclasses import replace

from goldens.base.errors import Refused
from goldens.checking.refusals import refuse_nan, refuse_unmatched_widen, unopened_outputs
from goldens.decoding.runner import DecodingRunner
from goldens.diagnosis.source_line import with_fingerprints
from goldens.judge.golden import Golden
from goldens.recording.calibration import Calibrator, acts_on_ranks
from goldens.recording.limits import WithinLimits
from goldens.recording.truth import Truth, find_truth, refuse_unrepeatable, unrepeated
from goldens.run.executors.eager import LOSS
from goldens.run.hooks.trace import Tracer
from goldens.run.runner import Observation, Runner
from goldens.run.subject.builder import with_subject
from goldens.run.subject.weight_holder import blueprint_of
from goldens.run.user_code import CannotRun
from goldens.spec import keys
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, FP64, Lane, Precision, has_device
from goldens.store import limits


def model_truth(case: Case, device: str, reference: bool, precisions: Sequence[Precision] = (FP64, FP32)) -> Truth:
    """The widest run of the model or of its reference. A second run shows that it can be repeated."""
    truth = find_truth(DecodingRunner(case, executor=WithinLimits(), reference=reference), device, precisions)
    lane, tensors = truth.lane, truth.found.tensors
    run, tracer = DecodingRunner(case, tensors, truth.found.facts.drew, reference=reference), Tracer()

    def differing(again: Observation) -> Key | None:
        return unrepeated(tensors, again, lane.precision, lambda key: key.kind in keys.GRADIENTS or key)

    traced = None if reference else run.attempt(lane, tracer)
    if isinstance(traced, Observation) and not differing(traced):  # Traces count only if hooks changed nothing.
        # They only help to find a culprit, so those that a file cannot hold are left out.
        fitting = [(e.key, s) for e, s in tracer.events.items() if len(s.shape or ()) <= limits.MAX_DIMENSIONS]
        return replace(truth, traces=dict(fitting[: limits.MAX_TENSORS - len(tensors)]))
    refuse_unrepeatable(case, differing(run(lane)), "model() or inputs()")
    return truth


def refuse_useless(case: Case, run: Observation) -> None:
    unopened_outputs(case, run)
    results = {key: summary for key, summary in run.tensors.items() if key.kind in keys.RESULTS}
    outputs = [s for key, s in results.items() if key.kind == Kind.OUTPUT and s.size]
    if not outputs:
        raise Refused(f"{case.name}: the model returned no values. Return tensors, or choose them with outputs().")
    refuse_nan(case, results, "the model or its inputs")
    # A loss can be far from zero when all that the model gave it is zero.
    own = [s for s in outputs if not (case.loss and s is results[Key(Kind.OUTPUT, LOSS)])] or outputs
    if "zeros" not in case.allow and not any(summary.norm or any(summary.non_finite) for summary in own):
        raise Refused(f"{case.name}: every output is zero. Change the inputs or the seed, or declare allow=['zeros'].")
    refuse_unmatched_widen(case, results)


def truth_notes(case: Case, truth: Truth) -> list[str]:
    """What a golden of this truth leaves unchecked."""
    facts = truth.found.facts
    notes = [f"{key} ({kind}) cannot be opened, so it is not checked" for key, kind in facts.opaque.items()]
    results = [s for key, s in truth.found.tensors.items() if key.kind in keys.RESULTS and s.size]
    if not any(s.inexact for s in results) and any(s.inexact for s in truth.traces.values()):
        notes.append(
            "only integers are judged, since no scores behind them could be seen, so a small error will pass. "
            "Return the scores too"
        )
    notes += [
        f"input {name} takes no gradient, since the model raises if it does" for name in sorted(facts.constant_inputs)
    ]
    if truth.first_look.strays:
        notes.append(
            f"the model does not hold {truth.first_look.strays} of the parameters in use, "
            "so they are not seeded, cast or checked. "
            "Build them in model() as part of one module, with nn.ModuleList for a list"
        )
    if not case.reference and not truth.traces:
        notes.append("hooks change or break this model, so a failure will name no module")
    return notes


def with_provenance(run: Runner, golden: Golden) -> Golden:
    """The golden with what other code needs from this model: its fingerprints, and the blueprint of its weights."""
    case, lane = run.case, Lane(run.case.truth_device, golden.truth)
    blueprint = with_subject(case, lane, blueprint_of, reference=True, lazy=True) if case.seeds != "keep" else None
    return replace(with_fingerprints(run, golden), blueprint=blueprint)


def with_models_own(case: Case, golden: Golden) -> tuple[Golden, dict[Precision, Observation]]:
    """Add what only the model can give where the reference gave the truth: its traces, and the lanes that it lacks.

    Also gives the model's run in each lane.
    """
    device = case.home_device
    if not has_device(device):
        note = f"recorded without {device}, so a failure will name no module"
        return replace(golden, model_ran=False, notes=[*golden.notes, note]), {}
    model = model_truth(case, device, False, list(dict.fromkeys([FP64, FP32, *golden.precisions])))
    run = DecodingRunner(case, model.found.tensors | model.traces, model.found.facts.drew)
    calibrator = Calibrator(run, acts_on_ranks(run, model.lane, model.found, model.first_look))
    impossible, tolerances, runs = golden.impossible | model.impossible, {}, {}
    for column in golden.tolerances:
        lane, measured = Lane(device, column.precision), {}
        if column not in impossible or (column != FP64 and case.lists(column.precision)):
            own = run.attempt(lane)
            if not isinstance(own, CannotRun):
                measured, runs[lane.precision] = calibrator.tolerances(lane, own, None), own
            elif case.lists(column.precision):
                raise own.error
            else:
                impossible[column] = own.reason
        tolerances[column] = {key: measured[key] for key in model.traces if key in measured}
    return replace(
        golden.with_tensors(model.traces, tolerances),
        impossible=impossible,
        precisions=[precision for precision in golden.precisions if precision not in impossible],
        draws=golden.draws or model.found.facts.drew,
    ), runs
