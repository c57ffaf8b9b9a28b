"""Measures what each operation of a run loses, by repeating it in fp64 on the same arguments."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from goldens.base.torch_private import tree_map_only, without_modes
from goldens.numerics.masks import MASKED_IN_ANY_DTYPE
from goldens.run.dispatch.modes import Args, KernelMode, Kwargs, written_by
from goldens.run.hooks.operations import OperationProbe, dense_tensors
from goldens.run.subject.builder import Subject
from goldens.spec.operations import Operation, OperationLoss

_CASTS = ("_to_copy", "copy_")
_NUDGE = 1e-6


def _signature(operation: Operation, args: Args, kwargs: Kwargs) -> object:
    """Equal for the same piece of code in two lanes."""
    numbers = [x for x in (*args, *kwargs.values()) if isinstance(x, int | float)]
    constants = tuple(f"{x:.6g}" if abs(x) < MASKED_IN_ANY_DTYPE else "mask" for x in numbers)
    return operation.lines[:1], operation.name.rstrip("_"), operation.derived, constants


class Signatures(OperationProbe):
    """Notes which code a run executes."""

    def __init__(self) -> None:
        self.seen: set[object] = set()

    def ran(self, operation: Operation, func: Any, args: Args, kwargs: Kwargs, mode: KernelMode) -> Any:
        self.seen.add(_signature(operation, args, kwargs))
        return mode.call(func, args, kwargs)


class OperationErrors(OperationProbe):
    """After a run, `losses` has an entry for each floating operation in the own code of `module`, or of any if None."""

    def __init__(self, module: str | None, in_fp64: Collection[object] | None) -> None:
        """`in_fp64` holds the signatures of the model's fp64 run, if it has one."""
        self.module, self.in_fp64 = module, in_fp64
        self.losses: list[OperationLoss] = []

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self.losses, self._device = [], subject.lane.device_type
        with super().attached(subject):
            yield subject

    def ran(self, operation: Operation, func: Any, args: Args, kwargs: Kwargs, mode: KernelMode) -> Any:
        skipped = func.is_view or {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view} & set(func.tags)
        operands = [tensor for tensor in dense_tensors(*args, *kwargs.values()) if tensor.is_floating_point()]
        # Other libraries' operators may do anything, such as talk to another process. `mode` looks inside them.
        foreign = func.namespace != "aten" or "empty" in operation.name
        if skipped or foreign or not operands or self.module not in (None, operation.module):
            return mode.call(func, args, kwargs)
        with without_modes(), torch.autocast(self._device, enabled=False):
            exact, nudged = (_in_fp64(func, args, kwargs, nudge) for nudge in (0.0, _NUDGE))
            before = operands[0].to("cpu", copy=True) if written_by(func, args, kwargs) else operands[0]
            masked = any(bool(tensor.cpu().double().amin() < -MASKED_IN_ANY_DTYPE) for tensor in operands)
        result = mode.call(func, args, kwargs)
        found = next(iter(dense_tensors(result)), None)
        if found is None or exact is None or nudged is None or not found.is_floating_point():
            return result
        if found.shape == exact.shape:
            with without_modes():
                wide = found.cpu().double()  # Few operations take an 8-bit float.
                overflows = exact.isfinite() & ~(wide.isfinite() | (masked & wide.isneginf()))
                own_code = self.in_fp64 is not None and _signature(operation, args, kwargs) not in self.in_fp64
                is_cast = operation.name in _CASTS
                extra = own_code and not is_cast and torch.Tag.pointwise in func.tags and before.shape == found.shape
                loss = OperationLoss(
                    operation,
                    found.dtype,
                    is_cast,
                    overflows=bool(overflows.any()),
                    error=_distance(exact, found),
                    magnified=_distance(exact, nudged) * max(torch.finfo(t.dtype).eps for t in operands) / _NUDGE,
                    extra=_distance(before, found) if extra else 0.0,
                )
            self.losses.append(loss)
        return result


def _in_fp64(func: Any, args: Args, kwargs: Kwargs, nudge: float) -> Tensor | None:
    """The operation's first result on fp64 copies of its arguments, with each element moved by up to `nudge`.

    It runs on the CPU, which has fp64 and which survives an argument that has left its range.
    """
    generator = torch.Generator().manual_seed(0)
    copies: dict[int, Tensor] = {}

    def copied(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copy = tensor.detach().cpu().to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)
            if nudge and copy.is_floating_point():
                noise = torch.rand(copy.shape, generator=generator, dtype=copy.dtype, device="cpu") - 0.5
                copy *= 1 + nudge * noise
            copies[id(tensor)] = copy
        return copies[id(tensor)]

    def wide(dtype: torch.dtype) -> torch.dtype:
        return torch.float64 if dtype.is_floating_point else dtype

    try:
        args, kwargs = tree_map_only(torch.dtype, wide, tree_map_only(Tensor, copied, (args, kwargs)))
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        return next(iter(dense_tensors(func(*args, **kwargs))), None)
    except RuntimeError:  # It has no fp64 kernel.
        return None


def _distance(exact: Tensor, other: Tensor) -> float:
    """The relative L2 distance, without masks and non-finite values."""
    if exact.shape != other.shape:
        return 0.0
    exact, other = exact.cpu().double(), other.cpu().double()
    usable = exact.isfinite() & other.isfinite() & (exact > -MASKED_IN_ANY_DTYPE)
    error, norm = (float(tensor.where(usable, 0).norm()) for tensor in (other - exact, exact))
    return error / norm if 0 < norm < math.inf else 0.0
