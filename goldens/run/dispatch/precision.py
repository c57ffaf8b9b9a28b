"""The mode that runs every operation in true fp64."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from goldens.run.dispatch.cuda_fp64 import FORMULAS, by_formula
from goldens.run.dispatch.modes import (
    Args,
    KernelMode,
    Kwargs,
    bind,
    formals,
    is_choice,
    name_of,
    tensors_in,
    written_by,
    written_names,
)
from goldens.run.lean.lazy_weight import LazyWeight, call_plainly
from goldens.run.randomness.portable import PortableRandomness, may_draw

_WIDE = (torch.float64, torch.complex128)


@cache
def _is_narrow(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and dtype not in _WIDE


def _promoted(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDE[value.is_complex()]) if _is_narrow(value.dtype) else value
    if isinstance(value, torch.dtype) and _is_narrow(value):
        return _WIDE[value.is_complex]
    if type(value) in (list, tuple):
        return type(value)(map(_promoted, value))
    return value


def _awaits_storage(name: str, args: Args) -> bool:
    """torch.load and deepcopy make an empty tensor and then point it at bytes of the old dtype."""
    if name == "new_empty":
        return list(args[1]) in ([], [0])
    return (name == "empty" and list(args[0]) == [0]) or (name == "lift_fresh" and args[0].numel() == 0)


def _is_foreign(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.untyped_storage().resizable()


def grouped_product(left: Tensor, right: Tensor, ends: Tensor | None) -> Tensor:
    """What `_grouped_mm` computes. `ends` cuts each 2-D operand into groups."""
    if ends is None:
        return left @ right
    groups = [slice(*span) for span in pairwise([0, *ends.tolist()])]
    if left.dim() == right.dim() == 2:
        return torch.stack([left[:, group] @ right[group] for group in groups])
    result = left.new_zeros(left.shape[-2], right.shape[-1])
    for index, group in enumerate(groups):
        if left.dim() == 2:
            result[group] = left[group] @ right[index]
        else:
            result[:, group] = left[index] @ right[:, group]
    return result


class Promotion(KernelMode):
    """Runs every operation in fp64, and notes those that cannot be."""

    def __init__(self, randomness: PortableRandomness | None = None) -> None:
        """`randomness` runs the operations that may draw, once they are promoted."""
        super().__init__()
        self.randomness = randomness
        self.narrow: list[str] = []
        self.chose = False

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name = name_of(func)
        if func.namespace != "aten" and any(isinstance(tensor, LazyWeight) for tensor in tensors_in((args, kwargs))):
            return call_plainly(self.handle, func, args, kwargs)  # Only then can the mode stay on inside it.
        if func is torch.ops.aten.view.dtype:
            source, target = args[0].dtype, args[1]
            # As safetensors loads a checkpoint. Memory that cannot be resized did not come from an operation.
            reads_file = source is torch.uint8 and (target in _WIDE or _is_foreign(args[0]))
            if not reads_file and (
                (source in _WIDE) != (target in _WIDE)
                or _is_narrow(target)
                or source.is_floating_point != target.is_floating_point
            ):
                self.narrow.append(f"the bit view .view({target})")
            return func(*args, **kwargs)
        # A view is exact, and promoting it would cut it off from its base.
        if (func.is_view and name != "lift_fresh") or name == "set_" or _awaits_storage(name, args):
            return func(*args, **kwargs)
        self.chose = self.chose or is_choice(func, args)
        names, written = formals(func)[0], written_names(func)
        args = tuple([value if key in written else _promoted(value) for key, value in zip(names, args, strict=False)])
        if kwargs:
            kwargs = {key: value if key in written else _promoted(value) for key, value in kwargs.items()}
        if name == "_grouped_mm":
            given = bind(func, args, kwargs)
            if given["bias"] is None:
                return grouped_product(given["self"], given["mat2"], given["offs"])
        if name in FORMULAS and args[0].is_cuda:
            result = by_formula(name, bind(func, args, kwargs))
        elif self.randomness and may_draw(func):
            result = self.randomness.handle(func, args, kwargs)
        else:
            result = self.call(func, args, kwargs)
        targets = written_by(func, args, kwargs) if written else []
        for tensor in tensors_in([result, targets] if targets else result):
            if _is_narrow(tensor.dtype) and tensor.numel():
                self.narrow.append(f"{func}, which gives {tensor.dtype}")
        return result


@contextmanager
def true_fp64(randomness: PortableRandomness | None = None) -> Iterator[Promotion]:
    default, mode = torch.get_default_dtype(), Promotion(randomness)
    torch.set_default_dtype(torch.float64)
    try:
        with mode:
            yield mode
    finally:
        torch.set_default_dtype(default)
