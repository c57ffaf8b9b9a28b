"""The extreme inputs that `assert_matches(..., stress=True)` tries."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from goldens.capture.layouts import with_strides
from goldens.capture.trees import map_tensors
from goldens.kernels.executor import tensors_by_name
from goldens.kernels.pair import Trial
from goldens.numerics.row_norms import MASKED
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import DTYPES

_EXPONENTS = (-10, 4, 8)
"""Powers of two, which round nothing. At -10 an epsilon of 1e-6 counts, and at 8 a square overflows fp16."""
_WIDE_RANGE_EXPONENTS = (-24, 16)
"""For inputs that have fp32's range."""


def stress_trials(given: Trial) -> Iterator[Trial]:
    """Inputs with other strides, then all floating inputs scaled together, then each of them scaled alone."""
    tensors = tensors_by_name(given.inputs)
    if any(map(_has_strides, tensors.values())):
        for description, change in (("transposed strides", _transposed), ("gaps between elements", _with_gaps)):
            yield Trial(_mapped(given, partial(_relaid, change)), f"inputs that are not contiguous: {description}")
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    names = [name for name, tensor in tensors.items() if first_names[id(tensor)] == name and _is_scalable(tensor)]
    for group in ([names] if names else []) + [[name] for name in names if len(names) > 1]:
        narrow = any(tensors[name].dtype is torch.float16 for name in group)
        which = Key(Kind.INPUT, group[0]) if len(group) == 1 else "every floating input"
        for exponent in _EXPONENTS if narrow else _EXPONENTS + _WIDE_RANGE_EXPONENTS:
            scales = dict.fromkeys(group, 2.0**exponent)
            yield Trial(_mapped(given, partial(_scaled, scales)), f"{which} multiplied by 2**{exponent}", scales)


def _mapped(given: Trial, change: Callable[[str, Tensor], Tensor]) -> tuple[object, ...]:
    changed: dict[int, Tensor] = {}  # One tensor passed twice stays one tensor.

    def once(name: str, tensor: Tensor) -> Tensor:
        if id(tensor) not in changed:
            changed[id(tensor)] = change(name, tensor.detach()).requires_grad_(tensor.requires_grad)
        return changed[id(tensor)]

    return map_tensors(once, given.inputs)


def _has_strides(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized and tensor.numel() > 1


def _is_scalable(tensor: Tensor) -> bool:
    """A tensor of whole numbers is a mask, or holds counts or positions."""
    if tensor.dtype not in DTYPES.values() or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return not torch.equal(tensor, tensor.round())


def _scaled(scales: dict[str, float], name: str, tensor: Tensor) -> Tensor:
    if name not in scales:
        return tensor
    scaled = tensor * scales[name]
    return with_strides(scaled.where(scaled.isfinite() & (tensor.abs() < MASKED), tensor), tensor)


def _relaid(change: Callable[[Tensor], Tensor], _: str, tensor: Tensor) -> Tensor:
    return change(tensor) if _has_strides(tensor) else tensor


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def _with_gaps(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, tensor], -1)[..., 0]
