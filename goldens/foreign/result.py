"""What `compare` found, as plain data, and in words."""

import math
from dataclasses import dataclass

from goldens.base.wording import counted, module_label, printable, some_of
from goldens.judge.outcome import Verdict


@dataclass(frozen=True)
class Row:
    """One of a port's tensors, judged. `error` and `allowed` are in machine epsilons, or count integers."""

    name: str
    counterpart: str
    """The value of the torch model that it stands for, in words."""
    module: str
    error: float
    allowed: float
    verdict: Verdict
    remark: str = ""
    mistake: str | None = None
    """What its values prove that the port did."""
    gradient: bool = False

    @property
    def ok(self) -> bool:
        return self.verdict == Verdict.OK

    @property
    def remarks(self) -> str:
        return "; ".join(filter(None, [None if self.ok else "WRONG", self.mistake, self.remark]))

    @property
    def excess(self) -> float:
        """The error over its tolerance."""
        return self.error / self.allowed if self.allowed else math.inf if self.error else 0.0


@dataclass(frozen=True)
class PortResult:
    """A port's tensors against the fp64 run of a case. `str()` gives the report."""

    case: str
    precision: str
    rows: list[Row]
    """In the order of the model."""
    unpaired: list[str]
    """The port's names for the tensors that have no counterpart, and so were not judged."""
    output_judged: bool
    notes: list[str]

    @property
    def wrong(self) -> list[Row]:
        return [row for row in self.rows if not row.ok]

    @property
    def ok(self) -> bool:
        return not self.wrong

    @property
    def verdict(self) -> Verdict:
        """Whether the first wrong tensor looks like "math" or like "precision", or else "ok"."""
        return self.wrong[0].verdict if self.wrong else Verdict.OK

    @property
    def first_wrong(self) -> str | None:
        """The port's name for its first wrong tensor."""
        return self.wrong[0].name if self.wrong else None

    @property
    def culprit(self) -> str | None:
        """The torch module that the first wrong tensor stands for. The top module is ""."""
        return self.wrong[0].module if self.wrong else None

    @property
    def headline(self) -> str:
        start = f"{self.case} [port {self.precision}]"
        if self.ok:
            scope = "" if self.output_judged else ", but the model's final output is not among them"
            return f"{start}: ok in {counted(len(self.rows), 'tensor')}{scope}"
        first = self.wrong[0]
        kind = "rounding" if first.verdict == Verdict.PRECISION else "math"
        return f"{start}: the first wrong tensor is {first.name}, in {module_label(first.module)}. It looks like {kind}"

    def __str__(self) -> str:
        names, places = ([printable(getattr(row, text)) for row in self.rows] for text in ("name", "counterpart"))
        left, right = max(map(len, ["tensor", *names])), max(map(len, ["stands for", *places]))
        lines = [f"{len(self.wrong)} of {counted(len(self.rows), 'tensor')} wrong"] if self.wrong else []
        lines.append(f"{'tensor':{left}}  {'stands for':{right}} {'error':>8} {'allowed':>8} (in machine epsilons)")
        for name, place, row in zip(names, places, self.rows, strict=True):
            lines.append(f"{name:{left}}  {place:{right}} {row.error:8.3g} {row.allowed:8.3g} {row.remarks}".rstrip())
        if self.unpaired:
            lines.append(f"no counterpart, so not judged: {some_of(self.unpaired, 50)}")
        return "\n  ".join(map(printable, [self.headline, *lines, *self.notes]))
