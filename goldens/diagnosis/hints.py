"""Remarks that name a known cause of a failure."""

from goldens.decoding.keys import decodes
from goldens.decoding.tokens import describe_tokens
from goldens.diagnosis.explanation import Failure
from goldens.judge.outcome import Verdict
from goldens.spec import keys
from goldens.spec.keys import Kind


def hints(failure: Failure, verdict: Verdict) -> list[str]:
    """The remarks that apply to a failure."""
    if decodes(failure.golden.tensors) and verdict != Verdict.SETUP:
        return _first_wrong_token(failure)
    if verdict == Verdict.STRUCTURE and failure.run.case.reference and not failure.run.case.same_as:
        return _gradients_of_reference_only(failure)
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
