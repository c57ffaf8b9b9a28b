"""Fails a model that has begun to write to one of its caller's tensors, and finds the line."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from goldens.diagnosis.source_line import located
from goldens.diagnosis.value_search import Suspect
from goldens.judge.golden import Golden
from goldens.judge.outcome import AnyOutcome, Verdict
from goldens.run.dispatch.modes import Args, KernelMode, Kwargs, written_by
from goldens.run.hooks.operations import OperationProbe, dense_tensors
from goldens.run.runner import Observation, Runner
from goldens.run.state.layouts import storage_of
from goldens.run.subject.builder import Subject
from goldens.run.trees import tensors_of
from goldens.spec.keys import Key, Kind
from goldens.spec.operations import Operation


class _FirstWrite(OperationProbe):
    """After a run, `found` is the first operation that wrote to the named input."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.found: Operation | None = None
        self._memory: object = None

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        def call(*args: Any, **kwargs: Any) -> Any:
            tensor = tensors_of(kwargs or args).get(self.name)
            self._memory = None if tensor is None else storage_of(tensor)
            return subject.call(*args, **kwargs)

        with super().attached(subject):
            yield replace(subject, call=call)

    def ran(self, operation: Operation, func: Any, args: Args, kwargs: Kwargs, mode: KernelMode) -> Any:
        if any(storage_of(tensor) is self._memory for tensor in dense_tensors(*written_by(func, args, kwargs))):
            self.found = self.found or operation
        return mode.call(func, args, kwargs)


def with_input_writes(passed: AnyOutcome, run: Runner, golden: Golden, found: Observation) -> AnyOutcome:
    """The result of a lane whose numbers passed in `found`, once its inputs have been looked at."""
    new = [name for name in found.facts.written if name not in golden.writes]
    if not new:
        return passed
    probe = _FirstWrite(new[0])
    run.attempt(passed.lane, probe)
    changes = [f"the model now writes to {Key(Kind.INPUT, name)}, which its caller may still need" for name in new]
    failed = replace(passed, verdict=Verdict.STRUCTURE, changes=changes)
    return located(failed, Suspect(probe.found, "the input is overwritten by") if probe.found else None)
