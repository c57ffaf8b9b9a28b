"""Turns each pair into a row of the report: whether it is wrong, and if so in what way."""

import math

import torch

from goldens.foreign.dtypes import narrowest_exact
from goldens.foreign.evidence import is_half_done
from goldens.foreign.mistakes import TRANSPOSED, proven_mistake
from goldens.foreign.pairing import Pairing
from goldens.foreign.result import Row
from goldens.foreign.sites import Site, culprit_of
from goldens.foreign.survey import Pair
from goldens.foreign.tolerances import measure
from goldens.judge.outcome import Verdict
from goldens.numerics.segment_error import MEASURES
from goldens.spec.lanes import precision_of
from goldens.tolerance.constants import FAR_ERROR, FLOOR
from goldens.tolerance.segments import SegmentFinding


def judged_rows(pairing: Pairing, misshapen: dict[str, Site]) -> list[Row]:
    """A row for each pair and each misshapen tensor, in the order of the run."""
    survey, claimed = pairing.survey, pairing.claimed
    measured = measure(pairing.surveyor, survey, pairing.computed)
    places = {name: place for place, name in enumerate(survey.tensors)}
    rows: list[tuple[float, Row]] = []
    for pair in pairing.computed:
        if pair in measured:
            site = survey.sites[pair.site]
            rows.append((site.order, _row(pairing, pair, culprit_of(site, claimed), measured[pair])))
        else:
            remark = "with the port's earlier values, the torch model no longer computes it"
            rows.append((math.inf, Row(pair.name, pair.site, "", math.inf, 0, Verdict.MATH, remark)))
    for name, site in misshapen.items():
        shape = max(site.shapes, key=len)
        remark = f"its shape is {list(survey.tensors[name].shape)}, and not {list(shape)}"
        row = Row(name, site.describe(), culprit_of(site, claimed), math.inf, 0, Verdict.MATH, remark)
        rows.append((site.order, row))
    return [row for _, row in sorted(rows, key=lambda each: (each[0], places[each[1].name]))]


def _row(pairing: Pairing, pair: Pair, module: str, finding: SegmentFinding) -> Row:
    site, overlap = pairing.survey.sites[pair.site], pairing.survey.overlap(pair)
    assert overlap is not None

    def row(error: float, allowed: float, verdict: Verdict, remark: str = "", mistake: str | None = None) -> Row:
        # A mistake in one operation's arguments is that operation's, however long the segment.
        owner = site.module if mistake in site.variants else module
        return Row(pair.name, site.describe(), owner, error, allowed, verdict, remark, mistake, site.backward)

    error, allowed = finding.error, finding.allowed
    if overlap.broken:
        remark = f"{overlap.broken} elements are NaN, infinite or masked on one side only"
        return row(math.inf, allowed.distance, Verdict.MATH, remark)
    if not site.floating:
        remark = "integers that no near-tie explains" if error.distance else "integers"
        return row(error.distance, 0, Verdict.MATH if error.distance else Verdict.OK, remark)
    figures, remark = (error[finding.measure], allowed[finding.measure]), MEASURES[finding.measure]
    if _is_transposed_output(pairing, pair, site):
        return row(math.inf, allowed.distance, Verdict.MATH, mistake=TRANSPOSED)
    if finding.ok:
        return row(*figures, Verdict.OK)
    epsilon = torch.finfo(pairing.surveyor.dtype).eps
    if mistake := proven_mistake(site, overlap, allowed.distance * epsilon):
        return row(*figures, Verdict.MATH, mistake=mistake)
    narrow = narrowest_exact(pairing.survey.tensors[pair.name])
    if narrow and epsilon < torch.finfo(narrow).eps and overlap.distance < FLOOR.distance * torch.finfo(narrow).eps:
        return row(*figures, Verdict.PRECISION, f"its values were rounded to {precision_of(narrow)}")
    is_far = finding.beyond_rounding or not overlap.distance <= FAR_ERROR
    # Rounding is scattered, so a scale for each row or channel would not explain it.
    is_far = is_far or is_half_done(pair, pairing.survey, overlap.distance / 2)
    return row(*figures, Verdict.MATH if is_far else Verdict.PRECISION, remark)


def _is_transposed_output(pairing: Pairing, pair: Pair, site: Site) -> bool:
    """Whether an output has the right shape, and the right values only once its last two axes are swapped.

    That is a layout if other tensors of the port have their last axis moved too, and otherwise a mistake.
    """
    shape = tuple(pairing.survey.tensors[pair.name].shape)
    if not site.output or site.reordered or shape not in site.shapes or len(shape) < 2 or shape[-1] != shape[-2]:
        return False
    layout = pair.layout
    swaps = layout.order in ((1, 0), (0, 2, 1)) and layout.shape[-2:] == shape[-2:]
    others = (other.layout.order for other in pairing.computed if other.site != pair.site)
    return swaps and all(order[-1] == len(order) - 1 for order in others)
