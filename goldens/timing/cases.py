"""Times a case's model against its reference, or compiled against eager."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from goldens.base.errors import Unavailable
from goldens.base.wording import printable, record_command
from goldens.judge.golden import Golden
from goldens.run.execution import forward_and_backward
from goldens.run.executors.compiled import compiled
from goldens.run.executors.eager import Executor
from goldens.run.subject.builder import Subject, with_subject
from goldens.spec.case import Case
from goldens.spec.lanes import Lane
from goldens.timing.gate import SLACK, allowed_ratio, gate
from goldens.timing.hardware import hardware_kind
from goldens.timing.ratio import TimeRatio, time_ratio

FORWARD, STEP = "forward", "forward+backward"


@dataclass(frozen=True)
class TimingResult:
    verdict: str
    """Either "ok", "slower" or "inconclusive"."""
    message: str

    def __str__(self) -> str:
        return self.message


def passes_of(case: Case) -> tuple[str, ...]:
    return (FORWARD,) if case.gradients == "none" else (FORWARD, STEP)


def timed(case: Case) -> list[tuple[Lane, str]]:
    """Every lane and pass that the case times."""
    lanes = {str(lane): lane for lane in case.lanes}
    return [(lanes[name], part) for name in case.timing for part in passes_of(case)]


class _Timed(Executor):
    """Runs a subject again and again. It draws the upstream gradients once, so that they stay out of the time."""

    _upstream: list[Tensor] | None = None

    def upstream(self, subject: Subject, roots: Mapping[str, Tensor]) -> list[Tensor]:
        if self._upstream is None:
            self._upstream = super().upstream(subject, roots)
        return self._upstream


def workload(subject: Subject, part: str) -> Callable[[], object]:
    """One forward pass without a graph, or one forward and backward. No mode is active."""
    if part == FORWARD:
        subject = replace(subject, case=replace(subject.case, gradients="none"))
    executor = _Timed()
    trained = [] if part == FORWARD else [*subject.module.parameters(), *subject.leaves.values()]

    def step() -> None:
        for tensor in trained:
            tensor.grad = None
        forward_and_backward(subject, executor)

    return step


def measure_ratio(case: Case, lane: Lane, part: str, limit: float | None = None) -> TimeRatio:
    def against(subject: Subject, baseline: Subject) -> TimeRatio:
        candidate = compiled(subject) if case.compile else subject
        return time_ratio(workload(candidate, part), workload(baseline, part), device=lane.device, limit=limit)

    def with_baseline(subject: Subject) -> TimeRatio:
        if case.reference is None:
            return against(subject, subject)
        return with_subject(case, lane, lambda reference: against(subject, reference), reference=True)

    return with_subject(case, lane, with_baseline)


def check_timing(case: Case, golden: Golden, lane: Lane, part: str) -> TimingResult:
    hardware = hardware_kind(lane.device)
    stored = golden.timings.get(hardware, {}).get(f"{lane} {part}", [None])[0]
    limit, command = case.timing[str(lane)], record_command(case.name, "--timings")
    head = f"{case.name} [{lane} {part}]: "
    baseline = "the reference" if case.reference else "eager"
    if stored is None and limit is None:
        message = (
            f"{measure_ratio(case, lane, part)} against {baseline}, which is not judged: "
            f"no ratio is stored for {hardware}, and the case declares no limit. Store one: {command}"
        )
        return TimingResult("inconclusive", printable(head + message))
    allowed = allowed_ratio(stored=stored, limit=limit)
    ratio = measure_ratio(case, lane, part, allowed)
    verdict = gate(ratio, stored=stored, limit=limit)
    source = (
        "the case's declared limit" if allowed == limit else f"the ratio stored for {hardware}, plus {SLACK - 1:.0%}"
    )
    message = f"{verdict}: {ratio} against {baseline}; {allowed:.3g}x is allowed by {source}"
    if verdict == "slower" and allowed != limit:
        message += f". If this is intended: {command}"
    return TimingResult(verdict, printable(head + message))


def with_timings(case: Case, golden: Golden, details: list[str]) -> Golden:
    """The golden with this machine's ratios. Those of other hardware stay."""
    timings = {hardware: dict(rows) for hardware, rows in golden.timings.items()}
    for lane, part in timed(case):
        try:
            ratio = measure_ratio(case, lane, part) if golden.can_check(lane) else None
        except Unavailable as error:
            details.append(f"{lane} {part} was not timed: {error}")
            continue
        # A ratio that is itself 10% unsure would use up the gate's whole slack.
        if ratio and ratio.high > ratio.low * SLACK:
            details.append(f"{lane} {part} was not stored: {ratio} is too unsure. Try on a quieter machine")
        elif ratio:
            timings.setdefault(hardware_kind(lane.device), {})[f"{lane} {part}"] = [ratio.ratio, ratio.low, ratio.high]
    return golden if timings == golden.timings else replace(golden, timings=timings)
