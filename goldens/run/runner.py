"""Runs a case and reduces its tensors to summaries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from goldens.decoding.keys import decodes
from goldens.decoding.runner import decoded, score_probe
from goldens.decoding.scores import ScoreWatch
from goldens.numerics.summary import WHOLE, Request, Summary, summarise_all
from goldens.run.build.subject import Subject, with_subject
from goldens.run.build.weights import Jitter
from goldens.run.execution import RunFacts, execute
from goldens.run.executors.eager import EAGER, Executor
from goldens.run.probes import Probe
from goldens.run.user_code import attempt
from goldens.spec import keys
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane

BUCKETS = 256
TINY_BUCKETS = 16


@dataclass(frozen=True)
class Observation:
    """The summaries of what one run was given and what it produced."""

    tensors: dict[Key, Summary]
    ties: list[list[str]]
    facts: RunFacts


def summarise_like(key: Key, tensor: Tensor | None, truth: Mapping[Key, Summary]) -> Summary:
    """Summarise a tensor in the form that the truth is stored in."""
    return reduced({key: tensor}, truth)[key]


def reduced(tensors: Mapping[Key, Tensor | None], truth: Mapping[Key, Summary]) -> dict[Key, Summary]:
    """Summarise tensors in the forms that the truth is stored in, with one read from their device."""

    def request(key: Key, tensor: Tensor | None) -> Request:
        known = truth.get(key)
        comparable = known is not None and tensor is not None and known.size == tensor.numel()
        # Tokens that end sooner or later are kept whole too, to tell where they first differ.
        comparable |= known is not None and key.kind == Kind.OUTPUT and not known.inexact and not known.buckets
        return Request(tensor, known.buckets if known and comparable else TINY_BUCKETS, _may_be_mask(key))

    return summarise_all({key: request(key, tensor) for key, tensor in tensors.items()})


def observe(
    case: Case,
    lane: Lane,
    truth: Mapping[Key, Summary] | None,
    executor: Executor = EAGER,
    probes: Sequence[Probe] = (),
    *,
    draws: bool,
    reference: bool = False,
    jitter: Jitter | None = None,
) -> Observation:
    """Build the case's model, or its reference, run it once, and summarise its tensors as `truth` stores them.

    With no `truth`, this run is the truth, and the case's budget decides which tensors are kept whole.
    """

    def reduce(tensors: Mapping[Key, Tensor | None]) -> dict[Key, Summary]:
        return _as_truth(tensors, case.budget) if truth is None else reduced(tensors, truth)

    def run(*extra: Probe) -> Observation:
        def action(subject: Subject) -> Observation:
            given = {} if jitter else reduce(subject.setup)  # With jitter, it is the same as without.
            capture = execute(subject, executor, [*probes, *extra], draws=draws)
            # The flags are read from the device along with the results. No result has an input's key.
            flags = {Key(Kind.INPUT, name): flag for name, flag in capture.written.items()}
            results = reduce(capture.tensors | flags)
            capture.facts.written = [key.name for key in flags if _is_set(results.pop(key))]
            return Observation(given | results, capture.ties, capture.facts)

        return with_subject(case, lane, action, reference=reference, jitter=jitter)

    if truth is not None:
        if not (executor.eager and decodes(truth)):
            return run()
        probe = score_probe(case, lane, truth, draws=draws, reference=reference)
        return decoded(case, lane, probe, run, case.rules.as_written and not (probes or jitter or reference))
    found = run()
    if not any(key.kind == Kind.OUTPUT and s.size and not s.inexact for key, s in found.tensors.items()):
        return found
    watched = attempt(case, lambda: run(ScoreWatch()))  # Its integers may be tokens.
    return watched if isinstance(watched, Observation) and decodes(watched.tensors) else found


def _is_set(flag: Summary) -> bool:
    """Whether a summary is that of True. The sketch of False is all zeros too."""
    return flag.values is not None and bool(flag.values.any())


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
    return summarise_all(
        {
            key: Request(tensor, buckets.get(key, TINY_BUCKETS), _may_be_mask(key), norm=True)
            for key, tensor in tensors.items()
        }
    )
