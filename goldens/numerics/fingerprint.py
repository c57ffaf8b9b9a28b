"""One number that identifies a tensor of an fp64 run. It is part of the file format."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from goldens.numerics.masks import MASKED
from goldens.numerics.sketch import BLOCK, bucket_table, sign_table, sketch

SAME = 2e-12
"""How far apart two fingerprints of the same math may be, relative to their size."""
_LARGE = 4321.5
_WEIGHTS = np.sqrt(np.arange(1, 17) / 16)


def fingerprint(tensor: Tensor, masks: bool = True) -> float:
    """Ten times the norm, plus a projection on a fixed vector. Only the order of the elements counts, not the shape.

    Without `masks`, large finite values are taken as they are, which is far quicker.
    """
    if tensor.is_cpu and tensor.dtype is torch.float64 and tensor.numel() <= BLOCK:
        # NumPy gives the same number for a small tensor in a fraction of the time. einsum uses no threads.
        flat = tensor.numpy(force=True).reshape(-1)
        norm = math.sqrt(np.einsum("i,i", flat, flat))
        if 0 < norm < _LARGE:
            return abs(10 * norm + float(np.einsum("i,i", flat, _projection()[: len(flat)])))
    real = tensor.detach().resolve_conj().resolve_neg()
    real = (torch.view_as_real(real) if real.is_complex() else real).to(torch.float64)
    norm = float(torch.linalg.vector_norm(real))
    if not norm < (_LARGE if masks else math.inf):
        # A mask's entries would drown the others, and each dtype has its own.
        real = real.nan_to_num(MASKED / 2).clamp_(-MASKED, MASKED).asinh_()
        norm = float(torch.linalg.vector_norm(real))
    if not norm:
        return blank_fingerprint(real)
    return abs(10 * norm + float(np.einsum("i,i", sketch(real, len(_WEIGHTS)).cpu().numpy(), _WEIGHTS)))


def blank_fingerprint(tensor: Tensor) -> float:
    """The fingerprint of a real tensor of this size that holds only zeros."""
    return float(np.log(tensor.numel() + np.pi))


@cache
def _projection() -> np.ndarray:
    """The vector that a tensor of at most one block is projected on."""
    cpu = torch.device("cpu")
    return (sign_table(cpu).numpy() * _WEIGHTS[bucket_table(len(_WEIGHTS), cpu).numpy()])[:BLOCK]


def are_known(fingerprints: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each fingerprint, whether the sorted array `known` holds it."""
    margin = SAME * np.abs(fingerprints)
    return np.searchsorted(known, fingerprints - margin) < np.searchsorted(known, fingerprints + margin, "right")


def distinct(fingerprints: np.ndarray) -> np.ndarray:
    """The fingerprints in order, with one of each."""
    ordered = np.sort(fingerprints)
    return ordered[np.diff(ordered, prepend=-np.inf) > SAME / 100 * np.abs(ordered)]
