"""Small sketches of a loop's tensors. They are linear, so a change or a sum needs no copy of a tensor."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from goldens.base.devices import as_fp64
from goldens.base.torch_private import without_modes
from goldens.numerics import stream
from goldens.numerics.masks import MASKED_IN_ANY_DTYPE
from goldens.numerics.sketch import scrambled
from goldens.numerics.summary import WHOLE, Request, Summary, summarise_all
from goldens.numerics.tensors import as_real, is_inexact

BUCKETS = 16
_YIELD_BUCKETS = 256
_START = 8192
_ROUNDING_ULPS = 16


@contextmanager
def unobserved() -> Iterator[None]:
    """Compute without the run's dispatch modes and without autograd."""
    with without_modes(), torch.no_grad():
        yield


def with_values(summary: Summary, values: np.ndarray) -> Summary:
    """A summary with other values. Its norm is theirs, which for a sketch estimates the tensor's."""
    norm = float(np.linalg.norm(values[np.isfinite(values)]))
    return replace(summary, dtype="float64", values=values, norm=norm)


def values_of(summary: Summary) -> np.ndarray:
    assert summary.values is not None
    return summary.values


def sketched(tensors: Mapping[str, Tensor]) -> dict[str, Summary]:
    """Sketch each tensor. A sharded one is gathered first, so every rank must make the same calls."""
    with unobserved():
        found = summarise_all({name: Request(_inexact(tensor), BUCKETS) for name, tensor in tensors.items()})
    return {name: with_values(summary, values_of(summary)) for name, summary in found.items()}


def sketched_starts(tensors: Mapping[str, Tensor]) -> dict[str, Summary]:
    """Sketch only the first elements of each tensor."""
    with unobserved():
        return sketched({name: _gathered(tensor).to_dense().reshape(-1)[:_START] for name, tensor in tensors.items()})


def kept(tensors: Mapping[str, Tensor]) -> dict[str, Summary]:
    """Summarise the values that a loop yields. Small ones are kept whole."""
    with unobserved():
        real = {name: as_real(_gathered(tensor)).double() for name, tensor in tensors.items()}
        found = summarise_all(
            {name: Request(t, WHOLE if t.numel() <= _YIELD_BUCKETS else _YIELD_BUCKETS) for name, t in real.items()}
        )
    return {name: with_values(summary, values_of(summary)) for name, summary in found.items()}


def listed(values: list[float]) -> Summary:
    return with_values(Summary((len(values),)), np.array(values, dtype=np.float64))


def change(before: Summary, after: Summary) -> Summary:
    return with_values(after, values_of(after) - values_of(before))


def rounding_of(summary: Summary, dtype: torch.dtype) -> float:
    """A tensor that changed by less than this was only rounded."""
    return (
        _ROUNDING_ULPS * torch.finfo(dtype).eps * summary.norm if dtype.is_floating_point or dtype.is_complex else 0.0
    )


def total(first: Summary | None, second: Summary) -> Summary:
    return second if first is None else with_values(first, values_of(first) + values_of(second))


def pooled(summaries: Mapping[str, Summary]) -> Summary:
    """One sketch for many tensors. Each name turns its buckets another way, so that swapped tensors show."""
    values = np.zeros(BUCKETS)
    for name, summary in summaries.items():
        values += np.roll(values_of(summary), stream.key_of("pool", name) % BUCKETS)
    return with_values(Summary((sum(summary.size for summary in summaries.values()),), buckets=BUCKETS), values)


def comparable(tensor: Tensor) -> Tensor:
    """An input or an output as fp64 numbers that mean the same in every lane."""
    with unobserved():
        tensor = as_real(_gathered(tensor))
        if not tensor.is_floating_point():
            return scrambled(tensor)
        wide = tensor.double()
        return wide.masked_fill(~(wide.abs() < MASKED_IN_ANY_DTYPE), 1.0)


def _gathered(tensor: Any) -> Tensor:
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()


def _inexact(tensor: Tensor) -> Tensor:
    tensor = _gathered(tensor)
    return tensor if is_inexact(tensor) else as_fp64(tensor)
