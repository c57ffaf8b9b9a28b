"""Remarks that name a known cause of a failure."""

from functools import partial

from goldens.capture.atomics import HalfAtomics
from goldens.capture.user_code import attempt
from goldens.judge.outcome import Verdict
from goldens.report.tokens import describe_tokens
from goldens.spec import keys
from goldens.spec.decoding import decodes
from goldens.spec.keys import Kind
from goldens.workflows.explaining import Failure
from goldens.workflows.observing import observe


def hints(failure: Failure, verdict: Verdict) -> list[str]:
    """The remarks that apply to a failure. Finding one may cost a further run."""
    if decodes(failure.golden.tensors) and verdict != Verdict.SETUP:
        return _first_wrong_token(failure)
    if verdict == Verdict.STRUCTURE and failure.case.reference and not failure.case.same_as:
        return _gradients_of_reference_only(failure)
    on_accelerator = failure.lane.device_type != "cpu"
    if (
        verdict in (Verdict.PRECISION, Verdict.CHANGED)
        and failure.lane.half
        and on_accelerator
        and failure.executor.eager
    ):
        return _half_atomics(failure)
    return []


def _first_wrong_token(failure: Failure) -> list[str]:
    found, outputs = failure.found.tensors, failure.golden.of_kind(Kind.OUTPUT)
    lines = (describe_tokens(key, truth, found[key]) for key, truth in outputs.items() if key in found)
    return [next(filter(None, lines), "the tokens are the same")]


def _gradients_of_reference_only(failure: Failure) -> list[str]:
    found = failure.found.tensors
    for key, truth in failure.golden.of_kind(*keys.GRADIENTS).items():
        if truth.shape is not None and key in found and found[key].shape is None:
            return [
                f"only the reference computes {key}. If that tensor is a constant, such as a quantisation scale, "
                "detach() it in the reference, or declare gradients='parameters' if it is an input"
            ]
    return []


def _half_atomics(failure: Failure) -> list[str]:
    case, golden, probe = failure.case, failure.golden, HalfAtomics()
    attempt(case, partial(observe, case, failure.lane, golden.tensors, probes=[probe], draws=golden.draws))
    if probe.longest is None:
        return []
    terms, operation = probe.longest
    return [
        f"{operation} adds up to {terms:,} terms into one place. A GPU does that with atomic additions, and rounds to "
        "half precision after each. Sum in fp32, and cast the result"
    ]
