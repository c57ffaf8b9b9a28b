"""Tells from a port's tensors which dtype it ran in."""

from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor

from goldens.base.errors import GoldenError
from goldens.numerics.tensors import holds_whole_numbers
from goldens.spec.lanes import DTYPES, precision_of
from goldens.tolerance.constants import SMALL


def narrowest_exact(tensor: Tensor) -> torch.dtype | None:
    """The dtype with the fewest digits that holds a tensor exactly. None means that its values do not tell."""
    values = tensor[tensor.isfinite()] if tensor.is_floating_point() else tensor.new_empty(0)
    if len(values[:: len(values) // 4096 + 1].unique()) < SMALL or holds_whole_numbers(values):
        return None
    dtypes = sorted(DTYPES.values(), key=lambda dtype: -torch.finfo(dtype).eps)
    return next(dtype for dtype in dtypes if torch.equal(values.to(dtype).to(values.dtype), values))


def stored_dtype(tensors: Collection[Tensor]) -> torch.dtype:
    """The dtype that most of the floating tensors are stored in."""
    counts = Counter(tensor.dtype for tensor in tensors if tensor.dtype in DTYPES.values())
    return max(counts, key=counts.__getitem__, default=torch.float32)


def wrong_dtype(case: str, stated: torch.dtype, evidence: str, likely: torch.dtype) -> GoldenError:
    return GoldenError(
        f"{case}: the port is judged as {precision_of(stated)}, but {evidence}. "
        f"Give the dtype that it computes in: dtype={likely}, or --dtype {precision_of(likely)}."
    )
