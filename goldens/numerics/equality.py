"""Tells whether tensors of one shape and dtype hold the same values, in ways that suit their device."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from goldens.numerics.tensors import as_real
from goldens.numerics.transfer import to_host

_STACK_BYTES = 2**25


def equal_on_cpu(first: Tensor, second: Tensor) -> bool:
    """torch.equal takes one element at a time, so where it can be, it is given eight bytes as one."""
    if all(_is_whole_words(tensor) for tensor in (first, second)):
        first, second = (tensor.detach().view(-1).view(torch.int64) for tensor in (first, second))
    return torch.equal(first, second)


def _is_whole_words(tensor: Tensor) -> bool:
    aligned = tensor.nbytes % 8 == 0 and tensor.storage_offset() * tensor.element_size() % 8 == 0
    return aligned and tensor.numel() > 1 and tensor.is_contiguous() and not tensor.is_neg()


def equal_pairs(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
    """Compare many pairs on a GPU, with a few kernels for each shape and one read."""
    alike: dict[object, list[int]] = defaultdict(list)
    for index, (first, _) in enumerate(pairs):
        alike[first.device, first.dtype, first.shape].append(index)
    order, flags = [], []
    for indices in alike.values():
        height = max(1, _STACK_BYTES // pairs[indices[0]][0].nbytes)
        for start in range(0, len(indices), height):
            firsts, seconds = zip(*(pairs[index] for index in indices[start : start + height]), strict=True)
            flags.append((torch.stack(firsts) == torch.stack(seconds)).reshape(len(firsts), -1).all(1))
        order += indices
    found = dict(zip(order, (same for part in to_host(flags) for same in part.tolist()), strict=True))
    return [found[index] for index in range(len(pairs))]


def any_changed(before: Tensor, now: Tensor) -> Tensor:
    """Whether any element has another value, NaN being equal to NaN. It is a tensor, so that a GPU is not waited for.

    Version counters would not do, since a kernel that writes through a pointer leaves them alone.
    """
    if before.shape != now.shape:
        return torch.tensor(True)
    return ((before != now) & ((before == before) | (now == now))).any()


def differ(before: Tensor, now: Tensor) -> bool:
    """Whether two tensors of any dtype have other values."""
    if before.layout is not torch.strided or before.is_nested:
        return False
    if before.is_floating_point() and before.element_size() == now.element_size() == 1:  # Few operations take these.
        before, now = before.view(torch.uint8), now.view(torch.uint8)
    before, now = as_real(before), as_real(now)
    return not torch.equal(before, now) and bool(any_changed(before, now))
