"""Measures a half-precision tensor against the fp64 one that was computed from the same inputs."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from goldens.numerics.row_norms import RowMeter, RowNorms
from goldens.numerics.transfer import to_host

K = TypeVar("K")

_FEWEST_ROWS = 8
"""With fewer rows than this, their scatter does not show whether an error along the truth is chance."""
_FEWEST_LARGE_ROWS = 3
"""Nor does it if nearly all of the norm is in one or two rows."""


class SegmentError(NamedTuple):
    """An error or a tolerance, in units of the lane's machine epsilon."""

    distance: float
    """The L2 distance, over the truth's norm."""
    along: float
    """The part of it that lies along the truth, beyond what chance explains: a wrong scale."""
    row: float
    """The distance of the worst row, over the norm of that row or of an average one, whichever is larger."""

    def times(self, factor: float) -> "SegmentError":
        return SegmentError(*(value * factor for value in self))


MEASURES = ("", "wrong scale", "worst row")
"""The remark for each figure of a SegmentError."""
NO_ERROR = SegmentError(0.0, 0.0, 0.0)


def largest(*errors: SegmentError) -> SegmentError:
    return SegmentError(*map(max, zip(*errors, strict=True)))


def segment_error(truth: Tensor, found: Tensor, dtype: torch.dtype) -> SegmentError:
    """Measure one tensor in epsilons of `dtype`. For many on a GPU, use a `RowMeter` and then `segment_errors`."""
    meter = RowMeter[int]()
    meter.add(0, truth, found)
    return segment_errors(meter.norms(), dtype)[0]


def segment_errors(norms: Mapping[K, RowNorms], dtype: torch.dtype) -> dict[K, SegmentError]:
    """Work out many errors on the host, with one read from their device."""
    tables = dict(zip(norms, to_host([each.table for each in norms.values()]), strict=True))
    alike: dict[tuple[int, int], list[K]] = defaultdict(list)
    for key, (table, width) in norms.items():
        alike[len(table), width].append(key)
    errors: dict[K, SegmentError] = {}
    for (_, width), keys in alike.items():
        with np.errstate(all="ignore"):
            figures = _figures(np.stack([tables[key].numpy().T for key in keys], 1), width, dtype)
        errors.update(zip(keys, map(SegmentError._make, figures.tolist()), strict=True))
    return {key: errors[key] for key in norms}


def _figures(tables: np.ndarray, width: int, dtype: torch.dtype) -> np.ndarray:
    """From norms of the shape [3, tensors, rows], each tensor's three figures."""
    squares, found, lengths = tables**2
    products = (found - lengths - squares) / 2  # Of the error with the truth, by the law of cosines.
    info, rows = torch.finfo(dtype), tables.shape[2]
    # Below the smallest normal number, rounding is absolute. So every element counts as at least that large.
    # The square of fp64's is zero, which would leave a truth of zeros with no scale, so it takes fp32's.
    lengths = lengths + width * max(info.tiny, torch.finfo(torch.float32).tiny) ** 2
    total = lengths.sum(1, keepdims=True)
    scale = products.sum(1, keepdims=True) / total
    chance = np.sqrt((((products - scale * lengths) / total) ** 2).sum(1))
    spread = (rows >= _FEWEST_ROWS) & (((lengths / total) ** 2).sum(1) <= 1 / _FEWEST_LARGE_ROWS)
    along = np.where(spread, np.maximum(np.abs(scale[:, 0]) - 4 * chance, 0.0), 0.0)
    worst_row = (squares / np.maximum(lengths, total / rows)).max(1)
    return np.stack([np.sqrt((squares / total).sum(1)), along, np.sqrt(worst_row)], 1) / info.eps
