"""Brings a golden of an older format up to the present one. Its truth stays as it was."""

from dataclasses import replace
from functools import partial

from goldens.half.stored_segments import with_segments
from goldens.judge.golden import FORMAT, Golden
from goldens.recording.calibration import Calibrator, acts_on_ranks
from goldens.recording.new_golden import with_provenance
from goldens.run.probes import Survey
from goldens.run.runner import observe
from goldens.run.user_code import attempt
from goldens.spec.case import Case
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP32, Lane
from goldens.tolerance.results import wider

REASON = (
    f"upgraded to format {FORMAT}, with the same truth, so that half precision is judged segment by segment, "
    "fp32 allows for other devices' kernels, and a failure can name its line"
)


def upgraded(case: Case, golden: Golden) -> Golden:
    """Return the golden in the present format. The case must pass it, since the additions come from today's code."""
    return with_segments(case, replace(with_provenance(case, _with_other_kernels(case, golden)), format=FORMAT))


def _with_other_kernels(case: Case, golden: Golden) -> Golden:
    """Format 1's fp32 tolerances assume that every kernel sums as accurately as a CPU's."""
    lane, reference = Lane(case.truth_device, FP32), case.reference is not None
    if lane.column.general not in golden.bounds:
        return golden
    # With a reference, the traces are the model's, and the reference cannot give them.
    truth = {key: summary for key, summary in golden.tensors.items() if not reference or key.kind != Kind.TRACE}
    run, survey = partial(observe, case, lane, truth, draws=golden.draws, reference=reference), Survey()
    own = run()
    attempt(case, partial(run, probes=[survey]))
    calibrator = Calibrator(case, truth, golden.draws, acts_on_ranks(own, survey), reference)
    measured = calibrator.bounds(lane, own, golden.truth_bounds)
    bounds = {
        column: {key: wider(bound, measured.get(key, bound)) for key, bound in known.items()}
        if column.precision == FP32
        else known
        for column, known in golden.bounds.items()
    }
    return replace(golden, bounds=bounds)
