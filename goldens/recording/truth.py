"""Finds the widest run that a model has, which becomes a golden's truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from goldens.base.errors import Refused
from goldens.checking.refusals import WithinLimits
from goldens.numerics.summary import Summary, gap
from goldens.recording.calibration import Calibrator, acts_on_ranks
from goldens.run.hooks.trace import Tracer
from goldens.run.probes import Survey
from goldens.run.runner import Observation, observe
from goldens.run.user_code import CannotRun, attempt
from goldens.spec import keys
from goldens.spec.case import Case
from goldens.spec.keys import Key
from goldens.spec.lanes import FP32, FP64, Column, Lane, Precision
from goldens.store import limits

# How far two runs of one model may be apart, relative to the norm. Atomic sums on a GPU stay well below.
_SAME_RUN = {FP64: 1e-9, FP32: 1e-4}
_SAME_HALF_RUN = 0.1


@dataclass(frozen=True)
class Truth:
    """A model's widest run."""

    lane: Lane
    run: Observation
    traces: dict[Key, Summary]
    survey: Survey
    impossible: dict[Column, str]
    """Why it could not run in each wider precision."""
    calibrator: Calibrator


def find_truth(case: Case, device: str, reference: bool, precisions: Sequence[Precision] = (FP64, FP32)) -> Truth:
    """Run the model, or its reference, in the first of `precisions` that it can run in. Raises if there is none."""
    impossible: dict[Column, str] = {}
    errors = []
    for precision in precisions:
        lane, survey = Lane(device, precision), Survey()
        run = case.no_fp64 if precision == FP64 and case.no_fp64 else _surveyed(case, lane, reference, survey)
        if isinstance(run, Observation):
            traces = _traces(case, lane, run, reference)
            calibrator = Calibrator(case, run.tensors | traces, run.facts.drew, acts_on_ranks(run, survey), reference)
            return Truth(lane, run, traces, survey, impossible, calibrator)
        impossible[Column(precision)] = run.reason if isinstance(run, CannotRun) else run
        errors += [run.error] if isinstance(run, CannotRun) and precision != FP64 else []
    raise errors[0]


def _surveyed(case: Case, lane: Lane, reference: bool, survey: Survey) -> Observation | CannotRun | str:
    """One run with the survey attached. A text says why it is not a true fp64 run."""
    run = partial(observe, case, lane, None, WithinLimits(), reference=reference)
    found = attempt(case, partial(run, [survey], draws=False))
    if (
        not isinstance(found, CannotRun) and found.facts.uncovered
    ):  # A fused kernel may have drawn; it has a plain path.
        found = attempt(case, partial(run, [survey], draws=True))
    if isinstance(found, CannotRun):  # Some operators refuse to run under a mode, which only fp64 must have.
        return found if lane.precision == FP64 else attempt(case, partial(run, draws=False))
    return f"it runs {found.facts.narrow}" if found.facts.narrow else found


def _traces(case: Case, lane: Lane, truth: Observation, reference: bool) -> dict[Key, Summary]:
    """Run again with hooks, which also shows that the run can be repeated. Traces count only if nothing changed."""
    scale = max((s.norm for key, s in truth.tensors.items() if key.kind in keys.GRADIENTS), default=0.0)
    same = _SAME_RUN.get(lane.precision, _SAME_HALF_RUN)

    def differing(run: Observation) -> list[Key]:
        return [
            key
            for key, known in truth.tensors.items()
            if key not in run.tensors
            or gap(known, run.tensors[key]).distance
            > same * known.inexact * (scale if key.kind in keys.GRADIENTS else known.norm)
        ]

    if not reference:
        tracer = Tracer()
        traced = attempt(case, partial(observe, case, lane, truth.tensors, probes=[tracer], draws=truth.facts.drew))
        if not isinstance(traced, CannotRun) and not differing(traced):
            # Traces only help to find a culprit, so those that a file cannot hold are left out.
            fitting = [(e.key, s) for e, s in tracer.events.items() if len(s.shape or ()) <= limits.MAX_DIMENSIONS]
            return dict(fitting[: limits.MAX_TENSORS - len(truth.tensors)])
    if unstable := differing(observe(case, lane, truth.tensors, draws=truth.facts.drew, reference=reference)):
        raise Refused(
            f"{case.name}: two runs give different values for {unstable[0]}. "
            "Something is unseeded (np.random.default_rng(), the clock, torch.empty) or keeps state between runs. "
            "Seed it, or build it afresh in model() or inputs()."
        )
    return {}
