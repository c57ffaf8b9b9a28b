"""The rule that tells a change of the math from a loss of precision, for models, loops and kernels."""

from collections.abc import Iterable

from goldens.judge.compare import Finding
from goldens.judge.outcome import Verdict


def verdict_on_numbers(
    fp64_differs: bool | None, findings: Iterable[Finding], eager_passes: bool = False, knows_lane: bool = False
) -> Verdict:
    """The verdict on a run whose numbers are wrong. `fp64_differs` is None if there is no fp64 run.

    An fp64 run says nothing of code that it does not run, so there the size of the error decides. That is compiled or
    exported code if `eager_passes`, and what a subject that `knows_lane` does in this lane alone.
    """
    is_far = any(finding.far_beyond_rounding for finding in findings)
    if fp64_differs or (eager_passes and is_far):
        return Verdict.MATH
    return Verdict.CHANGED if fp64_differs is None or (knows_lane and is_far) else Verdict.PRECISION
