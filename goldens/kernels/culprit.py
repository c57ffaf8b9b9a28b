"""Names the module at fault, where the candidate and its reference have modules of the same names."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor, nn

from goldens.half.probes import LaneValues
from goldens.judge.blame import Layer, blame_by_reference
from goldens.judge.compare import Finding
from goldens.kernels.expectation import Expectation
from goldens.kernels.pair import AS_GIVEN, Variation
from goldens.kernels.standard import Mismatch
from goldens.run.subject.weights import plain_name
from goldens.run.user_code import CannotRun
from goldens.spec.events import Event
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane
from goldens.tolerance.constants import RECORDED_MARGIN, ROUNDING_EXCESS


def culprit_of(mismatch: Mismatch) -> str | None:
    """The first module that the two models share, and whose result differs."""
    standard = mismatch.standard
    pair, strided = standard.pair, mismatch.found.call.strided_upstream
    shared = set(_shared_modules(pair.candidate, pair.reference))
    if len(shared) < 2:
        return None
    values = []
    for variation, candidate in ((Variation(standard.truth_lane), False), (AS_GIVEN, False), (AS_GIVEN, True)):
        probe = LaneValues(compiles=False)
        if isinstance(standard.rerun(variation, [probe], candidate, strided), CannotRun):
            return None
        values.append(probe.values)
    truths, usuals, found = values
    layers = []
    for event, tensor in found.items():
        in_all = all(event in other and other[event].shape == tensor.shape for other in (truths, usuals))
        if in_all and isinstance(event, Event) and event.call.module in shared:
            layers.append(Layer(event, _finding(event.key, truths[event], usuals[event], tensor, pair.lane)))
    # An honest module may be a little over the first tolerance, so one that is far over it is the likelier cause.
    if any(layer.finding.excess > ROUNDING_EXCESS for layer in layers):
        layers = [Layer(layer.event, _widened(layer.finding)) for layer in layers]
    users = mismatch.found.facts.users or {
        key.name: [key.name] for key in standard.expectations if key.kind in (Kind.GRAD, Kind.BUFFER)
    }
    return blame_by_reference(layers, mismatch.findings, users)


def _finding(key: Key, truth: Tensor, usual: Tensor, found: Tensor, lane: Lane) -> Finding:
    if usual.is_floating_point():
        return Expectation(key, truth, usual, lane).judge(found)
    wrong, usually_wrong = (int((tensor.to(truth.device) != truth).sum()) for tensor in (found, usual))
    return Finding(key, wrong, RECORDED_MARGIN * usually_wrong)


def _widened(finding: Finding) -> Finding:
    return replace(finding, allowed=finding.allowed * ROUNDING_EXCESS / 2)


def _shared_modules(candidate: nn.Module, reference: nn.Module, prefix: str = "") -> Iterator[str]:
    """The names that mean the same module in both. A number does so only in containers of equal length."""
    yield plain_name(prefix)
    ours, theirs = dict(candidate.named_children()), dict(reference.named_children())
    for name in ours.keys() & theirs.keys():
        if not name.isdigit() or len(ours) == len(theirs):
            yield from _shared_modules(ours[name], theirs[name], f"{prefix}.{name}" if prefix else name)
