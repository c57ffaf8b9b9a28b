"""Names the mistakes that a wrong tensor's values prove."""

from collections.abc import Iterator

import torch
from torch import Tensor

from goldens.foreign.overlap import Overlap
from goldens.foreign.sites import Site
from goldens.run.dispatch.modes import Args
from goldens.tolerance.constants import SMALL

NO_BIAS = "the bias is missing"
TRANSPOSED = "its last two axes are transposed"
_ROTARY = "it mixes up interleaved rotary pairs and split halves"
_EXPLAINED = 0.25
"""A mistake must leave less than this share of the error, or it is only one of many that fit."""
_FEWEST_CHANNELS = 4


def variants_of(operation: str, args: Args, result: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """What a product or a convolution gives with a transposed weight, or without its bias."""
    found = {}
    if operation in ("mm", "addmm"):
        left, right = args[-2:]
        if right.shape[0] == right.shape[1]:
            product = left.to(dtype) @ right.to(dtype).T
            found["the weight is transposed"] = product + args[0] if operation == "addmm" else product
        if operation == "addmm":
            found[NO_BIAS] = result - args[0]
    elif operation == "convolution" and args[2] is not None:
        found[NO_BIAS] = result - args[2].view(-1, *[1] * (result.dim() - 2))
    return {mistake: values.detach().to("cpu", dtype) for mistake, values in found.items()}


def proven_mistake(site: Site, overlap: Overlap, within: float) -> str | None:
    """The mistake that turns a site's values into the port's, to within this distance, if there is one."""
    limit = min(within, _EXPLAINED * overlap.distance)
    if overlap.own.numel() < SMALL or overlap.broken or not site.floating or not limit:
        return None
    for mistake, own, theirs in _trials(site, overlap):
        if theirs.any() and Overlap.of(own, theirs, None).distance <= limit:
            return mistake
    return _ROTARY if _has_other_rotary_pairs(site, overlap, limit) else None


def _trials(site: Site, overlap: Overlap) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each mistake, with two tensors that are equal if it was made."""
    own, theirs = overlap.own, overlap.theirs
    for mistake, values in site.variants.items():
        yield mistake, values if overlap.compared is None else values.where(overlap.compared, 0), theirs
    if own.any():
        factor = float((own.double() * theirs).sum() / own.double().square().sum())
        digits = f"{factor:.4g}" if abs(factor - 1) > 0.01 else f"{factor:.7g}"
        yield f"it is off by a constant factor of {digits}", own * factor, theirs
    for shape in sorted(site.shapes, key=len, reverse=True):
        ours, others = own.reshape(shape), theirs.reshape(shape)
        for axis, size in enumerate(shape):
            for first in (0, 1) if size > 2 else ():
                mistake = f"it is shifted by one position along axis {axis} of {list(shape)}"
                yield mistake, ours.narrow(axis, first, size - 1), others.narrow(axis, 1 - first, size - 1)
        if len(shape) > 1 and shape[-1] == shape[-2]:
            yield TRANSPOSED, ours.mT, others
        if shape and shape[-1] % 2 == 0 and shape[-1] >= _FEWEST_CHANNELS:  # As in a table of cosines.
            yield _ROTARY, _interleaved(ours), others
            yield _ROTARY, ours, _interleaved(others)


def _interleaved(tensor: Tensor) -> Tensor:
    return torch.stack(tensor.chunk(2, -1), -1).flatten(-2)


def _has_other_rotary_pairs(site: Site, overlap: Overlap, limit: float) -> bool:
    """A rotation keeps the length of each pair. So the two sides kept those of different pairs of one tensor."""
    for unrotated in _recent_values(site):
        before, own, theirs = (t.double().reshape(site.shape) for t in (unrotated, overlap.own, overlap.theirs))
        if overlap.compared is not None:
            before = before.where(overlap.compared, 0)
        for halves in (True, False):
            own_kept, their_kept = (
                Overlap.of(_lengths(before, split), _lengths(after, split), None).distance <= limit
                for after, split in ((own, halves), (theirs, not halves))
            )
            if own_kept and their_kept and Overlap.of(before, theirs, None).distance > limit:
                return True
    return False


def _lengths(tensor: Tensor, halves: bool) -> Tensor:
    return torch.hypot(*tensor.chunk(2, -1)) if halves else torch.hypot(tensor[..., ::2], tensor[..., 1::2])


def _recent_values(site: Site) -> Iterator[Tensor]:
    """The values a few operations before a site, in each order of axes that may be the site's."""
    if len(site.shape) < 2 or site.shape[-1] % 2 or site.shape[-1] < _FEWEST_CHANNELS or site.values is None:
        return
    recent = [site]
    for _ in range(4):
        recent = list(dict.fromkeys(source for each in recent for source in each.sources if not source.given))
        for source in recent:
            if source.values is None or source.values.numel() != site.values.numel():
                continue
            yield source.values
            if len(site.shape) > 2:  # Heads and time are usually swapped on the way.
                *batch, heads, time, width = site.shape
                yield source.values.reshape(*batch, time, heads, width).transpose(-2, -3)
