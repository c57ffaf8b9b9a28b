"""The result of a check, as plain data."""

from dataclasses import dataclass, field

from goldens.base.enums import TextEnum
from goldens.judge.blame import Layer
from goldens.judge.compare import Finding
from goldens.judge.steps import StepFinding
from goldens.spec.lanes import Lane


class Verdict(TextEnum):
    """What a check found."""

    OK = "ok"
    MATH = "math"
    """The fp64 run differs too, so the model computes another function."""
    PRECISION = "precision"
    """The fp64 run still matches, and this lane does not."""
    CHANGED = "changed"
    """The numbers differ, and there is no fp64 run to say why."""
    STRUCTURE = "structure"
    """Names, shapes, dtypes, tied weights or the set of gradients changed."""
    SETUP = "setup"
    """Inputs, kept weights or options changed, so nothing was compared."""


@dataclass(frozen=True, repr=False)
class Outcome:
    case: str
    lane: Lane
    verdict: Verdict
    recorded_with: str
    checked_with: str
    via: str = ""
    """The name of the executor, such as "compiled". It is empty for an eager run."""
    culprit: str | None = None
    location: str | None = None
    """The source line at fault, as "path/to/file.py:12"."""
    operation: str | None = None
    changes: list[str] = field(default_factory=list)
    """What differs, for the verdicts "structure" and "setup"."""
    findings: list[Finding] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    """Empty unless the check failed."""
    failed_steps: list[StepFinding] = field(default_factory=list)
    stepped: int = 0
    """How many steps of a half-precision run were judged. It is 0 where the lane was judged end to end only."""
    blind: int = 0
    """How many of the `judged` tensors zeros would pass for in this lane."""
    judged: int = 0
    notes: list[str] = field(default_factory=list)
    has_reference: bool = False
    only_in_parallel: bool = False
    """One process still matches, so recording again would change nothing."""

    @property
    def ok(self) -> bool:
        return self.verdict == Verdict.OK

    @property
    def label(self) -> str:
        return f"{self.lane} {self.via}".rstrip()
