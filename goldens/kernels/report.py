"""Explains why `assert_matches` failed: whether the math differs or precision was lost, and in which module."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from goldens.capture.stepping import LaneValues
from goldens.capture.user_code import CannotRun, attempt
from goldens.capture.weights import plain_name
from goldens.judge.blame import Layer, blame_by_reference
from goldens.judge.compare import Finding
from goldens.judge.outcome import Outcome, Verdict
from goldens.judge.steps import ROUNDING_EXCESS
from goldens.kernels.comparison import Matching, Mismatch
from goldens.kernels.expectation import Expectation, as_real, root_mean_square
from goldens.kernels.pair import Run
from goldens.report.text import describe
from goldens.spec.events import Event
from goldens.spec.keys import GRADIENTS, Key, Kind
from goldens.spec.lanes import FP64

_SHARE_IN_FP64 = 0.25
"""If the candidate's fp64 run keeps this share of an error, rounding is not its cause."""


def report(matching: Matching, mismatch: Mismatch) -> str:
    """The usual report of a failed check, with advice that fits an assertion."""
    pair, notes = matching.pair, list(_circumstances(matching, mismatch))
    failed = [finding for finding in mismatch.findings if not finding.ok]
    verdict, culprit = Verdict.STRUCTURE, None
    if failed:
        worst = max(failed, key=lambda finding: (finding.key.kind == Kind.OUTPUT, finding.excess))
        tensor = mismatch.found.tensors[worst.key]
        assert tensor is not None
        index, value, truth = matching.expectations[worst.key].worst_element(tensor)
        notes.append(
            f"the worst element of {worst.key}{f', at {index},' * bool(index)} is {value:.6g}, not {truth:.6g}"
        )
        verdict, culprit = _verdict(matching, mismatch, failed, notes), _culprit(matching, mismatch)
    version = str(torch.__version__)
    outcome = Outcome(
        pair.case.name,
        pair.lane,
        verdict,
        version,
        version,
        culprit=culprit,
        changes=mismatch.changes,
        findings=mismatch.findings,
        notes=notes,
    )
    # The last line of the usual report says how to record, and there is nothing to record here.
    return describe(outcome).rpartition("\n")[0] + f"\n  {_advice(matching, mismatch, verdict)}"


def _circumstances(matching: Matching, mismatch: Mismatch) -> Iterator[str]:
    watched = mismatch.found.watched
    if matching.trial.description:
        yield f"the given inputs match, but not with {matching.trial.description}"
    if watched.strided_upstream:
        yield "this happens only when the upstream gradient is not contiguous"
    for name in matching.usual.watched.given_upstream.keys() - watched.given_upstream.keys():
        if Key(Kind.OUTPUT, name) in mismatch.found.tensors:
            yield f"{Key(Kind.OUTPUT, name)} requires a gradient in the reference only"
    if matching.truth_lane.precision != FP64:
        yield "the truth is the reference's fp32 run, since it has no fp64 one"
    if uncovered := matching.truth.facts.uncovered:
        yield f"{', '.join(sorted(uncovered))} may draw other numbers in each dtype and on each device"


def _rerun(matching: Matching, mismatch: Mismatch, **options: Any) -> Run | CannotRun:
    strided = mismatch.found.watched.strided_upstream
    run = partial(matching.pair.run, matching.trial, strided_upstream=strided, **options)
    return attempt(matching.pair.case, run)


def _verdict(matching: Matching, mismatch: Mismatch, failed: list[Finding], notes: list[str]) -> Verdict:
    if matching.truth_lane.precision != FP64:
        return Verdict.CHANGED
    wide = _rerun(matching, mismatch, candidate=True, promoted=matching.truth_lane)
    if isinstance(wide, CannotRun) or wide.facts.narrow:
        reason = wide.reason if isinstance(wide, CannotRun) else f"it runs {wide.facts.narrow}"
        notes.append(f"there is no fp64 run to say why: {reason}")
        return Verdict.CHANGED
    for finding in failed:
        expectation = matching.expectations[finding.key]
        own, exact = mismatch.found.tensors[finding.key], wide.tensors.get(finding.key)
        if own is None or exact is None or own.shape != exact.shape or expectation.non_finite(exact):
            return Verdict.MATH
        truth = expectation.truth
        in_lane, in_fp64 = (
            root_mean_square(as_real(t).to(truth.device).double() - truth.double()) for t in (own, exact)
        )
        if in_fp64 > _SHARE_IN_FP64 * in_lane and not expectation.non_finite(own):
            return Verdict.MATH
    return Verdict.PRECISION


def _culprit(matching: Matching, mismatch: Mismatch) -> str | None:
    """The first module that the two models share, and whose result differs."""
    pair = matching.pair
    shared = set(_shared_modules(pair.candidate, pair.reference))
    if len(shared) < 2:
        return None
    values = []
    for options in ({"promoted": matching.truth_lane}, {}, {"candidate": True}):
        probe = LaneValues(compiles=False)
        if isinstance(_rerun(matching, mismatch, probes=[probe], **options), CannotRun):
            return None
        values.append(probe.values)
    truths, usuals, found = values
    layers = []
    for event, tensor in found.items():
        in_all = all(event in other and other[event].shape == tensor.shape for other in (truths, usuals))
        if in_all and isinstance(event, Event) and event.call.module in shared:
            layers.append(Layer(event, Expectation(event.key, truths[event], usuals[event], pair.lane).judge(tensor)))
    # An honest module may be a little over the first bound, so one that is far over it is the likelier cause.
    if any(layer.finding.excess > ROUNDING_EXCESS for layer in layers):
        layers = [Layer(layer.event, _widened(layer.finding)) for layer in layers]
    users = mismatch.found.facts.users or {
        key.name: [key.name] for key in matching.expectations if key.kind == Kind.GRAD
    }
    return blame_by_reference(layers, mismatch.findings, users)


def _widened(finding: Finding) -> Finding:
    return Finding(finding.key, finding.error, finding.allowed * ROUNDING_EXCESS / 2)


def _shared_modules(candidate: nn.Module, reference: nn.Module, prefix: str = "") -> Iterator[str]:
    """The names that mean the same module in both. A number does so only in containers of equal length."""
    yield plain_name(prefix)
    ours, theirs = dict(candidate.named_children()), dict(reference.named_children())
    for name in ours.keys() & theirs.keys():
        if not name.isdigit() or len(ours) == len(theirs):
            yield from _shared_modules(ours[name], theirs[name], f"{prefix}.{name}" if prefix else name)


def _advice(matching: Matching, mismatch: Mismatch, verdict: Verdict) -> str:
    found, usual = mismatch.found, matching.usual
    if found.watched.written_upstream or any(k.kind == Kind.INPUT and k not in usual.tensors for k in found.tensors):
        return "Write to a new tensor, since other code may still read that one."
    if verdict == Verdict.STRUCTURE:
        gradients = [key for key, tensor in usual.tensors.items() if key.kind in GRADIENTS and tensor is not None]
        if any(found.tensors.get(key) is None for key in gradients):
            return (
                "If that tensor is a constant, turn off its requires_grad. "
                "If the candidate has no backward pass, call assert_matches under torch.no_grad()."
            )
        return "If this is intended, pass outputs= to select, reshape or cast what is compared."
    if found.watched.strided_upstream:
        return "Call .contiguous() on the upstream gradient, or follow its strides."
    if matching.trial.description and not matching.trial.scales:
        return "Call .contiguous() on the inputs, or follow their strides."
    if matching.trial.scales:
        small = min(matching.trial.scales.values()) < 1
        cause = "a missing epsilon or an underflow" if small else "an exp() without its maximum or an early overflow"
        return f"Look for {cause}. If such inputs cannot occur, leave out stress=True."
    if verdict == Verdict.PRECISION:
        return "Look for sums and statistics in a narrow dtype. If they are intended, give the reference the same."
    return "Fix the candidate. If the difference is intended, make the same change in the reference."
