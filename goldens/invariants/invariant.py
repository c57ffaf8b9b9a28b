"""The base of every invariant: change the inputs, and see that a part of the outputs stays."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from goldens.base.errors import CaseError
from goldens.checking.result import Result
from goldens.diagnosis.source_line import located
from goldens.diagnosis.value_search import Suspect
from goldens.invariants.first_move import first_move
from goldens.invariants.runs import Change, Runs, movement
from goldens.judge.compare import Finding
from goldens.judge.outcome import Numbers, Verdict
from goldens.numerics.equality import any_changed
from goldens.run.randomness.portable import portable_randomness
from goldens.run.state.environment import isolated, reseed
from goldens.run.subject.inputs import Inputs, as_arguments
from goldens.run.trees import flatten, map_tensors
from goldens.run.user_code import CannotRun, user_code
from goldens.spec.case import Case
from goldens.spec.lanes import FP64, device_name
from goldens.tolerance.constants import INVARIANT_ERROR


@dataclass(frozen=True, repr=False)
class InvariantResult(Result):
    """What an invariant found. It has the attributes of any check's result.

    Attributes:
        bits: For `BatchIndependent`, whether a row is the same in bits, by the name of the lane.
    """

    bits: dict[str, bool] = field(default_factory=dict)

    @property
    def numbers(self) -> Numbers:
        return Numbers.NOT_COMPARED  # There is no golden to compare them with.


class Invariant:
    """A property of a model that needs no golden. For one of your own, define `change`, and if need be `expect`.

    Example:
        >>> class IgnoresSign(Invariant):
        ...     def change(self, x):
        ...         return -x
        >>> IgnoresSign().check(goldens.Case("Cosine", lambda: torch.cos, lambda: torch.randn(4))).ok
        True
    """

    advice = "Fix the model. If it is not meant to have this property, remove the invariant."

    @property
    def name(self) -> str:
        """Its part of a test's name, such as "batch_independent"."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def broken(self) -> str:
        """What a failure's first line says."""
        return f"{type(self).__name__} does not hold"

    def change(self, *args: Any, **kwargs: Any) -> Any:
        """Given the model's arguments, return other ones: a tensor, a tuple or a dict, as `inputs()` does."""
        raise CaseError(f"{type(self).__name__} checks nothing: define change(), which returns other inputs.")

    def expect(self, output: Tensor) -> Tensor:
        """Given one of the model's outputs, return what it must become. By default it must stay."""
        return output

    def check(self, case: Case, device: str | torch.device | None = None) -> InvariantResult:
        """Run the case, in fp64 where it can be, on `device` or else on the one that it is recorded on.

        Returns:
            A result with `ok`, `culprit` and `location`, whose `str()` is the report.

        Raises:
            GoldenError: The model raised, or the invariant could change nothing, compare nothing, or not tell which
                tensor or axis is meant.
        """
        runs = Runs.widest(case, device_name(device or case.home_device))
        remark = None if runs.lane.precision == FP64 else "there is no fp64 run, so only a large fault would show"
        return self.judge(runs).noting(remark)

    def judge(self, runs: Runs) -> InvariantResult:
        """The verdict in one lane."""
        return self.verdict_on(runs, self.changes(runs), INVARIANT_ERROR[runs.lane.dtype.itemsize])

    def changes(self, runs: Runs) -> Iterator[Change]:
        """The other inputs to try."""
        case = runs.case
        given = map_tensors(lambda _, t: t.double() if t.is_floating_point() else t.clone(), runs.inputs)
        with user_code(case, f"{type(self).__name__}.change()"), isolated("cpu"), portable_randomness():
            reseed(case.seed, "change", "cpu")
            changed = self.change(**given) if isinstance(given, Mapping) else self.change(*given)
        changed = as_arguments(changed, f"{case.name}: change() returned")
        yield Change(f"the inputs are those of {type(self).__name__}.change()", changed, self._aligned)

    def verdict_on(self, runs: Runs, changes: Iterable[Change], allowed: float, locate: bool = True) -> InvariantResult:
        """Try each change until one moves a protected part by more than `allowed`."""
        case, result, changed_any = runs.case, self.passed(runs), False
        for change in (each for each in changes if inputs_differ(runs.inputs, each.inputs)):
            changed_any = True
            if change.resizes and runs.draws:
                result = result.noting(f"not tried, since dropout would draw other masks: {change.description}")
            elif isinstance(findings := _findings(runs, change, allowed), CannotRun):
                result = result.noting(f"not tried, since {findings.reason}: {change.description}")
            elif all(finding.ok for finding in findings):
                result = replace(result, findings=result.findings + findings)
            else:
                failed = self.failed(result, findings, f"what must stay moves when {change.description}")
                moved = [finding.key for finding in findings if not finding.ok]
                operation = first_move(runs, change, moved, allowed) if locate else None
                return located(failed, Suspect(operation, "it first moves in") if operation else None)
        if not changed_any:
            raise CaseError(f"{case.name}: {type(self).__name__} could change nothing in these inputs. Give it others.")
        if not result.findings:
            why = f" ({'; '.join(result.notes)})" if result.notes else ""
            raise CaseError(
                f"{case.name}: {type(self).__name__} found no output to compare{why}. "
                "Choose outputs that keep the axis which it changes, with outputs()."
            )
        return result

    def passed(self, runs: Runs) -> InvariantResult:
        version = str(torch.__version__)
        return InvariantResult(runs.case.name, runs.lane, Verdict.OK, version, version, via=self.name)

    def failed(self, result: InvariantResult, findings: list[Finding], how: str) -> InvariantResult:
        return replace(
            result, verdict=Verdict.MATH, findings=findings, changes=[how], headline=self.broken, next_step=self.advice
        )

    def _aligned(self, before: Tensor, after: Tensor, gauge: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        # Inside the model, a tensor may have a form that expect() was not written for.
        with suppress(RuntimeError, IndexError, ValueError):
            yield self.expect(before), after


def inputs_differ(first: Inputs, second: Inputs) -> bool:
    was, now = flatten(first)[0], flatten(second)[0]
    pairs = [(tensor, now.get(name)) for name, tensor in was.items() if tensor is not None]
    return was.keys() != now.keys() or any(b is None or bool(any_changed(a.to(b), b)) for a, b in pairs)


def _findings(runs: Runs, change: Change, allowed: float) -> list[Finding] | CannotRun:
    changed = runs.outputs(change.inputs, keep=False)
    if isinstance(changed, CannotRun):
        return changed
    gauged = {} if change.gauge is None else runs.outputs(change.gauge)
    findings = []
    for key, before in runs.given_outputs.items():
        if key in changed and (change.outputs is None or key in change.outputs):
            gauge = None if isinstance(gauged, CannotRun) else gauged.get(key)
            size = movement(change.aligned(before, changed[key], gauge))
            findings += [] if size is None else [Finding(key, size, allowed)]
    return findings
