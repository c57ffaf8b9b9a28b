"""Brings a golden of an older format up to the present one. Its truth stays as it was."""

from dataclasses import replace

from goldens.half.stored_segments import with_segments
from goldens.judge.golden import FORMAT, Golden
from goldens.recording.calibration import Calibrator, acts_on_ranks
from goldens.recording.model_truth import with_provenance
from goldens.run.runner import Runner
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP32, Lane
from goldens.tolerance.results import wider

REASON = (
    f"upgraded to format {FORMAT}, with the same truth, so that half precision is judged segment by segment, "
    "fp32 allows for other devices' kernels, and a failure can name its line"
)


def upgraded(run: Runner, golden: Golden) -> Golden:
    """Return the golden in the present format. The case must pass it, since the additions come from today's code."""
    return with_segments(run, replace(with_provenance(run, _with_other_kernels(run, golden)), format=FORMAT))


def _with_other_kernels(run: Runner, golden: Golden) -> Golden:
    """Format 1's fp32 tolerances assume that every kernel sums as accurately as a CPU's."""
    lane, reference = Lane(run.case.truth_device, FP32), run.case.reference is not None
    if lane.column.general not in golden.tolerances:
        return golden
    # With a reference, the traces are the model's, and the reference cannot give them.
    truth = {key: summary for key, summary in golden.tensors.items() if not reference or key.kind != Kind.TRACE}
    run = replace(run, truth=truth, reference=reference)
    own = run(lane)
    measured = Calibrator(run, acts_on_ranks(run, lane, own)).tolerances(lane, own, golden.truth_tolerances)
    tolerances = {
        column: {key: wider(tolerance, measured.get(key, tolerance)) for key, tolerance in known.items()}
        if column.precision == FP32
        else known
        for column, known in golden.tolerances.items()
    }
    return replace(golden, tolerances=tolerances)
