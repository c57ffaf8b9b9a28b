"""Runs a model that decodes so that every lane chooses the same tokens, and the scores behind them are judged."""

from collections.abc import Callable
from functools import partial

import numpy as np

from goldens.base.errors import ModelError
from goldens.base.torch_private import has_compiled
from goldens.decoding.keys import decodes, is_scores, scores_key
from goldens.decoding.sampler_faults import SamplerFault, sampler_fault
from goldens.decoding.scores import ScoreGuide, Scores, ScoreWatch
from goldens.numerics.summary import Summary, gap, identical
from goldens.run.execution import execute
from goldens.run.fp64_device import where_fp64_fits
from goldens.run.probes import Probe
from goldens.run.runner import Observation, Runner
from goldens.run.subject.builder import Subject, with_subject
from goldens.run.subject.weights import Jitter
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, FP64, Lane, Precision
from goldens.tolerance.constants import DECODER_ERROR


class DecodingRunner(Runner):
    """Runs any model. One that chooses tokens from scores is kept on the truth's tokens, and gives its scores too."""

    def __call__(self, lane: Lane, *probes: Probe, jitter: Jitter | None = None) -> Observation:
        run = partial(super().__call__, lane, *probes, jitter=jitter)
        if self.truth is None:
            return self._with_any_scores(run)
        if not (self.executor.eager and decodes(self.truth)):
            return run()
        as_written = self.case.rules.as_written and not (probes or jitter or self.reference)
        return _decoded(self.case, lane, score_probe(self, lane), run, as_written)

    def _with_any_scores(self, run: Callable[..., Observation]) -> Observation:
        found = run()
        if not any(key.kind == Kind.OUTPUT and s.size and not s.inexact for key, s in found.tensors.items()):
            return found
        watched = attempt(self.case, lambda: run(ScoreWatch()))  # Its integers may be tokens.
        return watched if isinstance(watched, Observation) and decodes(watched.tensors) else found


def score_probe(run: Runner, lane: Lane) -> Probe:
    """The probe that gives a run's scores. In a lane below fp64, this costs an eager run in a wider one.

    The wider run's scores are not taken from the golden, which holds only sketches of a large vocabulary's.
    """
    case, truth = run.case, run.truth or {}

    def scores_of(subject: Subject) -> Scores | None:
        watch = ScoreWatch()
        execute(subject, probes=[watch], draws=run.draws)
        return watch.scores

    def scores_on(precision: Precision, device: str) -> Scores | CannotRun | None:
        build = partial(with_subject, reference=run.reference, lazy=precision == FP64)
        return attempt(case, partial(build, case, Lane(device, precision), scores_of))

    # With no wider run, fp32 guides itself, since the search for the scores would make compiled code eager.
    for precision in (FP64, FP32) if truth[scores_key(0)].dtype == "float64" else (FP32,):
        if lane.precision == FP64:
            break
        scores = (
            where_fp64_fits(lane.device, partial(scores_on, FP64))
            if precision == FP64
            else scores_on(FP32, lane.device)
        )
        if isinstance(scores, Scores):
            return ScoreGuide(scores)
    return ScoreWatch()


def _decoded(case: Case, lane: Lane, probe: Probe, run: Callable[..., Observation], as_written: bool) -> Observation:
    """The run with a `score_probe`. With `as_written`, the decoder must also work on half-precision scores.

    Raises ModelError if it raises on them or plainly breaks. A lesser fault is put among the run's facts.
    """
    guided = run(probe)
    if not (as_written and isinstance(probe, ScoreGuide)):
        return guided
    if not any(scores.dtype.itemsize == 2 for scores in probe.own.by_call.values()):
        return guided
    fault = attempt(case, partial(_fault_on_half_scores, lane, probe.guide, guided, run))
    given = f"when the code that chooses tokens is given scores in {lane.dtype}"
    if isinstance(fault, CannotRun):
        raise ModelError(f"{fault.error}, {given}") from fault.error.__cause__
    if fault and fault.is_plain:
        raise ModelError(f"{case.name}: {given}, {fault.words}. Cast the scores to fp32 first")
    guided.facts.sampler_fault = f"{given}, {fault.words}" if fault else None
    return guided


def _fault_on_half_scores(
    lane: Lane, wide: Scores, guided: Observation, run: Callable[..., Observation]
) -> SamplerFault | None:
    """Hand the decoder the wide scores, rounded. The model's own would differ from one machine to the next."""
    guide, watch, compiles = ScoreGuide(wide, rounds=True), ScoreWatch(), has_compiled()
    found = run(guide) if compiles else run(guide, watch)
    if _has_same_tokens(guided, found):
        return _fault_in_numbers(guided, found)
    if compiles and _has_same_tokens(guided, run(guide, watch)):  # A compiled kernel may break an exact tie otherwise.
        return None
    return sampler_fault(wide, watch.scores.choices if watch.scores else (), lane.dtype)


def _returned(run: Observation, inexact: bool) -> dict[Key, Summary]:
    outputs = {key: summary for key, summary in run.tensors.items() if key.kind == Kind.OUTPUT and not is_scores(key)}
    return {key: summary for key, summary in outputs.items() if summary.size and summary.inexact == inexact}


def _has_same_tokens(first: Observation, second: Observation) -> bool:
    was, now = _returned(first, False), _returned(second, False)
    return was.keys() == now.keys() and all(identical(was[key], now[key]) for key in was)


def _fault_in_numbers(guided: Observation, found: Observation) -> SamplerFault | None:
    for key, right in _returned(guided, True).items():
        own = found.tensors.get(key, right)
        if own.non_finite.nan > right.non_finite.nan or own.non_finite.positive > right.non_finite.positive:
            return SamplerFault(f"{key} overflows or holds NaN", is_plain=True)
        is_masked = right.non_finite.negative  # A near-tie moves the edge of top-k or top-p.
        if not is_masked and right.values is not None and gap(right, own).distance > DECODER_ERROR * _length(right):
            return SamplerFault(f"{key} is far off")
    return None


def _length(summary: Summary) -> float:
    assert summary.values is not None
    return float(np.linalg.norm(summary.values.astype(np.float64)))
