"""Finds out whether a model gives other outputs under `torch.no_grad()`, and records them if it does."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from goldens.base.errors import Refused
from goldens.checking.models import judge_under_no_grad
from goldens.checking.no_grad import no_grad_case, no_grad_excuse, with_no_grad_truth
from goldens.judge.golden import Golden
from goldens.recording.new_golden import measure
from goldens.recording.recorder import Recorder
from goldens.run.runner import Observation
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.lanes import Lane, Precision


def with_no_grad_run(recorder: Recorder, golden: Golden, runs: Mapping[Precision, Observation]) -> Golden:
    """The golden with what its checks under no_grad need. `runs` are those of the truth's source."""
    case, excused, differing = recorder.case, {}, []
    for precision, run in runs.items():
        lane = Lane(case.home_device, precision)
        result = attempt(case, partial(judge_under_no_grad, recorder.runner(golden), golden, lane, run))
        if isinstance(result, CannotRun):  # As when the model differentiates its own result.
            excused[no_grad_excuse(precision)] = result.reason
        elif not result.ok:
            differing.append(precision)
    golden = replace(golden, excused=golden.excused | excused)
    if not differing:
        return golden
    able = [precision for precision in runs if no_grad_excuse(precision) not in excused]
    dtypes, autocast = {each.dtype for each in able if not each.autocast}, any(each.autocast for each in able)
    inference = replace(no_grad_case(case), dtypes=dtypes, autocast=autocast, stepwise=False, widen={}, timing={})
    try:
        measured = measure(type(recorder)(inference))
    except Refused as refusal:
        raise Refused(f"{refusal} This happens only under torch.no_grad().") from None
    note = f"under no_grad the outputs differ in {', '.join(differing)}, so that path has a truth of its own"
    return replace(with_no_grad_truth(golden, measured), notes=[*golden.notes, note])
