"""Finds the parts of a result that must also be judged on their own, since its other elements would drown them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from goldens.numerics.masks import MASKED
from goldens.numerics.tensors import as_real, is_dense

_HUGE = (2.0**6, 2.0**10, 2.0**16)
"""The sizes above which some elements may drown the others, as masks of -100, -1e4 and -1e9 do."""
_FAR_BELOW = 8
_FEWEST_ORDINARY = 8
_RESIDUE = 1e-8
"""Beside huge elements, one of this size may be all that fp64 leaves of a zero."""
_FAR_NOISIER = 32


@dataclass(frozen=True)
class Given:
    """What the inputs say about where a result's elements may be drowned."""

    leftovers: Sequence[Tensor] = ()
    """The earlier values of the inputs that the reference writes to."""
    is_scaled: bool = False
    """Whether stress has scaled them, so that nothing is of ordinary size."""
    has_huge: bool = False


ORDINARY = Given()


def has_huge_elements(tensors: Iterable[Tensor]) -> bool:
    floating = (as_real(tensor.detach()) for tensor in tensors if tensor.is_floating_point() and is_dense(tensor))
    return any(bool((tensor.abs().nan_to_num(0.0, 0.0) >= _HUGE[0]).any()) for tensor in floating)


def drowned_parts(truth: Tensor, usual: Tensor, dtype: torch.dtype, given: Given) -> Iterator[Tensor]:
    """Masks of the elements, each within the one before. `usual` is the reference's own result, in `dtype`."""
    part = _written_elements(truth, given.leftovers)
    if part is not None:
        yield part
    if given.is_scaled:
        return
    if (ordinary := _ordinary_elements(truth, part)) is not None:
        yield (part := ordinary)
    if given.has_huge and (accurate := _accurate_rows(truth, usual, torch.finfo(dtype).eps, part)) is not None:
        yield accurate


def _accurate_rows(truth: Tensor, usual: Tensor, epsilon: float, among: Tensor | None) -> Tensor | None:
    """The other rows, if a few hold nearly all of the reference's error, as rows that are masked throughout do."""
    if truth.dim() < 2:
        return None
    usable = (truth.abs() < MASKED) & usual.isfinite()
    usable = usable if among is None else usable & among
    errors, sizes = (each.where(usable, 0).norm(dim=-1, keepdim=True) for each in (usual - truth, truth))
    if not sizes.any():
        return None
    shares = (errors / sizes)[sizes > 0]
    typical = max(float(shares.kthvalue(1 + len(shares) // 4).values), epsilon / 4)
    accurate = errors <= _FAR_NOISIER * typical * sizes
    return usable & accurate if _FAR_BELOW * errors[accurate].norm() < errors.norm() else None


def _written_elements(truth: Tensor, leftovers: Sequence[Tensor]) -> Tensor | None:
    """The new elements, if the result is a buffer in which others still hold what they held before the call."""
    for before in map(as_real, leftovers):
        if before.shape == truth.shape:
            written = (truth != before.to(truth)) & ~truth.isnan()
            if truth[written].any() and not written.all():
                return written
    return None


def _ordinary_elements(truth: Tensor, among: Tensor | None) -> Tensor | None:
    """The elements of ordinary size, if some huge ones hold nearly all of the norm."""
    least, most = torch.aminmax(truth)
    if least > -_HUGE[0] and most < _HUGE[0]:
        return None
    sizes = truth.abs().nan_to_num(0.0, 0.0)
    sizes = sizes.where(sizes < MASKED if among is None else among & (sizes < MASKED), 0)
    limit = next(_limits_of_ordinary(sizes), None)
    if limit is None:
        return None
    return truth.abs() < limit if among is None else among & (truth.abs() < limit)


def _limits_of_ordinary(sizes: Tensor) -> Iterator[float]:
    for limit in _HUGE:
        below = sizes[(sizes < limit) & (sizes > _RESIDUE * limit)]
        # The small elements of a tensor that is large throughout are spread evenly up to the limit. They are small
        # because terms cancel, and so cannot be judged on their own.
        apart = len(below) >= _FEWEST_ORDINARY and below.median() < limit / _FAR_BELOW
        if apart and _FAR_BELOW * below.norm() < sizes.norm():
            yield limit
