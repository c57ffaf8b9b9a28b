"""Finds out whether a candidate's wrong numbers come from wrong math or from lost precision."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from goldens.base.torch_private import has_compiled
from goldens.judge.outcome import Verdict
from goldens.judge.verdicts import verdict_on_numbers
from goldens.kernels.expectation import Expectation
from goldens.kernels.pair import AS_GIVEN, Run, Variation
from goldens.kernels.standard import Mismatch
from goldens.numerics.tensors import as_real, root_mean_square
from goldens.run.dispatch.disturbance import Disturbance
from goldens.run.probes import Eager, Probe
from goldens.run.user_code import CannotRun
from goldens.spec.keys import Key
from goldens.spec.lanes import FP32, FP64, Lane

_SHARE_WHEN_WIDE = 0.25
"""If the candidate's wider run keeps this share of an error, the lane's rounding is not its cause."""
_STEP = 2**-7
"""Inputs that have moved this far round differently even in bf16."""
_ERRATIC = 0.02
"""Over that step, wrong math bends its error by about the step's square. Rounding bends it by far more than this."""


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    note: str | None = None
    looks_like_rounding: bool = False
    """Whether the evidence points to lost precision, though no fp64 run proves it."""
    only_compiled: bool = False


def diagnosis_of(mismatch: Mismatch) -> Diagnosis:
    """Run the candidate in a wider dtype, and eagerly if it compiles code. This costs a few runs."""
    standard, failed = mismatch.standard, mismatch.failed
    lane, wide = standard.pair.lane, standard.truth_lane
    only_compiled = has_compiled() and _passes_eagerly(mismatch)
    in_fp64 = _wider_run(mismatch, wide) if wide.precision == FP64 else "the reference has none"
    has_fp64 = isinstance(in_fp64, Run)
    # An fp64 run is eager. For a kernel that refuses fp64, and for compiled code, fp32 is the widest there is.
    widest, run = wide, in_fp64
    if only_compiled or not has_fp64:
        widest = Lane(lane.device, FP32) if lane.half else lane
        run = _wider_run(mismatch, widest) if lane.half else mismatch.found
    kept = list(_kept_errors(mismatch, run)) if isinstance(run, Run) else []
    if isinstance(run, Run) and kept and not _are_erratic(mismatch, widest, run, kept):
        return Diagnosis(verdict_on_numbers(True, failed), only_compiled=only_compiled)
    if has_fp64 and kept and not only_compiled:
        note = "it takes fp64 but computes in less: its error stays there, and is as erratic as rounding"
        return Diagnosis(verdict_on_numbers(None, failed), note, looks_like_rounding=True)
    if has_fp64:
        return Diagnosis(verdict_on_numbers(False, failed, only_compiled), only_compiled=only_compiled)
    note = f"there is no fp64 run to say why: {in_fp64}"
    return Diagnosis(verdict_on_numbers(None, failed, only_compiled), note, isinstance(run, Run), only_compiled)


def _passes_eagerly(mismatch: Mismatch) -> bool:
    """Whether the candidate is right when torch.compile is off, and only then."""
    standard, strided = mismatch.standard, mismatch.found.call.strided_upstream

    def passes(*probes: Probe) -> bool:
        run = standard.rerun(AS_GIVEN, probes, candidate=True, strided=strided)
        tensors = {f.key: run.tensors.get(f.key) if isinstance(run, Run) else None for f in mismatch.failed}
        return all(t is not None and standard.expectations[key].judge(t).ok for key, t in tensors.items())

    return passes(Eager()) and not passes()


def _wider_run(mismatch: Mismatch, lane: Lane) -> Run | str:
    """The candidate's run in that lane, or why it has none."""
    run = mismatch.standard.rerun(Variation(lane), candidate=True, strided=mismatch.found.call.strided_upstream)
    if isinstance(run, CannotRun):
        return run.reason
    if run.facts.narrow:
        return f"it runs {run.facts.narrow}"
    # A kernel may take a dtype that it was never written for, and give nonsense.
    for key in (finding.key for finding in mismatch.failed if finding.key in mismatch.standard.floating):
        expectation, own, exact = mismatch.standard.floating[key], mismatch.found.tensors[key], run.tensors.get(key)
        if own is not None and exact is not None and own.shape == exact.shape and not expectation.non_finite(own):
            further = _SHARE_WHEN_WIDE * _error(expectation, exact) > _error(expectation, own)
            if further or expectation.non_finite(exact):
                return f"its {key} is still further off there"
    return run


def _error(expectation: Expectation, found: Tensor) -> float:
    """In the part of the result that huge elements and leftovers do not drown."""
    tolerance = expectation.tolerances[-1]
    return root_mean_square(tolerance.selected(expectation.comparable_form(found)).double() - tolerance.truth)


def _kept_errors(mismatch: Mismatch, wider: Run) -> Iterator[Key]:
    """The failing results that are as wrong in the wider run."""
    standard = mismatch.standard
    own_weights = standard.pair.own_weights
    for key in (finding.key for finding in mismatch.failed):
        expectation, own, exact = standard.expectations[key], mismatch.found.tensors[key], wider.tensors.get(key)
        if own is None or exact is None or own.shape != exact.shape:
            yield key
        elif not isinstance(expectation, Expectation):
            yield from [] if expectation.judge(exact).ok else [key]
        elif expectation.non_finite(exact):
            yield key
        elif not expectation.non_finite(own):
            # Weights that were folded or converted keep their rounding in any run.
            excused = own_weights is not None and own_weights.are_other and expectation.judge(exact).ok
            if _error(expectation, exact) > _SHARE_WHEN_WIDE * _error(expectation, own) and not excused:
                yield key


def _are_erratic(mismatch: Mismatch, lane: Lane, wider: Run, keys: list[Key]) -> bool:
    """Whether the wider run's errors are all rounding, which torch cannot see inside a Triton or C++ kernel.

    The error of wrong math changes smoothly with the inputs, and that of rounding does not.
    """
    standard, strided = mismatch.standard, mismatch.found.call.strided_upstream
    runs = [(wider, standard.truth)]
    for sign in (1, -1):
        disturbance = Disturbance(sign * _STEP, 0)
        lanes = (lane if lane != standard.pair.lane else None, standard.truth_lane)
        ours, truth = (Variation(each, disturbance, inputs_only=True) for each in lanes)
        found, true = standard.rerun(ours, candidate=True, strided=strided), standard.rerun(truth)
        if isinstance(found, CannotRun) or isinstance(true, CannotRun):
            return False
        runs.append((found, true))
    for key in keys:
        tensors = [tensor for pair in runs for run in pair if (tensor := run.tensors.get(key)) is not None]
        if key not in standard.floating or len(tensors) < 6 or len({tensor.shape for tensor in tensors}) > 1:
            return False
        values = [as_real(tensor).to("cpu").double().flatten() for tensor in tensors]
        if not _is_erratic(values[0::2], values[1::2]):
            return False
    return True


def _is_erratic(found: list[Tensor], truths: list[Tensor]) -> bool:
    """Each list holds a result at the given inputs, and at one step to either side."""
    error, up, down = (ours - truth for ours, truth in zip(found, truths, strict=True))
    usable = truths[0].isfinite()
    if not error[usable].isfinite().all() or not error[usable].any():
        return False
    largest = usable & (error.abs() >= error[usable].abs().max() / 4)
    bend = ((up + down - 2 * error) / error)[largest].abs().nanmedian()
    # An accumulator that has grown too large for its terms stops short, at the same value whatever the inputs are.
    stuck = (found[1] == found[2]) & (truths[1] != truths[2]) & (error.abs() < truths[0].abs())
    return bool(bend > _ERRATIC or stuck[largest].double().mean() > 0.5)
