"""Builds a case, runs it once, and summarises its tensors. Recording and checking make every run through a Runner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor

from goldens.judge.compare import Comparison, compare
from goldens.judge.golden import Golden
from goldens.numerics.summary import Summary
from goldens.run.execution import Capture, RunFacts, execute
from goldens.run.executors.eager import EAGER, Executor
from goldens.run.lean.early_gradients import EarlyGradients
from goldens.run.lean.lazy_weight import NotLean
from goldens.run.probes import Probe
from goldens.run.subject.builder import Subject, with_subject
from goldens.run.subject.weights import Jitter
from goldens.run.summaries import as_truth, reduced
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64, Lane

AnyRunner = TypeVar("AnyRunner", bound="Runner")


@dataclass(frozen=True)
class Observation:
    """The summaries of what one run was given and what it produced."""

    tensors: dict[Key, Summary]
    ties: list[list[str]]
    facts: RunFacts


@dataclass(frozen=True)
class Runner:
    """Runs a case in any lane. A kind of case that needs more than one plain run overrides `__call__`."""

    case: Case
    truth: Mapping[Key, Summary] | None = None
    """Tensors are summarised as these are. With None the run is the truth, and the case's budget decides."""
    draws: bool = False
    """Whether the case is known to draw random numbers."""
    executor: Executor = EAGER
    reference: bool = False
    """Run the case's reference, if it has one, in place of its model."""

    @classmethod
    def of(cls: type[AnyRunner], case: Case, golden: Golden, executor: Executor = EAGER) -> AnyRunner:
        """The runner whose runs can be compared with a golden."""
        return cls(case, golden.tensors, golden.draws, executor)

    def __call__(self, lane: Lane, *probes: Probe, jitter: Jitter | None = None) -> Observation:
        """Make one run. Raises ModelError if the user's code raises."""

        def observed(subject: Subject) -> Observation:
            given = {} if jitter else self._summaries(subject.setup)  # With jitter, it is the same as without.
            capture, early = self._executed(subject, probes)
            # The flags are read from the device along with the results. No result has an input's key.
            flags = {Key(Kind.INPUT, name): flag for name, flag in capture.written.items()}
            results = self._summaries(capture.tensors | flags) | early
            capture.facts.written = [key.name for key in flags if _is_set(results.pop(key))]
            return Observation(given | results, capture.ties, capture.facts)

        lazy = lane.precision == FP64 and self.executor.eager
        return with_subject(self.case, lane, observed, reference=self.reference, jitter=jitter, lazy=lazy)

    def attempt(self, lane: Lane, *probes: Probe, jitter: Jitter | None = None) -> Observation | CannotRun:
        """Make one run, or say why the user's code raised."""
        return attempt(self.case, lambda: self(lane, *probes, jitter=jitter))

    def attempt_exactly(self, lane: Lane, *probes: Probe) -> Observation | CannotRun:
        """As `attempt`, but an fp64 run counts only if every operation in it was fp64."""
        if lane.precision == FP64 and self.case.no_fp64:
            return CannotRun.because(self.case, self.case.no_fp64)
        found = self.attempt(lane, *probes)
        if isinstance(found, Observation) and found.facts.narrow:
            return CannotRun.because(self.case, f"it runs {found.facts.narrow}")
        return found

    def compare(self, golden: Golden, lane: Lane, found: Observation, as_fp32: bool = False) -> Comparison:
        """Hold one of this runner's runs against a golden."""
        return compare(golden, lane, found, self.executor.kinds, as_fp32=as_fp32)

    def passes(self, golden: Golden, lane: Lane, *probes: Probe) -> bool:
        """Whether a new run matches a golden."""
        found = self.attempt(lane, *probes)
        return isinstance(found, Observation) and self.compare(golden, lane, found).ok

    def through(self: AnyRunner, executor: Executor) -> AnyRunner:
        return replace(self, executor=executor)

    def _executed(self, subject: Subject, probes: Sequence[Probe]) -> tuple[Capture, dict[Key, Summary]]:
        """Run a subject. A lazy one's large gradients are summarised as they are made, and given apart."""
        early: dict[Key, Summary] = {}
        executor, budget = self.executor, self.case.budget
        if not subject.is_lazy or executor.keeps_gradients or Kind.GRAD not in executor.kinds or budget is None:
            return execute(subject, executor, probes, draws=self.draws), early

        def take(key: Key, gradient: Tensor) -> None:
            for probe in probes:
                probe.note_gradient(key, gradient)
            early.update(self._summaries({key: gradient}))

        # Whether a smaller one is stored whole depends on all the others.
        gradients = EarlyGradients(take, sparse=False, least=budget // 8)
        capture = execute(subject, executor, [*probes, gradients], draws=self.draws)
        if not gradients.took_all(capture.tensors):
            raise NotLean("it goes backward more than once for a weight")
        return capture, early

    def _summaries(self, tensors: Mapping[Key, Tensor | None]) -> dict[Key, Summary]:
        return as_truth(tensors, self.case.budget) if self.truth is None else reduced(tensors, self.truth)


def _is_set(flag: Summary) -> bool:
    """Whether a summary is that of True. The sketch of False is all zeros too."""
    return flag.values is not None and bool(flag.values.any())
