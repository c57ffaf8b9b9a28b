"""Copies and converts tensors without changing how they lie in memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_MARGIN = 2**20
"""How many elements on either side of some views are copied with them. They may be a batch of a whole dataset."""


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The memory of a plain tensor. Sparse and nested tensors and subclasses have none of their own."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return tensor.untyped_storage() if plain else None


def is_whole(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def overlaps(tensor: Tensor) -> bool:
    """Whether two elements may share one address, as in an expanded tensor."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def with_strides(values: Tensor, like: Tensor) -> Tensor:
    """A copy with `like`'s strides, gaps included, in memory of its own."""
    if like.layout is not torch.strided or like.is_nested or like.is_contiguous() or overlaps(like):
        return values.clone()
    return torch.empty_strided(like.shape, like.stride(), dtype=values.dtype, device=values.device).copy_(values)


def converted(
    tensors: Mapping[str, Tensor],
    convert: Callable[[str, Tensor], Tensor],
    dtype_of: Callable[[str, Tensor], Hashable] = lambda name, tensor: None,
    *,
    keep_memory: bool = True,
) -> dict[str, Tensor]:
    """Return new tensors with the values that `convert` gives, cut off from autograd.

    One tensor under two names stays one tensor. With `keep_memory`, views keep their offsets, and those that share
    memory still do: `convert` then gets all of that memory, flat. `dtype_of` tells apart views that get other dtypes.
    """
    made: dict[int, Tensor] = {}
    for group in _groups(tensors, dtype_of, keep_memory):
        name, first = next(iter(group.items()))
        if keep_memory and _are_views(group):
            memory, layouts = _memory_of(group)
            memory = convert(name, memory).clone()
            made |= {
                id(t): memory.as_strided(*layout).detach() for t, layout in zip(group.values(), layouts, strict=True)
            }
        else:
            made[id(first)] = with_strides(convert(name, first.detach()), first)
    return {name: made[id(tensor)] for name, tensor in tensors.items()}


def copied(tensors: Mapping[str, Tensor], *, keep_memory: bool = True) -> dict[str, Tensor]:
    """As `converted`, with the same values. A model may write to the copies, and gradients reach the originals."""
    made: dict[int, Tensor] = {}
    for group in _groups(tensors, lambda name, tensor: None, keep_memory):
        if keep_memory and _are_views(group):
            memory, layouts = _memory_of(group)
            memory = _SharedCopy.apply(memory, layouts, *group.values())
            for tensor, layout in zip(group.values(), layouts, strict=True):
                made[id(tensor)] = (memory if tensor.requires_grad else memory.detach()).as_strided(*layout)
        else:
            (tensor,) = group.values()
            made[id(tensor)] = with_strides(tensor, tensor)
    return {name: made[id(tensor)] for name, tensor in tensors.items()}


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class _SharedCopy(torch.autograd.Function):
    """Copies the memory behind some views. Each view's gradient is that of the places which it covers."""

    @staticmethod
    def forward(ctx: Any, memory: Tensor, layouts: list[_Layout], *views: Tensor) -> Tensor:
        ctx.layouts = layouts
        return memory.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        flat = gradient.clone(memory_format=torch.contiguous_format)
        return None, None, *(flat.as_strided(*layout).clone() for layout in ctx.layouts)


def _groups(
    tensors: Mapping[str, Tensor], dtype_of: Callable[[str, Tensor], Hashable], keep_memory: bool
) -> list[dict[str, Tensor]]:
    """The tensors, each under its first name, with those that share memory together."""
    groups: dict[object, dict[str, Tensor]] = defaultdict(dict)
    seen: set[int] = set()
    for name, tensor in tensors.items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            shares = keep_memory and _has_layout(tensor)
            groups[(storage_of(tensor), tensor.dtype, dtype_of(name, tensor)) if shares else id(tensor)][name] = tensor
    return list(groups.values())


def _has_layout(tensor: Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.is_meta
    return storage_of(tensor) is not None and not special and tensor.numel() > 0


def _are_views(group: Mapping[str, Tensor]) -> bool:
    first = next(iter(group.values()))
    return len(group) > 1 or (_has_layout(first) and (overlaps(first) or not is_whole(first)))


def _memory_of(group: Mapping[str, Tensor]) -> tuple[Tensor, list[_Layout]]:
    """The memory around some views as a flat tensor, and where each lies in it."""
    views = list(group.values())
    ends = [t.storage_offset() + sum((n - 1) * s for n, s in zip(t.shape, t.stride(), strict=True)) for t in views]
    start = max(min(view.storage_offset() for view in views) // _MARGIN - 1, 0) * _MARGIN
    stop = min(max(ends) + _MARGIN, views[0].untyped_storage().nbytes() // views[0].element_size())
    memory = views[0].detach().as_strided((stop - start,), (1,), start)
    return memory, [_Layout(view.shape, view.stride(), int(view.storage_offset() - start)) for view in views]


def layout_of(tensor: Tensor) -> object:
    """Equal for two tensors of one storage that hold the same elements in the same way."""
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
