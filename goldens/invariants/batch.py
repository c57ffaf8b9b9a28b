"""No row sees the others of its batch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from goldens.invariants.axis import Axis, Named, chosen_inputs
from goldens.invariants.invariant import Invariant, InvariantResult
from goldens.invariants.places import Places
from goldens.invariants.runs import Change, Runs
from goldens.judge.outcome import Verdict
from goldens.run.subject.inputs import Inputs
from goldens.run.user_code import CannotRun
from goldens.spec.lanes import FP64, Lane
from goldens.tolerance.constants import INVARIANT_ERROR


@dataclass(frozen=True)
class BatchIndependent(Invariant):
    """Changes the other rows of the batch and their number, and requires one row's outputs to stay.

    It also says, for each of the case's lanes, whether the row stays the same in bits under `torch.no_grad()`.

    Args:
        dim: The dimension of the inputs that counts rows.
        bitwise: Also fail if the bits differ, and name the first operation whose result depends on the batch.
        input: As for `Causal`.

    Example:
        >>> BatchIndependent().check(goldens.Case("Net", lambda: nn.Linear(8, 4), lambda: torch.randn(4, 8))).ok
        True
    """

    dim: int = 0
    bitwise: bool = False
    input: Named = None

    broken = "a row depends on the others in its batch"

    def judge(self, runs: Runs) -> InvariantResult:
        changes = list(self.changes(runs))
        result = self.verdict_on(runs, changes, INVARIANT_ERROR[runs.lane.dtype.itemsize])
        if not result.ok:
            return result
        bits, failure = {}, None
        for precision in (each for each in runs.case.precisions if each != FP64 or runs.lane.precision == FP64):
            lane = Runs(replace(runs.case, gradients="none"), Lane(runs.lane.device, precision), runs.draws)
            if not isinstance(lane.outputs(lane.inputs), CannotRun):
                found = self.verdict_on(lane, changes, 0.0, locate=self.bitwise and failure is None)
                bits[str(lane.lane)] = found.ok
                failure = failure if failure is not None or found.ok else found
        same, other = ([lane for lane, is_same in bits.items() if is_same == wanted] for wanted in (True, False))
        words = [f"{how} in bits in {', '.join(lanes)}" for how, lanes in (("and", same), ("but not", other)) if lanes]
        note = ", ".join(["a row is the same in math", *words])
        if self.bitwise and failure is not None:
            advice = "Use a kernel whose order of summing does not depend on the batch, or leave out bitwise=True."
            headline = f"in {failure.lane.precision}, a row's bits depend on its batch"
            result = replace(failure, lane=result.lane, verdict=Verdict.PRECISION, headline=headline, next_step=advice)
        return replace(result, bits=bits).noting(note)

    def changes(self, runs: Runs) -> Iterator[Change]:
        axis = Axis.of(runs, self.dim, chosen_inputs(runs, "BatchIndependent", self.dim, self.input))
        size, rows = axis.size, torch.arange(axis.size)
        # Several more, since an expert's capacity is rounded to whole tokens.
        larger = axis.taken([*range(size), *range(size), 0])
        is_old = torch.arange(larger.size) < size

        def change(what: str, inputs: Inputs, before: Tensor, after: Tensor) -> Change:
            places = Places(before, after, larger.size, self.dim)
            return Change(what, inputs, places.aligned, larger.inputs, resizes=len(after) != size)

        # The last row is the first to lose a place that rows compete for.
        for row in dict.fromkeys([size - 1, 0]) if size > 1 else ():
            yield change(f"the rows other than row {row} change", axis.redrawn(rows != row), rows == row, rows == row)
            yield change(f"row {row} is alone", axis.taken([row]).inputs, rows == row, torch.tensor([True]))
        yield change(f"the batch has {larger.size} rows", larger.redrawn(~is_old), rows >= 0, is_old)
