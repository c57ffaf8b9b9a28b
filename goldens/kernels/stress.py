"""The other inputs that `assert_matches(..., stress=True)` tries."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from goldens.kernels.pair import Trial
from goldens.kernels.ranges import Range, range_of, renormalised
from goldens.numerics.masks import MASKED
from goldens.numerics.tensors import is_dense
from goldens.run.state.layouts import with_strides
from goldens.run.trees import map_tensors, tensors_of
from goldens.spec.keys import Key, Kind

_EXPONENTS = (-10, 4, 8)
"""Powers of two, which round nothing. At -10 an epsilon of 1e-6 counts, and at 8 a square overflows fp16."""
_WIDE_RANGE_EXPONENTS = (-24, 16)
"""For inputs that have fp32's range."""
_ALIGNMENT = 16
"""In bytes. Kernels may rely on it, since torch's allocators give at least that."""
_NARROWEST = 8
"""A smaller size counts heads, coordinates or the like, and is no width."""
_UNLESS = "If such inputs cannot occur, leave out stress=True."


def stress_trials(given: Trial, halved: Collection[int] = ()) -> Iterator[Trial]:
    """Inputs in other layouts, then of odd widths, then of other sizes. The `halved` widths stay even."""
    tensors = tensors_of(given.inputs)
    yield from _other_layouts(given, tensors)
    yield from _odd_widths(given, tensors, halved)
    yield from _other_scales(given, tensors)


def _other_layouts(given: Trial, tensors: Mapping[str, Tensor]) -> Iterator[Trial]:
    if not any(map(_has_strides, tensors.values())):
        return
    strides = "Call .contiguous() on the inputs, or follow their strides."
    for description, change, advice in (
        ("inputs that are not contiguous: transposed strides", _transposed, strides),
        ("inputs that are not contiguous: gaps between elements", _with_gaps, strides),
        ("inputs that have a storage offset", _with_offset, "Start from data_ptr(), and not from the storage."),
    ):
        yield Trial(_mapped(given.inputs, partial(_relaid, change)), description, advice)


def _odd_widths(given: Trial, tensors: Mapping[str, Tensor], halved: Collection[int]) -> Iterator[Trial]:
    """For each even width, the inputs with every dimension of that size one shorter, or each of its halves."""
    dense = [tensor for tensor in tensors.values() if is_dense(tensor)]
    # Integers may be the lengths of groups of rows, which would no longer add up.
    dims = 1 if any(_is_index(tensor) for tensor in dense) else 2
    widths = {size for tensor in dense if tensor.is_floating_point() for size in tensor.shape[-dims:]}
    for width in sorted((size for size in widths if size >= _NARROWEST and size % 2 == 0), reverse=True):
        parts = 2 if width in halved else 1
        shorter = width - parts
        inputs, doubled = (_with_width(given.inputs, width, other, parts) for other in (shorter, 2 * width))
        if all(map(_stays_distinct, tensors.values(), tensors_of(inputs).values())):
            advice = "Mask the last, partial block, or raise an error for such widths."
            yield Trial(inputs, f"a width of {shorter} in place of {width}", advice, control=Trial(doubled))


def _other_scales(given: Trial, tensors: Mapping[str, Tensor]) -> Iterator[Trial]:
    """All floating inputs scaled together, then each of them alone, as far as its range allows."""
    first_names = {id(tensor): name for name, tensor in reversed(list(tensors.items()))}
    ranges = {name: range_of(tensor.detach()) for name, tensor in tensors.items() if first_names[id(tensor)] == name}
    names = [name for name, kind in ranges.items() if kind is not Range.FIXED]
    # A log decay is often the product of a negative rate and a positive step, so beside one, neither may grow.
    growing = {Range.ANY} if Range.NEGATIVE in ranges.values() else {Range.ANY, Range.POSITIVE}
    tried = []
    for group in [names, *([name] for name in names)]:
        narrow = any(tensors[name].dtype is torch.float16 for name in group)
        for exponent in _EXPONENTS if narrow else _EXPONENTS + _WIDE_RANGE_EXPONENTS:
            scales = {name: 2.0**exponent for name in group if exponent < 0 or ranges[name] in growing}
            if not scales or scales in tried:
                continue
            tried.append(scales)
            which = ", ".join(_scaled_part(name, ranges[name]) for name in scales)
            cause = "an exp() without its maximum or an early overflow"
            advice = f"Look for {'a missing epsilon or an underflow' if exponent < 0 else cause}. {_UNLESS}"
            inputs = _mapped(given.inputs, partial(_scaled, scales, ranges))
            yield Trial(inputs, f"{which} multiplied by 2**{exponent}", advice, scales)


def _mapped(inputs: Any, change: Callable[[str, Tensor], Tensor]) -> Any:
    changed: dict[int, Tensor] = {}  # One tensor passed twice stays one tensor.

    def once(name: str, tensor: Tensor) -> Tensor:
        if id(tensor) not in changed:
            changed[id(tensor)] = change(name, tensor.detach()).requires_grad_(tensor.requires_grad)
        return changed[id(tensor)]

    return map_tensors(once, inputs)


def _has_strides(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.numel() > 1


def _relaid(change: Callable[[Tensor], Tensor], _: str, tensor: Tensor) -> Tensor:
    return change(tensor) if _has_strides(tensor) else tensor


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def _with_gaps(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, tensor], -1)[..., 0]


def _with_offset(tensor: Tensor) -> Tensor:
    """The same values behind some of their own, so that a kernel which starts too early still reads valid indices."""
    offset, flat = max(_ALIGNMENT // tensor.element_size(), 1), tensor.flatten()
    return torch.cat([flat[-1:].expand(offset), flat])[offset:].view(tensor.shape)


def _is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and is_dense(tensor) and tensor.numel() > 0


def _with_width(inputs: Any, width: int, other: int, parts: int) -> Any:
    """Give the inputs another width, also where it is passed as a number or in a shape."""

    def renumbered(value: Any) -> Any:
        if type(value) in (tuple, list, torch.Size):
            return type(value)([renumbered(each) for each in value])
        return other if type(value) is int and value == width else value

    inputs = _mapped(inputs, partial(_resized, width, other, parts))
    if isinstance(inputs, Mapping):
        return {keyword: renumbered(value) for keyword, value in inputs.items()}
    return tuple(map(renumbered, inputs))


def _resized(width: int, other: int, parts: int, _: str, tensor: Tensor) -> Tensor:
    """Cut or repeat a tensor along every dimension of that width, in each of its equal parts."""
    if not is_dense(tensor):
        return tensor
    resized = tensor
    for dim in (dim for dim, size in enumerate(tensor.shape) if size == width):
        pieces = [torch.cat([piece, piece], dim).narrow(dim, 0, other // parts) for piece in resized.chunk(parts, dim)]
        resized = torch.cat(pieces, dim).contiguous()
    if _is_index(tensor) and (most := int(tensor.max())) <= width:  # They may be indices into it, or its length.
        return resized.where(resized != width, other) if most == width else resized.clamp(max=other - 1)
    return resized if resized is tensor else renormalised(resized, tensor)


def _stays_distinct(before: Tensor, after: Tensor) -> bool:
    """A kernel that scatters may rely on indices that do not repeat."""
    return not _is_index(before) or len(before.unique()) < before.numel() or len(after.unique()) == after.numel()


def _scaled_part(name: str, kind: Range) -> str:
    key = Key(Kind.INPUT, name)
    return f"the last row of {key}" if kind is Range.UNIT else key


def _scaled(scales: Mapping[str, float], ranges: Mapping[str, Range], name: str, tensor: Tensor) -> Tensor:
    if name not in scales:
        return tensor
    if ranges[name] is Range.UNIT:  # They may be decays, and a product of many tiny ones is zero in any dtype.
        scaled = tensor.clone()
        scaled[(-1,) * min(max(tensor.dim() - 1, 1), tensor.dim())] *= scales[name]
    else:
        scaled = tensor * scales[name]
    return with_strides(scaled.where(scaled.isfinite() & (tensor.abs() < MASKED), tensor), tensor)
