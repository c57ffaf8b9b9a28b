"""Knows, lane by lane, whether a model can run. A lane skips only for a reason that holds now."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from goldens.base.devices import has_fp64
from goldens.base.errors import ImpossibleLane, MissingGolden, ModelError
from goldens.base.wording import record_command
from goldens.judge.golden import Golden
from goldens.run.lean.sizes import NO_ROOM
from goldens.run.runner import Runner
from goldens.run.user_code import CannotRun
from goldens.spec.case import Case
from goldens.spec.lanes import FP32, FP64, Lane, has_device

_BANNED_BY_AUTOCAST = "unsafe to autocast"


def why_not(run: Runner, lane: Lane) -> str | None:
    """Run the case in a lane. Gives None if it runs, and otherwise the reason."""
    found = run.attempt_exactly(lane)
    return found.reason if isinstance(found, CannotRun) else None


def require_recorded(run: Runner, golden: Golden, lane: Lane) -> None:
    """Raise unless the golden can judge this lane. A lane that could not run before is tried again."""
    case = run.case
    if lane.precision == FP64 and has_device(lane.device) and not has_fp64(lane.device):
        raise ImpossibleLane(f"{case.name} has no {lane} lane: the device has no fp64")
    if golden.can_check(lane):
        return
    reason = golden.why_impossible(lane)
    if reason is None:
        raise MissingGolden(
            f"{case.name}: {lane.precision} was never recorded, only {', '.join(golden.precisions)}. "
            f"Add it to the case's lanes and run: {record_command(case.name)}"
        )
    # An fp32 truth cannot judge fp64, whether or not that runs now. The fp32 lane checks all that there is.
    # Nor is a lane that did not fit tried, since a larger machine would then fail where a smaller one skips.
    if reason.startswith(NO_ROOM) and not case.lists(lane.precision):
        reason = f"where it was recorded, {reason}"
    elif lane.precision != FP64 or golden.truth == FP64:
        reason = why_not(run, lane)
    if reason:
        raise ImpossibleLane(f"{case.name} has no {lane.precision} lane: {reason}")
    if golden.column_for(lane) not in golden.tolerances:
        flags = () if lane.device_type == golden.device else ("--calibrate", lane.device)
        raise MissingGolden(
            f"{case.name} runs in {lane}, which it could not at recording, so that lane has no tolerances. "
            f"Record them: {record_command(case.name, *flags)}"
        )


def skip_if_too_wide(run: Runner, golden: Golden, lane: Lane, raised: CannotRun) -> None:
    """Raise ImpossibleLane if the model raised only because this device's kernels lack so wide a dtype.

    That is assumed only where the model has never run in this lane, and runs in a narrower one.
    """
    case = run.case
    tried_here = lane.column in golden.tolerances or (
        golden.model_ran and lane.device_type == torch.device(case.home_device).type
    )
    may_lack = lane.precision == FP64 or (lane.precision == FP32 and not golden.model_ran)
    if case.same_as:  # The golden knows only the other model's lanes.
        tried_here, may_lack = False, lane.precision in (FP64, FP32)
    if tried_here or not may_lack or case.lists(lane.precision):
        return
    narrower = (Lane(lane.device, each) for each in golden.precisions if each.dtype.itemsize < lane.dtype.itemsize)
    if any(why_not(run, other) is None for other in narrower):
        raise ImpossibleLane(f"{case.name} has no {lane} lane: {raised.reason}")


@contextmanager
def skipping_what_autocast_bans(case: Case, golden: Golden, lane: Lane, autocasts: bool) -> Iterator[None]:
    """CUDA's autocast refuses `binary_cross_entropy`, which the CPU's runs in fp32. Such a lane has never existed."""
    try:
        yield
    except ModelError as error:
        is_new_device = lane.device_type != golden.device and lane.column not in golden.tolerances
        if not (is_new_device and autocasts and _BANNED_BY_AUTOCAST in str(error)):
            raise
        raise ImpossibleLane(
            f"{case.name} has no {lane} lane: autocast on {lane.device_type} refuses binary_cross_entropy. "
            "Use binary_cross_entropy_with_logits"
        ) from error
