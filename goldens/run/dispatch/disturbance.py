"""Disturbs an fp64 run, to learn how far rounding could move each segment's result."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from goldens.base.torch_private import without_modes
from goldens.numerics import stream
from goldens.numerics.masks import MASKED
from goldens.run.dispatch.modes import Args, Kwargs, name_of
from goldens.run.probes import KernelProbe

_SHARE_OF_GAP = 1 / 8
"""A value that is nearly 1 moves by at most this share of what it lacks, so log(1 - p) responds in proportion."""


@dataclass(frozen=True)
class Disturbance:
    """Multiplies each value by 1 + size or by 1 - size, at random. Disturbances of one pattern share their signs.

    A value between -1 and 1 stays there, since it may be a probability or a cosine.
    """

    size: float
    pattern: int

    def applied(self, tensor: Tensor, name: str, first: int = 0, may_reuse: bool = False) -> Tensor:
        """`first` is where the tensor starts, if it is a part of the one that has this name.

        With `may_reuse`, nothing else holds the tensor, so it may be written to.
        """
        key = stream.key_of("disturbance", self.pattern, name)
        same_form = tensor.is_cpu and tensor.is_contiguous() and tensor.dtype is torch.float64
        copy = not (may_reuse and same_form)
        moved = tensor.detach().to("cpu", torch.float64, copy=copy, memory_format=torch.contiguous_format)
        flat = moved.view(-1).numpy()
        for start in range(0, flat.size, stream.BLOCK):
            block = flat[start : start + stream.BLOCK]
            up = stream.bits(key, first + start, block.size)
            changes = up * (2 * self.size) - self.size
            # Few weights are this large, and no smaller value but 0 is whole, near 1 or a mask's.
            large = np.flatnonzero(~(np.abs(block) <= 1 - abs(self.size) / _SHARE_OF_GAP))
            changes[large] = self._limited(changes[large], block[large], up[large])
            changes += 1
            block *= changes
        return moved if same_form else (tensor if may_reuse else torch.empty_like(tensor)).copy_(moved)

    def _limited(self, changes: np.ndarray, values: np.ndarray, up: np.ndarray) -> np.ndarray:
        sizes = np.abs(values)
        changes *= values != np.rint(values)  # Whole numbers are counts and positions, which no kernel rounds.
        if (near_one := sizes < 1).any():
            most = (1 - sizes[near_one]) * _SHARE_OF_GAP
            changes[near_one] = changes[near_one].clip(-most, most)
        # In a row that is all masked, rounding decides what a softmax gives.
        if (masked := ~(sizes < MASKED)).any():
            changes[masked] = -abs(self.size) * up[masked]
        return changes


class DisturbedKernels(KernelProbe):
    """Adds to a disturbed run the roundings that lie inside fused attention, and keeps its probabilities valid."""

    def __init__(self, disturbance: Disturbance) -> None:
        self._disturbance = disturbance

    def begin(self) -> None:
        self._attention: WeakSet[torch.UntypedStorage] = WeakSet()
        """The memory of the attention weights. Holding it would keep a long sequence's from being spilled."""
        self._count = 0

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name = name_of(func)
        if name == "binary_cross_entropy":  # A sum of disturbed probabilities may still pass 1.
            args = (args[0].clamp(0, 1), args[1].clamp(0, 1), *args[2:])
        result = self.mode.call(func, args, kwargs)
        if name == "_safe_softmax" and type(result) is Tensor and not result.is_nested:
            self._attention.add(result.untyped_storage())
        elif name == "_softmax_backward_data" and self._attention and args[1].untyped_storage() in self._attention:
            with without_modes():
                return self._as_fused(result, args[0], args[1])
        return result

    def _as_fused(self, of_scores: Tensor, of_weights: Tensor, weights: Tensor) -> Tensor:
        """A fused backward pass rounds the scores' gradient, and takes each row's mean from the rounded output."""
        self._count += 1
        scale = (weights * of_weights.square()).sum(-1, keepdim=True).sqrt()
        mean_error = self._disturbance.applied(scale, f"attention row {self._count}") - scale
        return self._disturbance.applied(of_scores, f"attention scores {self._count}") + weights * mean_error
