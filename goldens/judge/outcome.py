"""The result of a check, as plain data."""

from dataclasses import dataclass, field

from goldens.judge.blame import Layer
from goldens.judge.compare import Finding


@dataclass(frozen=True, repr=False)
class Outcome:
    case: str
    lane: str
    """Such as "cpu fp32", followed by how the model was run where that was not eagerly."""
    verdict: str
    recorded_with: str
    checked_with: str
    culprit: str | None = None
    changes: list[str] = field(default_factory=list)
    """What differs, for the verdicts "structure" and "setup"."""
    findings: list[Finding] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    """Empty unless the check failed."""
    blind: int = 0
    """How many of the `judged` tensors zeros would pass for in this lane."""
    judged: int = 0
    notes: list[str] = field(default_factory=list)
    has_reference: bool = False
    only_in_parallel: bool = False
    """One process still matches, so recording again would change nothing."""

    @property
    def ok(self) -> bool:
        return self.verdict == "ok"
