"""Reduces a half-precision tensor and its fp64 truth to three norms for each row, on their own device."""

import math
from collections import defaultdict
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from goldens.numerics.masks import MASKED
from goldens.numerics.scratch import scratch_for

K = TypeVar("K")

_SHORTEST_ROW = 16
_BLOCK, _CPU_BLOCK = 1 << 21, 1 << 19
_FEW_ELEMENTS = 1 << 13


class RowNorms(NamedTuple):
    """All that a segment's error is worked out from."""

    table: Tensor
    """For each row: the norms of the error, of the found values and of the truth. The shape is [rows, 3]."""
    width: int


def comparable(truth: Tensor, found: Tensor) -> Tensor:
    """Which elements can be compared. Non-finite values are left to the end-to-end check, since masks use them."""
    return (truth.abs() < MASKED) & (found.abs() < math.inf)


def without_masks(truth: Tensor, found: Tensor) -> Tensor:
    """A new tensor of the found values, with the true ones wherever either is a mask's entry or is not finite."""
    ends = (float(end) for tensor in (truth, found) for end in tensor.aminmax())
    if truth.is_cpu and truth.numel() and all(abs(end) < MASKED / 2 for end in ends):
        return found.to(truth.dtype, copy=True)  # Spares a long sequence's logits three copies.
    true, wide = truth.double(), found.double()
    return torch.where(torch.hypot(true, wide) < MASKED, wide, true).to(truth.dtype)


class RowMeter(Generic[K]):
    """Measures many pairs of tensors. It never waits for a GPU, and there small pairs share their kernels."""

    def __init__(self) -> None:
        self._norms: dict[K, RowNorms | None] = {}
        self._waiting: dict[object, list[tuple[K, Tensor, Tensor]]] = defaultdict(list)
        self._waiting_elements = 0

    def add(self, key: K, truth: Tensor, found: Tensor) -> bool:
        """Measure a pair, whose truth may be overwritten afterwards. True means that it holds only ordinary numbers."""
        width = _row_width(truth.shape)
        if truth.is_sparse:
            self._norms[key] = RowNorms(_of_sparse_rows(truth.detach().coalesce(), found.detach()), width)
            return False
        if truth.is_cpu:
            table, ordinary = _on_cpu(truth.detach().reshape(-1, width), found.detach().reshape(-1, width))
            self._norms[key] = RowNorms(table, width)
            return ordinary
        truth, found = truth.detach(), found.detach().reshape(-1, width)
        if truth.numel() >= _BLOCK:
            self._norms[key] = RowNorms(_masked_norms(truth.reshape(-1, width), found, _BLOCK), width)
            return False
        copy = truth.to(torch.float64, copy=True, memory_format=torch.contiguous_format).view(-1, width)
        self._norms[key] = None  # It keeps its place in the order.
        self._waiting[found.device, found.dtype, width].append((key, copy, found))
        self._waiting_elements += truth.numel()
        if self._waiting_elements >= 2 * _BLOCK:
            self._measure_waiting()
        return False

    def norms(self) -> dict[K, RowNorms]:
        """Each pair's norms, in the order in which they were added."""
        self._measure_waiting()
        return {key: norms for key, norms in self._norms.items() if norms is not None}

    def _measure_waiting(self) -> None:
        for group in self._waiting.values():
            keys, truths, founds = zip(*group, strict=True)
            table = _masked_norms(torch.cat(truths), torch.cat(founds), _BLOCK)
            for key, part in zip(keys, table.split([len(truth) for truth in truths]), strict=True):
                self._norms[key] = RowNorms(part, truths[0].shape[1])
        self._waiting.clear()
        self._waiting_elements = 0


def _row_width(shape: torch.Size) -> int:
    width = shape[-1] if len(shape) > 1 else shape.numel()
    for size in reversed(shape[1:-1]):
        width *= size if width < _SHORTEST_ROW else 1
    return width


def _on_cpu(truth: Tensor, found: Tensor) -> tuple[Tensor, bool]:
    """The table, and whether every number is ordinary. Most are, so masks are only looked for if the norms show one."""
    if type(truth) is Tensor and type(found) is Tensor:
        table = _norms_of_few(truth, found) if truth.numel() <= _FEW_ELEMENTS else _norms_of_many(truth, found)
        if table.sum() < MASKED:
            return torch.from_numpy(table), True
    return _masked_norms(truth, found, _CPU_BLOCK), False


def _of_sparse_rows(truth: Tensor, found: Tensor) -> Tensor:
    """The table for a coalesced truth, such as an embedding's gradient, without making it dense."""
    if truth.sparse_dim() != 1 or not found.is_contiguous() or found.shape[1] == 1:
        return _on_cpu(truth.to_dense(), found)[0]
    # Rows that are all zeros on both sides need no arithmetic.
    is_used = found.view(torch.uint8).amax(1).bool().index_fill_(0, truth.indices()[0], True)
    rows, table = is_used.nonzero()[:, 0], torch.zeros(len(found), 3, dtype=torch.float64, device="cpu")
    if not len(rows):
        return table
    true = truth.values().new_zeros(len(rows), found.shape[1])
    true[torch.searchsorted(rows, truth.indices()[0])] = truth.values()
    return table.index_copy_(0, rows, _on_cpu(true, found[rows])[0])


def _norms_of_few(truth: Tensor, found: Tensor) -> np.ndarray:
    """On so few elements, NumPy takes a fraction of torch's time."""
    rows = np.empty((3, *truth.shape))
    rows[1], rows[2] = (tensor.double().numpy(force=True) for tensor in (found, truth))
    with np.errstate(all="ignore"):
        np.subtract(rows[1], rows[2], out=rows[0])
        return np.sqrt(np.einsum("kij,kij->ik", rows, rows))


def _norms_of_many(truth: Tensor, found: Tensor) -> np.ndarray:
    height = max(1, _CPU_BLOCK // truth.shape[1])
    if len(truth) > height:
        return np.vstack([_norms_of_many(*pair) for pair in zip(truth.split(height), found.split(height), strict=True)])
    scratch = scratch_for("rows", _CPU_BLOCK)
    fits = truth.numel() <= len(scratch)
    space = scratch.as_strided(truth.shape, (truth.shape[1], 1)) if fits else scratch.new_empty(truth.shape)
    wide = found if found.dtype is torch.float64 else space.copy_(found)
    of_found = torch.linalg.vector_norm(wide, dim=1).numpy()
    of_error = torch.linalg.vector_norm(torch.sub(wide, truth, out=space), dim=1).numpy()
    return np.column_stack([of_error, of_found, torch.linalg.vector_norm(truth.double(), dim=1).numpy()])


def _masked_norms(truth: Tensor, found: Tensor, block: int) -> Tensor:
    tables, height = [], max(1, block // truth.shape[1])
    for true, narrow in zip(truth.split(height), found.split(height), strict=True):
        usable = comparable(true, narrow)
        true, wide = true.double().where(usable, 0), narrow.double().where(usable, 0)
        tables.append(torch.stack([torch.linalg.vector_norm(rows, dim=1) for rows in (wide - true, wide, true)], 1))
    return tables[0] if len(tables) == 1 else torch.cat(tables)
