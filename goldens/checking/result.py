"""What a check gives back."""

from dataclasses import dataclass

import torch

from goldens.judge.golden import Golden
from goldens.judge.outcome import Outcome, Verdict
from goldens.report.text import describe
from goldens.spec.case import Case
from goldens.spec.lanes import Lane


@dataclass(frozen=True, repr=False)
class Result(Outcome):
    """What `check` found. It is true if the check passed, and `str()` gives the report.

    Attributes:
        ok: Whether the check passed.
        verdict: "ok", "math", "precision", "changed", "structure" or "setup".
        numbers: "same", "changed" or "not compared". It answers for the numbers even if the structure changed.
        culprit: The name of the module at fault, "" for the top module, or None.
        location: The source line at fault, as "path/to/file.py:12", or None.
        operation: The operation at fault, such as "mul" or "backward of mul", or None.
        step: For a training case, the first step that differs, from 0. Otherwise None.
        stage: For a training case, the part of that step that first differs. Otherwise None.
    """

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return describe(self)

    __repr__ = __str__


def passed(case: Case, golden: Golden, lane: Lane, via: str) -> Result:
    return Result(
        case=case.name,
        lane=lane,
        via=via,
        verdict=Verdict.OK,
        recorded_with=golden.torch_version,
        checked_with=str(torch.__version__),
        has_reference=case.reference is not None,
        same_as=case.same_as.name if case.same_as else None,
    )
