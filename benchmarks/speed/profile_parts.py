"""Says where the time of a check or a recording goes."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from benchmarks.speed.costs import Work
from goldens.diagnosis import value_log
from goldens.half import segmented_run, shadows
from goldens.half.probes import LaneValues, Shadow
from goldens.recording import calibration
from goldens.run import execution, runner, summaries
from goldens.run.dispatch.other_kernels import OtherKernels
from goldens.run.hooks.trace import Tracer
from goldens.run.subject import builder
from goldens.run.subject.weight_setter import WeightSetter
from goldens.run.subject.weights import Jitter
from goldens.verbs import check, record

_REST = "the rest"
_PARTS: dict[str, list[tuple[object, Callable[..., Any]]]] = {
    "building the model": [(builder, builder.build_model)],
    "seeding and casting": [
        (WeightSetter, WeightSetter.set_weights),
        (builder, builder.cast_model),
        (shadows, shadows.in_fp64),
    ],
    "forward and backward": [(execution, execution.forward_and_backward)],
    "sketches": [(summaries, summaries.summarise_all), (Tracer, Tracer.crossed)],
    "jitter": [(Jitter, Jitter.applied), (OtherKernels, OtherKernels._spoil)],
    "segments": [(LaneValues, LaneValues.crossed), (Shadow, Shadow.crossed), (Shadow, Shadow.measure)],
    "fingerprints": [(value_log, value_log.fingerprint)],
    "comparing": [
        (runner, runner.compare),
        (calibration, calibration.gap),
        (calibration, calibration.measured_tolerances),
        (segmented_run, segmented_run.segment_errors),
    ],
    "the file": [(check, check.load), (record, record.save)],
}
"""The functions that do each part, each with where it is looked up. They are not text, so that mypy sees one move."""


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
        for part, places in _PARTS.items():
            for owner, function in places:
                stack.enter_context(mock.patch.object(owner, function.__name__, timed(part, function)))
        start = time.perf_counter()
        for _ in range(rounds):
            work()
        total = time.perf_counter() - start
    spent[_REST] += total
    print("  " + ", ".join(f"{part} {spent[part] / total * ratio:.2f}" for part in [*_PARTS, _REST] if spent[part]))
