"""Measures time and peak memory for the benchmarks, here or in a fresh process."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

Work = Callable[[], object]


class Cost(NamedTuple):
    seconds: float
    peak: int
    """The process's peak memory, in bytes."""
    rise: int
    """How far the work raised that peak."""


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_ratio(first: Work, second: Work, rounds: int) -> tuple[float, str]:
    """The median time of `first` over that of `second`, taken in turn, and both times in words."""
    pairs = [(seconds(first), seconds(second)) for _ in range(rounds)]
    over, under = map(statistics.median, zip(*pairs, strict=True))
    return statistics.median(a / b for a, b in pairs), f"{over:.3g} s against {under:.3g} s"


def in_fresh_process(work: Work, warm_up: Work | None = None) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_cost_of, work, warm_up).result()


def report(what: str, value: float, unit: str, most: float, detail: str = "") -> bool:
    """Print a figure beside its target, and return whether it met it."""
    met = value <= most
    print(f"{what}: {value:.3g}{unit} (at most {most:g}{unit}: {'met' if met else 'MISSED'}) {detail}", flush=True)
    return met


def _cost_of(work: Work, warm_up: Work | None) -> Cost:
    if warm_up:
        warm_up()
    before = _peak_bytes()
    took = seconds(work)
    return Cost(took, _peak_bytes(), _peak_bytes() - before)


def _peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, ru_maxrss starts from the parent's peak.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
