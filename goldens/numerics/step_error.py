"""Measures a half-precision tensor against the fp64 one that was computed from the same inputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from goldens.numerics.transfer import to_host

MASKED = 1e30
"""An fp64 value of at least this size is a mask's entry. Each dtype has its own, so it is not compared."""
_SHORTEST_ROW = 16
_FEWEST_ROWS = 8
"""With fewer rows than this, their scatter does not show whether an error along the truth is chance."""
_FEWEST_LARGE_ROWS = 3
"""Nor does it if nearly all of the norm is in one or two rows."""
_BLOCK, _CPU_BLOCK = 1 << 20, 1 << 17
_FEW_ELEMENTS = 1 << 15


class StepError(NamedTuple):
    """An error, or a bound on one, in units of the lane's machine epsilon."""

    distance: float
    """The L2 distance, over the truth's norm."""
    along: float
    """The part of it that lies along the truth, beyond what chance explains: a wrong scale."""
    row: float
    """The distance of the worst row, over the norm of that row or of an average one, whichever is larger."""

    def times(self, factor: float) -> "StepError":
        return StepError(*(value * factor for value in self))


NO_ERROR = StepError(0.0, 0.0, 0.0)


def largest(*errors: StepError) -> StepError:
    return StepError(*map(max, zip(*errors, strict=True)))


def comparable(truth: Tensor, found: Tensor) -> Tensor:
    """Which elements can be compared. Non-finite values are left to the end-to-end check, since masks use them."""
    return (truth.abs() < MASKED) & (found.abs() < math.inf)


def where_comparable(truth: Tensor, found: Tensor) -> Tensor:
    """A new tensor like `truth`, with the found values wherever they can be compared."""
    if truth.is_cpu and truth.dtype is torch.float64:
        taken = found.to(truth.dtype, copy=True)
        # The sum shows a NaN or an infinity among the found values, and the norm a mask among the true ones.
        if math.isfinite(taken.sum()) and torch.linalg.vector_norm(truth) < MASKED:
            return taken
    return torch.where(comparable(truth, found), found, truth).to(truth.dtype)


class RowSums(NamedTuple):
    """All that a StepError is worked out from. It stays on the device, so that many can be read back at once."""

    table: Tensor
    """For each row: the error's square, its product with the truth, and the truth's square. The shape is [3, rows]."""
    width: int


def step_error(truth: Tensor, found: Tensor, dtype: torch.dtype) -> StepError:
    """Measure one tensor in epsilons of `dtype`. For many on a GPU, use `row_sums` and then `step_errors`."""
    return step_errors([row_sums(truth, found)], dtype)[0]


def row_sums(truth: Tensor, found: Tensor) -> RowSums:
    width = truth.shape[-1] if truth.dim() > 1 else truth.numel()
    for size in reversed(truth.shape[1:-1]):
        width *= size if width < _SHORTEST_ROW else 1
    truth, found = truth.detach().reshape(-1, width), found.detach().reshape(-1, width)
    if truth.is_cpu and truth.numel() <= _FEW_ELEMENTS and (table := _sums_of_few(truth, found)) is not None:
        return RowSums(table, width)
    height = max(1, (_CPU_BLOCK if truth.is_cpu else _BLOCK) // width)
    sums = [_sums_of_block(*block) for block in zip(truth.split(height), found.split(height), strict=True)]
    return RowSums(sums[0] if len(sums) == 1 else torch.cat(sums, 1), width)


def step_errors(sums: Sequence[RowSums], dtype: torch.dtype) -> list[StepError]:
    """Work out many errors on the host, with one read from their device."""
    tables = to_host([each.table for each in sums])
    with np.errstate(all="ignore"):
        return [_figures(table.numpy(), each.width, dtype) for table, each in zip(tables, sums, strict=True)]


def _figures(table: np.ndarray, width: int, dtype: torch.dtype) -> StepError:
    squares, products, lengths = table
    info, rows = torch.finfo(dtype), len(squares)
    # Below the smallest normal number, rounding is absolute. So every element counts as at least that large.
    lengths = lengths + width * info.tiny**2
    total = lengths.sum()
    along = 0.0
    if rows >= _FEWEST_ROWS and ((lengths / total) ** 2).sum() <= 1 / _FEWEST_LARGE_ROWS:
        scale = products.sum() / total
        chance = ((products - scale * lengths) ** 2).sum() ** 0.5 / total
        along = max(abs(scale) - 4 * chance, 0.0)
    worst_row = (squares / np.maximum(lengths, total / rows)).max()
    return StepError(*(float(figure / info.eps) for figure in ((squares.sum() / total) ** 0.5, along, worst_row**0.5)))


def _sums_of_few(truth: Tensor, found: Tensor) -> Tensor | None:
    """As `_sums_of_block`, if every element can be compared. On so few, NumPy takes a fraction of torch's time."""
    if type(truth) is not Tensor or type(found) is not Tensor:
        return None
    true, wide = (tensor.double().numpy(force=True) for tensor in (truth, found))
    with np.errstate(all="ignore"):
        error = wide - true
        table = np.array([np.einsum("ij,ij->i", *pair) for pair in ((error, error), (error, true), (true, true))])
        return torch.from_numpy(table) if table[0].sum() + table[2].sum() < MASKED else None


def _sums_of_block(truth: Tensor, found: Tensor) -> Tensor:
    truth, error = truth.double(), found.to(torch.float64, copy=True)
    error -= truth
    # Reading this flag would stall another device, so the CPU alone takes the short cut.
    if not truth.is_cpu or not error.sum().abs() < MASKED:
        usable = comparable(truth, found)
        truth, error = truth.where(usable, 0), error.where(usable, 0)
    return torch.stack([torch.linalg.vecdot(*pair) for pair in ((error, error), (error, truth), (truth, truth))])
