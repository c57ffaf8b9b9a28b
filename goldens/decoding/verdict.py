"""What a decoder's verdict takes besides its guided run: its sampler in half precision, and flipped near-ties."""

import math
from dataclasses import replace

from goldens.base.errors import CaseError
from goldens.decoding.keys import decodes, is_scores
from goldens.decoding.runner import score_probe
from goldens.decoding.sampler_faults import has_near_tie
from goldens.decoding.scores import ScoreGuide
from goldens.judge.golden import Golden
from goldens.judge.outcome import AnyOutcome, Verdict
from goldens.numerics.summary import gap
from goldens.run.executors.compiled import Compiled
from goldens.run.executors.eager import EAGER
from goldens.run.runner import Observation, Runner
from goldens.spec.keys import Kind
from goldens.spec.lanes import Lane, Precision


def excuse_sampler(golden: Golden, lane: Lane, own: Observation) -> None:
    """Note at recording that a lane's sampler strays on half-precision scores, so that checks allow it."""
    if fault := own.facts.sampler_fault:
        golden.excused[_excuse(lane.precision)] = fault
        golden.notes.append(f"in {lane.precision}, the tokens are judged on fp32 scores only: {fault}")


def with_sampler(result: AnyOutcome, golden: Golden, found: Observation) -> AnyOutcome:
    """Fail a run that passed on fp32 scores, if its sampler now strays on half-precision ones."""
    if not found.facts.sampler_fault or _excuse(result.lane.precision) in golden.excused:
        return result
    return replace(result, verdict=Verdict.CHANGED, changes=[found.facts.sampler_fault])


def allowing_near_ties(failed: AnyOutcome, run: Runner, golden: Golden, found: Observation) -> AnyOutcome:
    """The verdict on a compiled, exported or parallel run that failed. It was not guided, so rounding may flip a token.

    A compiled run is then repeated with a guide. Any other cannot be judged, and CaseError says so.
    """
    lane, executor = failed.lane, run.executor
    if executor.eager or not decodes(golden.tensors) or failed.verdict == Verdict.SETUP:
        return failed
    tokens = {key: s for key, s in golden.of_kind(Kind.OUTPUT).items() if s.size and not s.inexact}
    if all(key in found.tensors and gap(truth, found.tensors[key]).distance == 0 for key, truth in tokens.items()):
        return failed
    probe, tolerances = score_probe(run, lane), golden.tolerances_for(lane)
    error = max(tolerances[key].distance / math.sqrt(s.size) for key, s in golden.tensors.items() if is_scores(key))
    if not (isinstance(probe, ScoreGuide) and has_near_tie(probe.guide.choices, error)):
        return failed
    if isinstance(executor, Compiled):
        if not run.passes(golden, lane, probe):
            return failed
        note = "rounding flipped a near-tie, so its scores were judged on the recorded tokens"
        return type(failed)(
            failed.case, lane, Verdict.OK, failed.recorded_with, failed.checked_with, failed.via, notes=[note]
        )
    if not run.through(EAGER).passes(golden, lane):
        return failed
    raise CaseError(
        f"{run.case.name}: the {executor.name} run chose other tokens in {lane}, where some scores are so close that "
        "rounding may flip them. Its scores cannot be seen, so it cannot be judged. "
        "Check the model that makes the scores as a case of its own, or leave this dtype out."
    )


def _excuse(precision: Precision) -> str:
    return f"{precision} sampler"
