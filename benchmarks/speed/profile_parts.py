"""Says where the time of a check or a recording goes, for benchmark.py."""

import pkgutil
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from benchmarks.speed.costs import Work

_REST = "the rest"
_PARTS = {
    "building the model": ["run.subject.builder.build_model"],
    "seeding and casting": [
        "run.subject.builder._Builder.set_weights",
        "run.subject.builder.cast_model",
        "half.shadows.in_fp64",
    ],
    "forward and backward": ["run.execution.forward_and_backward"],
    "sketches": ["run.summaries.summarise_all", "run.hooks.trace.Tracer.crossed"],
    "jitter": ["run.subject.weights.Jitter.applied", "run.dispatch.other_kernels.OtherKernels._spoil"],
    "segments": [
        "half.probes.LaneValues.crossed",
        "half.probes.Shadow.crossed",
        "half.probes.Shadow.measure",
    ],
    "fingerprints": ["diagnosis.value_log.fingerprint"],
    "comparing": [
        "run.runner.compare",
        "recording.calibration.gap",
        "recording.calibration.measured_tolerances",
        "half.segmented_run.segment_errors",
    ],
    "the file": ["verbs.check.load", "verbs.record.save"],
}
"""The functions under `goldens` that do each part of the work."""


def print_parts(work: Work, ratio: float, rounds: int = 1) -> None:
    """Divide a measured ratio among the parts of the work. A part's time leaves out that of the parts inside it."""
    spent: dict[str, float] = defaultdict(float)
    running = [_REST]

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            running.append(part)
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                took = time.perf_counter() - start
                spent[running.pop()] += took
                spent[running[-1]] -= took

        return call

    with ExitStack() as stack:
        for part, names in _PARTS.items():
            for name in (f"goldens.{name}" for name in names):
                stack.enter_context(mock.patch(name, timed(part, pkgutil.resolve_name(name))))
        start = time.perf_counter()
        for _ in range(rounds):
            work()
        total = time.perf_counter() - start
    spent[_REST] += total
    print("  " + ", ".join(f"{part} {spent[part] / total * ratio:.2f}" for part in [*_PARTS, _REST] if spent[part]))
