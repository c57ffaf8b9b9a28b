"""Measures a half-precision tensor against the fp64 one that was computed from the same inputs."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

MASKED = 1e30
"""An fp64 value of at least this size is a mask's entry. Each dtype has its own, so it is not compared."""
_SHORTEST_ROW = 16
_FEWEST_ROWS = 8
"""With fewer rows than this, their scatter does not show whether an error along the truth is chance."""
_FEWEST_LARGE_ROWS = 3
"""Nor does it if nearly all of the norm is in one or two rows."""
_BLOCK, _CPU_BLOCK = 1 << 20, 1 << 17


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
    return (truth.abs() < MASKED) & found.isfinite()


def step_error(truth: Tensor, found: Tensor, dtype: torch.dtype) -> Tensor:
    """The three figures of a StepError. They stay on the device, so that many can be read back at once."""
    width = truth.shape[-1] if truth.dim() > 1 else truth.numel()
    for size in reversed(truth.shape[1:-1]):
        width *= size if width < _SHORTEST_ROW else 1
    height = max(1, (_CPU_BLOCK if truth.is_cpu else _BLOCK) // width)
    blocks = zip(truth.reshape(-1, width).split(height), found.reshape(-1, width).split(height), strict=True)
    sums = [_row_sums(*block) for block in blocks]
    table = sums[0] if len(sums) == 1 else torch.cat(sums, 1)
    if not table.is_cpu:
        return torch.stack(_figures(table, width, dtype))
    with np.errstate(all="ignore"):  # On so few numbers, NumPy takes a fraction of torch's time.
        return torch.from_numpy(np.array(_figures(table.detach().numpy(), width, dtype)))


def _figures(table: Any, width: int, dtype: torch.dtype) -> list[Any]:
    """A StepError's figures from the sums of each row, which are a tensor or an array."""
    squares, products, lengths = table
    info, rows = torch.finfo(dtype), len(squares)
    # Below the smallest normal number, rounding is absolute. So every element counts as at least that large.
    lengths = lengths + width * info.tiny**2
    total = lengths.sum()
    scale = products.sum() / total
    chance = ((products - scale * lengths) ** 2).sum() ** 0.5 / total
    is_spread = ((lengths / total) ** 2).sum() <= 1 / _FEWEST_LARGE_ROWS
    along = (abs(scale) - 4 * chance).clip(min=0) * (rows >= _FEWEST_ROWS) * is_spread
    worst_row = (squares / lengths.clip(min=total / rows)).max()
    return [figure / info.eps for figure in ((squares.sum() / total) ** 0.5, along, worst_row**0.5)]


def _row_sums(truth: Tensor, found: Tensor) -> Tensor:
    truth, error = truth.double(), found.to(torch.float64, copy=True)
    error -= truth
    # Reading this flag would stall another device, so the CPU alone takes the short cut.
    if not truth.is_cpu or not error.sum().abs() < MASKED:
        usable = comparable(truth, found)
        truth, error = truth.where(usable, 0), error.where(usable, 0)
    return torch.stack([torch.linalg.vecdot(*pair) for pair in ((error, error), (error, truth), (truth, truth))])
