"""Runs a case and reduces its tensors to summaries."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from goldens.capture.run import Capture, Seen, execute
from goldens.capture.subject import Subject, with_subject
from goldens.capture.trace import Tracer
from goldens.capture.weights import Jitter
from goldens.numerics.summary import WHOLE, Summary, summarise
from goldens.spec import keys
from goldens.spec.case import Case
from goldens.spec.events import Event
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane

BUCKETS = 256
TINY_BUCKETS = 16


@dataclass(frozen=True)
class Observation:
    tensors: dict[Key, Summary]
    ties: list[list[str]]
    seen: Seen
    events: dict[Event, Summary] = field(default_factory=dict)


def summarise_like(key: Key, tensor: Tensor | None, truth: Mapping[Key, Summary]) -> Summary:
    """A tensor in the form that the truth is stored in."""
    known = truth.get(key)
    comparable = known is not None and tensor is not None and known.size == tensor.numel()
    return summarise(tensor, known.buckets if known and comparable else TINY_BUCKETS, masks=_may_be_mask(key))


def reduced(tensors: Mapping[Key, Tensor | None], truth: Mapping[Key, Summary]) -> dict[Key, Summary]:
    return {key: summarise_like(key, tensor, truth) for key, tensor in tensors.items()}


def observe(
    case: Case,
    lane: Lane,
    truth: Mapping[Key, Summary] | None,
    *,
    draws: bool,
    reference: bool = False,
    jitter: Jitter | None = None,
    trace: bool = False,
    survey: bool = False,
    fast_half: bool = False,
) -> Observation:
    """One eager run. With no `truth` to follow, this run is the truth: it chooses each tensor's form."""

    def reduce(tensors: Mapping[Key, Tensor | None]) -> dict[Key, Summary]:
        return _as_truth(tensors, case.budget) if truth is None else reduced(tensors, truth)

    def action(subject: Subject) -> Observation:
        given = {} if jitter else reduce(subject.setup)  # With jitter, it is the same as without.
        tracer = Tracer(partial(summarise, buckets=TINY_BUCKETS, masks=True, norm=True)) if trace else None
        capture = execute(subject, draws=draws, survey=survey, fast_half=fast_half, tracer=tracer)
        return Observation(given | reduce(capture.tensors), capture.ties, capture.seen, tracer.events if tracer else {})

    return with_subject(case, lane, action, reference=reference, jitter=jitter)


def observe_with(
    case: Case, lane: Lane, truth: Mapping[Key, Summary], run: Callable[[Subject], Capture]
) -> Observation:
    """One run that is not plain eager execution."""

    def action(subject: Subject) -> Observation:
        given = reduced(subject.setup, truth)
        capture = run(subject)
        return Observation(given | reduced(capture.tensors, truth), capture.ties, capture.seen)

    return with_subject(case, lane, action)


def _may_be_mask(key: Key) -> bool:
    return key.kind in (Kind.INPUT, Kind.OUTPUT, Kind.BUFFER)


def _as_truth(tensors: Mapping[Key, Tensor | None], budget: int | None) -> dict[Key, Summary]:
    """Results are stored whole while the budget lasts: outputs first, then the smallest."""
    sizes = {key: t.numel() for key, t in tensors.items() if t is not None and key.kind in keys.RESULTS}
    buckets, spent = {}, 0
    for key in sorted(sizes, key=lambda key: (key.kind != Kind.OUTPUT, sizes[key], key)):
        # A tensor no longer than its sketch is always stored whole.
        whole = budget is None or sizes[key] <= BUCKETS or spent + 8 * sizes[key] <= budget
        buckets[key] = WHOLE if whole else BUCKETS
        spent += 8 * sizes[key] * whole
    return {
        key: summarise(tensor, buckets.get(key, TINY_BUCKETS), masks=_may_be_mask(key), norm=True)
        for key, tensor in tensors.items()
    }
