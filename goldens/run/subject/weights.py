"""A model's parameters and buffers: their names, their seeded values, and jitter."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from goldens.base.graphs import reached
from goldens.base.torch_private import is_persistent, own_buffers
from goldens.numerics import stream
from goldens.numerics.draws import draw_into, float32
from goldens.numerics.tensors import is_dense, is_inexact

_WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})
_RUNNING_STATISTICS = ("running_mean", "running_var")


def plain_name(name: str) -> str:
    """A name without what torch.compile and activation checkpointing add to it."""
    parts = name.split(".")
    return name if _WRAPPER_NAMES.isdisjoint(parts) else ".".join(part for part in parts if part not in _WRAPPER_NAMES)


def _aliases(model: nn.Module) -> list[tuple[Tensor, list[str]]]:
    found: dict[int, tuple[Tensor, list[str]]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        found.setdefault(id(parameter), (parameter, []))[1].append(plain_name(name))
    return list(found.values())


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    """A tied weight goes by the first of its names in the alphabet, so the order of definition is free."""
    return {min(names): parameter for parameter, names in _aliases(model)}


def ties_of(model: nn.Module) -> list[list[str]]:
    return sorted(sorted(names) for _, names in _aliases(model) if len(names) > 1)


def buffers_of(model: nn.Module, persistent: bool = True) -> dict[str, Tensor]:
    return {
        plain_name(f"{prefix}.{name}" if prefix else name): buffer
        for prefix, module in model.named_modules()
        for name, buffer in own_buffers(module).items()
        if buffer is not None and is_persistent(module, name) == persistent
    }


def seeded_tensors(model: nn.Module) -> dict[str, Tensor]:
    statistics = {name: buffer for name, buffer in buffers_of(model).items() if name.endswith(_RUNNING_STATISTICS)}
    return {name: tensor for name, tensor in (parameters_of(model) | statistics).items() if is_inexact(tensor)}


def _centre_and_spread(name: str, shape: torch.Size) -> tuple[float, float]:
    """From the name and shape alone, so that replacing a module's class keeps its weights."""
    leaf = name.rpartition(".")[2].lower()
    if len(shape) < 2:
        is_shift = any(word in leaf for word in ("bias", "beta", "mean"))
        return (0.0 if is_shift else 1.0), 0.1
    # A convolution's weight sums over all but its first dimension; a stack of expert matrices does not.
    fan_in = math.prod(shape[1:]) if leaf.startswith("weight") else shape[-1]
    return 0.0, math.sqrt(3 / max(fan_in, 1))


def seed_tensor(tensor: Tensor, name: str, seed: int) -> None:
    seed_part(tensor, 0, tensor.shape, name, seed)


def seed_part(part: Tensor, first: int, shape: torch.Size, name: str, seed: int) -> None:
    """Fill `part` with the seeded values of a weight of this shape, from position `first` on."""
    centre, spread = map(float32, _centre_and_spread(name, shape))
    draw_into(part, stream.key_of("weight", seed, name), lambda draws: draws.signed() * spread + centre, first)


@dataclass(frozen=True)
class Jitter:
    """Multiplies each value by 1 + size * u, with u uniform in [-1, 1). Jitters of one pattern share their u."""

    size: float
    pattern: int

    def applied(self, tensor: Tensor, name: str, in_place: bool = False) -> Tensor:
        return self._multiplied(tensor, name, in_place, 0)

    def applied_to_part(self, part: Tensor, first: int, name: str, shape: torch.Size) -> Tensor:
        """For the flat part of a weight of this shape that starts at position `first`. It may be changed in place."""
        return self._multiplied(part, name, True, first)

    def _multiplied(self, tensor: Tensor, name: str, in_place: bool, first: int) -> Tensor:
        if not is_inexact(tensor) or not is_dense(tensor) or tensor.is_meta:
            return tensor
        key = stream.key_of("jitter", self.pattern, name)
        dense = tensor.detach().resolve_conj().to("cpu", copy=not in_place).contiguous()
        flat = (torch.view_as_real(dense) if dense.is_complex() else dense).view(-1).numpy()
        for start in range(0, flat.size, stream.BLOCK):
            block = flat[start : start + stream.BLOCK]
            # Few weights are this large, and no smaller value but 0 is whole or comes to pass 1.
            large = np.flatnonzero(~(np.abs(block) < 1 - 2 * abs(self.size)))
            before = block[large]
            with np.errstate(invalid="ignore"):  # An infinity is put back below.
                change = block * stream.signed(key, first + start, block.size)
                change *= self.size
                block += change
            # Whole numbers are masks, counts and positions, which no kernel rounds. Infinities count as whole.
            moved = np.where(before == np.rint(before), before, block[large])
            block[large] = np.where(np.abs(before) < 1, moved.clip(-1, 1), moved)  # A probability must stay one.
        return dense if tensor.is_cpu and tensor.is_contiguous() else torch.empty_like(tensor).copy_(dense)


def origins_of(tensors: Collection[Tensor]) -> list[Tensor]:
    """The leaves that these tensors are, or were computed from."""
    starts: list[Any] = [tensor.grad_fn for tensor in tensors]
    nodes = reached(starts, lambda node: (earlier for earlier, _ in node.next_functions), lambda node: node is not None)
    found = [node.variable for node in nodes if not node.next_functions and hasattr(node, "variable")]
    return [tensor for tensor in tensors if tensor.grad_fn is None] + found
