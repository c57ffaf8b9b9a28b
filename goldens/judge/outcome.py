"""The result of a check, as plain data."""

from dataclasses import dataclass, field, replace
from typing import TypeVar

from goldens.base.enums import TextEnum
from goldens.base.wording import Advice
from goldens.judge.blame import Layer
from goldens.judge.compare import Finding
from goldens.judge.curve import Curve
from goldens.judge.elements import WrongElements
from goldens.spec.lanes import Lane
from goldens.spec.loop_keys import Stage
from goldens.tolerance.segments import SegmentFinding


class Verdict(TextEnum):
    """What a check found."""

    OK = "ok"
    MATH = "math"
    """Another function is computed: the fp64 run differs too, or a compiled or exported run is far off."""
    PRECISION = "precision"
    """The fp64 run still matches, and this lane does not."""
    CHANGED = "changed"
    """The numbers differ, and there is no fp64 run to say why."""
    STRUCTURE = "structure"
    """Names, shapes, dtypes, tied weights or the set of gradients changed."""
    SETUP = "setup"
    """Inputs, kept weights or options changed, so nothing was compared."""


class Numbers(TextEnum):
    """Whether a case still computes its golden's numbers, whatever else has changed. The worst news comes first."""

    CHANGED = "changed"
    NOT_COMPARED = "not compared"
    SAME = "same"


@dataclass(frozen=True)
class FaultyLine:
    """What a report says about the line at fault."""

    what: str
    """What goes wrong there, in words that the operation's name completes."""
    text: str
    caller: str | None
    """The line that called it, as "path/to/file.py:12"."""
    last_right: str | None
    """The line that made its argument, if that is not a neighbour. A step between the two may be missing."""
    doubt: str
    """Why the fault may lie on another line, if it may."""


@dataclass(frozen=True, repr=False)
class Outcome:
    """The verdict of one check, with its evidence."""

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
    """The operation at fault, such as "mul" or "backward of mul"."""
    source: FaultyLine | None = None
    call: int | None = None
    """Which call of the culprit it was, from 0."""
    step: int | None = None
    """The step of a training case at which it first differs, from 0."""
    stage: Stage | None = None
    """The part of that step that first differs."""
    changes: list[str] = field(default_factory=list)
    """What differs, for the verdicts "structure" and "setup"."""
    findings: list[Finding] = field(default_factory=list)
    elements: list[WrongElements] = field(default_factory=list)
    """Where the errors lie in each failing tensor that is stored whole."""
    layers: list[Layer] = field(default_factory=list)
    """Empty unless the check failed."""
    failed_segments: list[SegmentFinding] = field(default_factory=list)
    segmented: int = 0
    """How many segments of a half-precision run were judged. It is 0 where the lane was judged end to end only."""
    blind: int = 0
    """How many of the `judged` tensors zeros would pass for in this lane."""
    judged: int = 0
    notes: list[str] = field(default_factory=list)
    has_reference: bool = False
    only_in_parallel: bool = False
    """One process still matches, so recording again would change nothing."""
    eager_passes: bool = False
    """The run was compiled or exported, and the eager run of the same lane still matches."""
    same_as: str | None = None
    """The case whose golden this one is held to, if that is another."""
    renamed: dict[str, str] | None = None
    """The `renamed=` under which the case would pass."""
    compared: bool = False
    """With the verdict "structure": whether what both sides have was compared, and matched."""
    libraries: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For a failure, the recorded and the present version of each library that has another now."""
    headline: str | None = None
    """What the report's first line says, in place of the verdict's own words."""
    next_step: str | None = None
    """The report's last line, for a check that has no golden to record."""
    curve: Curve | None = None
    """A training loop's loss, against the golden's."""
    advice: Advice | None = None
    """How to record the case, if the report is to say so in the words of `goldens.check`."""

    @property
    def ok(self) -> bool:
        return self.verdict == Verdict.OK

    @property
    def numbers(self) -> Numbers:
        if self.ok or (self.verdict == Verdict.STRUCTURE and self.compared):
            return Numbers.SAME
        return Numbers.NOT_COMPARED if self.verdict in (Verdict.STRUCTURE, Verdict.SETUP) else Numbers.CHANGED

    def noting(self: "AnyOutcome", *notes: str | None) -> "AnyOutcome":
        """The same outcome with further notes, each once."""
        return replace(self, notes=list(dict.fromkeys(filter(None, [*self.notes, *notes]))))

    @property
    def label(self) -> str:
        return f"{self.lane} {self.via}".rstrip()


AnyOutcome = TypeVar("AnyOutcome", bound=Outcome)
