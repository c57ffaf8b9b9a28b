"""Puts a failure of `assert_matches` in words."""

import math
from collections.abc import Iterator

import torch

from goldens.judge.outcome import Outcome, Verdict
from goldens.kernels.culprit import culprit_of
from goldens.kernels.regions import wrong_regions
from goldens.kernels.standard import Mismatch
from goldens.kernels.verdict import Diagnosis, diagnosis_of
from goldens.report.text import describe
from goldens.spec.keys import GRADIENTS, Key, Kind
from goldens.spec.lanes import FP64


def report(mismatch: Mismatch) -> str:
    """The usual report of a failed check, with advice that fits an assertion."""
    pair, failed = mismatch.standard.pair, mismatch.failed
    diagnosis = diagnosis_of(mismatch) if failed else Diagnosis(Verdict.STRUCTURE)
    writes = [f"the candidate {write.what}, and the reference does not" for write in mismatch.writes]
    if writes and not mismatch.changes:
        writes.append("its results are wrong too" if failed else "its results are right")
    version = str(torch.__version__)
    outcome = Outcome(
        pair.case.name,
        pair.lane,
        diagnosis.verdict,
        version,
        version,
        via="compiled" if diagnosis.only_compiled else "",
        eager_passes=diagnosis.only_compiled,
        culprit=culprit_of(mismatch) if failed and not diagnosis.only_compiled else None,
        changes=[*writes, *mismatch.changes],
        findings=mismatch.findings,
        notes=[*_places(mismatch), *_circumstances(mismatch), *filter(None, [diagnosis.note])],
        next_step=_advice(mismatch, diagnosis),
    )
    return describe(outcome)


def _places(mismatch: Mismatch) -> Iterator[str]:
    if mismatch.failed:
        worst = max(mismatch.failed, key=lambda finding: (finding.key.kind == Kind.OUTPUT, finding.excess))
        tensor = mismatch.found.tensors[worst.key]
        assert tensor is not None
        yield from wrong_regions(mismatch.standard.expectations[worst.key], tensor)


def _circumstances(mismatch: Mismatch) -> Iterator[str]:
    standard, call = mismatch.standard, mismatch.found.call
    if standard.trial.description:
        yield f"the given inputs match, but not with {standard.trial.description}"
    if call.strided_upstream:
        yield "this happens only when the upstream gradient is not contiguous"
    yield from mismatch.notes
    for name in standard.usual.call.given_upstream.keys() - call.given_upstream.keys():
        if Key(Kind.OUTPUT, name) in mismatch.found.tensors:
            yield f"{Key(Kind.OUTPUT, name)} requires a gradient in the reference only"
    if standard.truth_lane.precision != FP64:
        yield "the truth is the reference's fp32 run, since it has no fp64 one"
    if uncovered := standard.truth.facts.uncovered:
        yield f"{', '.join(sorted(uncovered))} may draw other numbers in each dtype and on each device"


def _advice(mismatch: Mismatch, diagnosis: Diagnosis) -> str:
    standard, found = mismatch.standard, mismatch.found
    if mismatch.changes:
        gradients = [key for key, t in standard.usual.tensors.items() if key.kind in GRADIENTS and t is not None]
        if any(found.tensors.get(key) is None for key in gradients):
            return (
                "If that tensor is a constant, turn off its requires_grad. "
                "If the candidate has no backward pass, call assert_matches under torch.no_grad()."
            )
        return "If this is intended, pass outputs= to select, reshape or cast what is compared."
    if not mismatch.failed:
        entries = standard.pair.scratch | {min(write.declared_as, key=str) for write in mismatch.writes}
        return (
            "Write to a new tensor, since other code may still read that one. "
            f"If the write is intended, pass scratch={sorted(entries, key=str)}."
        )
    if found.call.strided_upstream:
        return "Call .contiguous() on the upstream gradient, or follow its strides."
    return standard.trial.advice or mismatch.advice or _advice_on_numbers(mismatch, diagnosis)


def _advice_on_numbers(mismatch: Mismatch, diagnosis: Diagnosis) -> str:
    own = mismatch.standard.pair.own_weights
    if diagnosis.only_compiled:
        return "Try backend='aot_eager' and backend='eager' to find the stage of the compiler that is at fault."
    if diagnosis.verdict == Verdict.PRECISION or diagnosis.looks_like_rounding:
        return "Look for sums and statistics in a narrow dtype. If they are intended, give the reference the same."
    if own and own.differing:
        return (
            f"Each side runs with its own weights, and their values of {own.differing[0]!r} differ. "
            "If that is no fault, pass weight_map=dict to copy the reference's by name."
        )
    if own and own.unnamed:
        return (
            f"Each side runs with its own weights, and the candidate has no {own.unnamed[0]!r}. Check how its weights "
            "were made, or pass weight_map= to make them from the reference's. weight_map=dict copies them by name."
        )
    if any(finding.error == math.inf and not finding.remark.startswith("0 NaN") for finding in mismatch.failed):
        return "Fix the candidate. Memory from torch.empty holds NaN in this call, so look for unwritten elements too."
    return "Fix the candidate. If the difference is intended, make the same change in the reference."
