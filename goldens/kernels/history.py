"""Judges a candidate after another call, so that a stale cache, accumulator or result buffer shows."""

import math
from dataclasses import replace
from functools import partial

import torch

from goldens.kernels.pair import Run
from goldens.kernels.standard import Mismatch, Results, Standard
from goldens.numerics.equality import differ
from goldens.numerics.tensors import as_real, root_mean_square
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.keys import Key
from goldens.tolerance.constants import ROUNDING_EXCESS

_CLOSE = 4
"""In machine epsilons. Results that are no further apart than this agree, however well others do."""
_STALE = "Look for a cache, an accumulator or a workspace that is kept from one call to the next."
_FIRST = "Look for what only the first call does, such as autotuning without reset_to_zero or restore_value."


def mismatch_after_another_call(fresh: Standard) -> tuple[Standard, Mismatch | None]:
    """Call the candidate on other values, and then on the given ones. Also gives the standard that judged it."""
    pair, trial = fresh.pair, replace(fresh.trial, after_another_call=True)
    standard, found = fresh, attempt(pair.case, partial(pair.run, trial, candidate=True))
    mismatch = None
    if isinstance(found, CannotRun) or not fresh.matches_at_once(found):
        usual = attempt(pair.case, partial(pair.run, trial))
        if isinstance(usual, CannotRun):  # The reference cannot be called twice either, as when a cache is full.
            found = pair.run(fresh.trial, candidate=True)
        elif isinstance(found, CannotRun):
            raise found.error
        elif _remembers(fresh.usual, usual):
            standard = Standard(pair, trial)
        mismatch = standard.mismatch(found)
    if found.earlier and (mismatch is None or mismatch.failed):
        mismatch = _with_first_call(fresh, found, found.earlier, mismatch)
    return standard, mismatch or fresh.strided_mismatch(found, found.tensors if standard is fresh else None)


def _remembers(fresh: Run, later: Run) -> bool:
    """Whether the reference too depends on the call before, as a batch norm's statistics do."""
    if fresh.call.writes != later.call.writes or fresh.tensors.keys() != later.tensors.keys():
        return True
    pairs = ((tensor, later.tensors[key]) for key, tensor in fresh.tensors.items())
    return any(differ(one, other) for one, other in pairs if one is not None and other is not None)


def _with_first_call(fresh: Standard, found: Run, first: Run, mismatch: Mismatch | None) -> Mismatch | None:
    """Set the first call beside the reference's on the same values. That needs no truth, and so is cheap.

    The values may be ones that the kernel was never meant for, so being far off on them is no fault by itself.
    """
    pair, trial = fresh.pair, replace(fresh.trial, other_values=True)
    usual = attempt(pair.case, partial(pair.run, trial))
    if isinstance(usual, CannotRun):
        return mismatch
    keys = [finding.key for finding in mismatch.failed] if mismatch else list(fresh.expectations)
    gaps = {key: _gap(first.tensors, usual.tensors, key) for key in keys}
    close = _CLOSE * torch.finfo(pair.lane.dtype).eps
    if mismatch:
        was_right = all(
            ROUNDING_EXCESS * max(gaps[key], close) < _gap(found.tensors, fresh.usual.tensors, key) for key in keys
        )
        if was_right and max(gaps.values()) <= ROUNDING_EXCESS * close:
            return replace(mismatch, notes=["the call before it, on other values, was right"], advice=_STALE)
        return mismatch
    limits = {key: max(_gap(found.tensors, fresh.usual.tensors, key), close) for key in keys if gaps[key] > close}
    suspects = [key for key, limit in limits.items() if gaps[key] > ROUNDING_EXCESS * limit]
    if not suspects:
        return None
    again = attempt(pair.case, partial(pair.run, replace(trial, after_another_call=True), candidate=True))
    if isinstance(again, CannotRun):
        return None
    healed = [key for key in suspects if ROUNDING_EXCESS * _gap(again.tensors, usual.tensors, key) < gaps[key]]
    if not healed:
        return None
    # Only a comparison with the truth can tell that the first call was wrong, and not merely unlucky.
    mismatch = Standard(pair, trial).mismatch(first)
    note = "this happens only in the first call, which got other values than the given ones"
    return mismatch and replace(mismatch, notes=[note], advice=_FIRST)


def _gap(found: Results, usual: Results, key: Key) -> float:
    """The distance between two runs' results, relative to the second."""
    ours, theirs = found.get(key), usual.get(key)
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return 0.0
    theirs = as_real(theirs).double()
    ours = as_real(ours).to(theirs.device).double()
    if math.isfinite(distance := float((ours - theirs).norm())):
        size = float(theirs.norm())
    elif (theirs.isfinite() & ~ours.isfinite()).any():
        return math.inf
    else:
        distance, size = root_mean_square(ours - theirs), root_mean_square(theirs)
    return distance / size if size else math.inf if distance else 0.0
