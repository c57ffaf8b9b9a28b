"""Measure how long one workload takes relative to another."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import NamedTuple

import torch

from goldens.base.errors import Unavailable
from goldens.timing.crowding import seconds_lost, thread_times

# The chance that the interval ever misses the median, however often we look at it.
_RISK = 0.01
# The least even count that bounds the median at that risk.
_MIN_PAIRS = 12
_MAX_PAIRS = 1000
_BUDGET_SECONDS = 10.0
# With no limit to decide against, an interval whose ends are this close is the answer.
_NARROW = 1.02
_WARM_UP_PAIRS = 2
# Long enough to dwarf the clock's own cost, and short enough that most samples fit in one time slice.
_SHORTEST_SAMPLE_SECONDS = 0.0005
_LONGEST_BATCH_SECONDS = 0.02


@dataclass(frozen=True)
class TimeRatio:
    """How long a candidate took, relative to a baseline.

    Attributes:
        ratio: The median of candidate time over baseline time. Below 1, the candidate is faster.
        low: The lower end of the median's 99% confidence interval.
        high: The upper end.
        pairs: How many pairs of samples were timed.
        crowded: Whether the interval is wider because torch's threads had to wait for cores.
    """

    ratio: float
    low: float
    high: float
    pairs: int
    crowded: bool = False

    def __str__(self) -> str:
        interval = f"{self.low:#.3g} to {self.high:#.3g}, {self.pairs} pairs"
        advice = "; threads waited for cores, so stop other work or set OMP_NUM_THREADS=1" if self.crowded else ""
        return f"{self.ratio:#.3g}x the baseline's time ({interval}{advice})"


class Sample(NamedTuple):
    """The seconds that a workload took, and the most of them that it can have lost to other processes."""

    seconds: float
    lost: float = 0.0


def time_ratio(
    candidate: Callable[[], object],
    baseline: Callable[[], object],
    *,
    device: str | torch.device = "cpu",
    limit: float | None = None,
) -> TimeRatio:
    """Measure how long one function takes relative to another, by timing them in turns.

    Timing stops once the confidence interval lies on one side of `limit` or, without a limit, once it is 2% wide.
    Otherwise it stops after about ten seconds or 1,000 pairs, but never before 12 pairs. Warm-up calls, and so
    compilation, do not count.

    Args:
        candidate: The function to judge. It takes no arguments.
        baseline: The function to compare it with.
        device: The device whose queued work must finish before a clock is read.
        limit: The ratio that you mean to compare the result with, such as 1.1 for 10% slower.

    Returns:
        An object with the median `ratio`, its 99% confidence interval `low` to `high`, and the number of `pairs`
        timed. A ratio below 1 means that the candidate is faster.

    Raises:
        TypeError: `candidate` or `baseline` is not callable.
        ValueError: `limit` is not a positive, finite number.
        Unavailable: `device` is CUDA, and there is none.

    Example:
        >>> x = torch.randn(128, 128)
        >>> measured = time_ratio(lambda: x[:4] @ x, lambda: (x @ x)[:4], limit=1.1)
        >>> assert measured.low <= 1.1, measured  # Fails only if the candidate is surely too slow.
    """
    for name, workload in (("candidate", candidate), ("baseline", baseline)):
        if not callable(workload):
            raise TypeError(f"{name} must be a callable such as `lambda: model(x)`, not a {type(workload).__name__}")
    check_ratio("limit", limit)
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise Unavailable(f"cannot time on {device}: torch sees no CUDA device. Pass device='cpu'.")
    candidate()
    baseline()
    calls = _calls_per_sample(candidate, baseline, device)
    return ratio_of_timers(
        partial(take_sample, candidate, device, calls), partial(take_sample, baseline, device, calls), limit=limit
    )


def ratio_of_timers(
    candidate: Callable[[], float | Sample],
    baseline: Callable[[], float | Sample],
    *,
    limit: float | None = None,
    budget_seconds: float = _BUDGET_SECONDS,
) -> TimeRatio:
    """Do what `time_ratio` does, for workloads that time themselves: each call returns a sample, or its seconds."""
    check_ratio("limit", limit)
    for _ in range(_WARM_UP_PAIRS):
        candidate()
        baseline()
    pairs: list[tuple[Sample, Sample]] = []
    spent = 0.0
    while True:
        # Running second changes a workload's caches and clock speed, so each round times both orders.
        taken = candidate(), baseline(), baseline(), candidate()
        samples = [sample if isinstance(sample, Sample) else Sample(sample) for sample in taken]
        seconds = tuple(sample.seconds for sample in samples)
        if not all(0 < sample < math.inf for sample in seconds):
            raise ValueError(f"a sample must take a positive time, but these took {seconds} s. Time more work.")
        pairs += [(samples[0], samples[1]), (samples[3], samples[2])]
        spent += sum(seconds)
        if len(pairs) < _MIN_PAIRS:
            continue
        measured = _ratio_of_pairs(pairs)
        low, high = measured.low, measured.high
        clear = high <= low * _NARROW if limit is None else (low > limit or high <= limit)
        if clear or spent >= budget_seconds or len(pairs) >= _MAX_PAIRS:
            return measured


def _ratio_of_pairs(pairs: Sequence[tuple[Sample, Sample]]) -> TimeRatio:
    """Each end of the interval gives one side back all the time that it may have lost."""
    ratios = [ours.seconds / theirs.seconds for ours, theirs in pairs]
    least = [(ours.seconds - ours.lost) / theirs.seconds for ours, theirs in pairs]
    most = [
        ours.seconds / (theirs.seconds - theirs.lost) if theirs.lost < theirs.seconds else math.inf
        for ours, theirs in pairs
    ]
    low, high = median_interval(least)[0], median_interval(most)[1]
    plain_low, plain_high = median_interval(ratios)
    crowded = low * _NARROW < plain_low or high > plain_high * _NARROW
    return TimeRatio(statistics.median(ratios), low, high, len(pairs), crowded)


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """Return a confidence interval for the median of any distribution. It holds however often it is computed.

    Each sample falls below the true median like a fair coin. With k of n below, the odds of "a coin of unknown bias"
    over "a fair coin" are 2^n / ((n + 1) C(n, k)). That is a martingale, so by Ville's inequality it ever reaches
    1 / risk with probability at most risk. The interval holds the values at which it has not.
    """
    n = len(samples)
    log_limit = n * math.log(2) + math.log(_RISK / (n + 1))
    k = n // 2
    while k >= 0 and math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) > log_limit:
        k -= 1
    if k < 0:
        return -math.inf, math.inf
    ordered = sorted(samples)
    return ordered[k], ordered[n - 1 - k]


def take_sample(workload: Callable[[], object], device: torch.device, calls: int = 1) -> Sample:
    """Time `calls` calls and, on the CPU, note how long their threads waited for cores."""
    if device.type != "cpu":
        return Sample(elapsed(workload, device, calls))
    before = thread_times()
    seconds = elapsed(workload, device, calls)
    return Sample(seconds, seconds_lost(before, thread_times(), seconds))


def elapsed(workload: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Return the seconds that `calls` calls take, including the work that they queue on `device`."""
    if device.type == "cuda":
        return _elapsed_on_cuda(workload, device, calls)
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = perf_counter()
    for _ in range(calls):
        workload()
    synchronize()
    return perf_counter() - start


def _elapsed_on_cuda(workload: Callable[[], object], device: torch.device, calls: int) -> float:
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    start.record(stream)
    for _ in range(calls):
        workload()
    torch.cuda.synchronize(device)  # An event alone would miss work on other streams.
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _calls_per_sample(candidate: Callable[[], object], baseline: Callable[[], object], device: torch.device) -> int:
    """Return how many calls make one sample. Both workloads share it, since a longer batch has warmer caches."""
    calls = 1
    while True:
        faster, slower = sorted(_best_of_three(workload, device, calls) for workload in (candidate, baseline))
        if faster >= _SHORTEST_SAMPLE_SECONDS or slower >= _LONGEST_BATCH_SECONDS:
            return calls
        calls *= 2


def _best_of_three(workload: Callable[[], object], device: torch.device, calls: int) -> float:
    first = elapsed(workload, device, calls)
    if first >= _BUDGET_SECONDS / _MIN_PAIRS:  # An interruption cannot explain this, and a repeat is costly.
        return first
    return min(first, elapsed(workload, device, calls), elapsed(workload, device, calls))


def check_ratio(name: str, ratio: float | None) -> None:
    if ratio is not None and not 0 < ratio < math.inf:
        raise ValueError(f"{name} must be a positive ratio of times, such as 1.1 for 10% slower, not {ratio!r}")
