"""The rule that tells a change of the math from a loss of precision."""

from collections.abc import Iterable

from goldens.judge.compare import Finding
from goldens.judge.outcome import Verdict


def verdict_on_numbers(fp64_differs: bool | None, findings: Iterable[Finding], eager_passes: bool = False) -> Verdict:
    """The verdict on a run whose numbers are wrong. `fp64_differs` is None if there is no fp64 run.

    With `eager_passes`, only compiled or exported code is wrong. An fp64 run is eager and cannot show that, so the
    size of the error decides.
    """
    if fp64_differs or (eager_passes and any(finding.far_beyond_rounding for finding in findings)):
        return Verdict.MATH
    return Verdict.CHANGED if fp64_differs is None else Verdict.PRECISION
