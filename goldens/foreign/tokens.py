"""Notices a port that was run on other tokens than the dump's, though it did not save them."""

import torch

from goldens.foreign.given import given_tensors, with_original
from goldens.foreign.mistakes import proven_mistake
from goldens.foreign.pairing import Pairing
from goldens.foreign.trials import other_inputs
from goldens.spec.keys import Key, Kind

_ROWS = 32
"""How many of the rows that differ are looked up."""


def refuse_other_tokens(pairing: Pairing) -> None:
    """Raise GoldenError if the port's embedding of an input is made of other rows of the right table."""
    survey, surveyor = pairing.survey, pairing.surveyor
    for pair in pairing.computed:
        site, overlap = survey.sites.get(pair.site), None
        if site and site.operation == "embedding" and survey.distance(pair) > pairing.close:
            overlap = survey.overlap(pair)
        if not site or not overlap or proven_mistake(site, overlap, pairing.close):
            continue
        keys = {key.kind: key for source in site.sources for key in source.keys}
        if Kind.INPUT in keys and Kind.WEIGHT in keys:
            own, theirs = (tensor.reshape(-1, site.shape[-1]) for tensor in (overlap.own, overlap.theirs))
            rows = theirs[(own - theirs).norm(dim=1) > pairing.close * own.norm(dim=1)][:_ROWS]
            gaps = torch.cdist(rows.double(), _table(pairing, keys[Kind.WEIGHT])).amin(1)
            if rows.any() and (gaps <= pairing.close * rows.norm(dim=1)).all():
                raise other_inputs(surveyor.case.name, pair.name, keys[Kind.INPUT])


def _table(pairing: Pairing, key: Key) -> torch.Tensor:
    case, dtype = pairing.surveyor.case, pairing.surveyor.dtype
    return with_original(case, dtype, lambda built: given_tensors(built)[key].detach().to("cpu", torch.float64))
