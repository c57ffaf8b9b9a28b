"""The executor that runs a case's training loop in place of one forward and backward pass."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import Any

from torch import Tensor, nn

from goldens.base.errors import CaseError
from goldens.loops.watch.scalers import Fp32Counters
from goldens.loops.watch.steps import LoopLog, Plan, StepWatch
from goldens.run.executors.eager import Executor, Forward
from goldens.run.subject.builder import Subject
from goldens.run.user_code import user_code
from goldens.spec.keys import Key
from goldens.spec.lanes import FP64


class Looping(Executor):
    """Runs the loop. Its tensors are summarised as they arise, so they are in `log` and not among the results.

    `wrap` turns the model into what the loop is given.
    """

    log: LoopLog

    def __init__(self, plan: Plan, wrap: Callable[[Subject], nn.Module] | None) -> None:
        self._plan, self._wrap = plan, wrap

    def prepared(self, subject: Subject) -> Subject:
        if subject.call is not subject.module:
            raise CaseError(f"{subject.case.name}: a loop trains a module, so model() must return one.")
        self._model = self._wrap(subject) if self._wrap else subject.module
        return subject

    def forward(self, subject: Subject) -> Forward:
        case, lane = subject.case, subject.lane
        assert case.loop
        watch = StepWatch(subject, self._plan, Looping.forward.__code__)
        arguments = (self._model, lane)[: _count_arguments(case.name, case.loop)]
        counters = Fp32Counters() if lane.precision == FP64 else nullcontext()
        with user_code(case, f"loop() in {lane}"), watch.watching(), counters:
            given = case.loop(*arguments)
            for value in given if isinstance(given, Iterator) else [given]:
                watch.yielded(value)
        self.log = watch.log
        del self._model
        return Forward({}, {})

    def results(self, subject: Subject, outputs: Mapping[str, Tensor | None]) -> dict[Key, Tensor | None]:
        return {}


def _count_arguments(name: str, loop: Callable[..., Any]) -> int:
    """1 if the loop can be called with the model alone, and 2 if it asks for the lane too."""
    for count in (1, 2):
        with suppress(TypeError):
            inspect.signature(loop).bind(*[None] * count)
            return count
    raise CaseError(
        f"{name}: loop() takes {inspect.signature(loop)}. Write loop(self, model) in a TrainingCase, "
        "or loop(model) or loop(model, lane) as a plain function."
    )
