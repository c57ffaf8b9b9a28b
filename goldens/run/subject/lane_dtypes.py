"""The dtype that each tensor has in a lane."""

from enum import Enum, auto

import torch
from torch import Tensor, nn

from goldens.base.errors import CaseError
from goldens.numerics.masks import MASKED_BY_HAND
from goldens.run.subject import weights
from goldens.run.subject.packed_weights import stays_packed
from goldens.run.user_code import user_code
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import DTYPES, FP64, Lane


class Tables(Enum):
    """Which non-persistent buffers a half lane rounds. It goes on to the next only if the model raises."""

    NONE = auto()
    MASKS = auto()
    """Those that lose nothing. A GPU's fused attention wants its mask in the query's dtype."""
    ALL = auto()


def precise_dtype(lane: Lane, tensor: Tensor) -> torch.dtype:
    """The dtype of a value before the lane's cast."""
    wide = lane.precision == FP64
    if tensor.is_complex():
        return torch.complex128 if wide else tensor.dtype
    if tensor.dtype in DTYPES.values():
        return torch.float64 if wide else torch.float32
    return tensor.dtype


def lane_dtype(case: Case, lane: Lane, key: Key, tensor: Tensor, round_it: bool = True) -> torch.dtype:
    if lane.precision == FP64 or tensor.dtype not in DTYPES.values():
        return precise_dtype(lane, tensor)
    dtype = lane.weight_dtype if round_it else tensor.dtype
    if case.cast:
        with user_code(case, "cast()"):
            dtype = case.cast(key, dtype)
        if not isinstance(dtype, torch.dtype):
            raise CaseError(f"{case.name}: cast() returned {dtype!r} for {key!r}. Return a torch.dtype.")
    return dtype


def cast_model(case: Case, lane: Lane, model: nn.Module, tables: Tables) -> None:
    """Give the weights, the persistent buffers and these of the other buffers the lane's dtype."""
    for kind, tensors, which in (
        (Kind.WEIGHT, weights.parameters_of(model), Tables.ALL),
        (Kind.BUFFER, weights.buffers_of(model), Tables.ALL),
        (Kind.BUFFER, weights.buffers_of(model, persistent=False), tables),
    ):
        for name, tensor in tensors.items():
            round_it = which == Tables.ALL or (which == Tables.MASKS and _loses_nothing(tensor.data, lane.dtype))
            dtype = lane_dtype(case, lane, Key(kind, name), tensor, round_it)
            if dtype != tensor.dtype and not stays_packed(case, tensor):  # Such a one has had its own cast.
                tensor.data = tensor.data.to(dtype)


def _loses_nothing(table: Tensor, dtype: torch.dtype) -> bool:
    """Whether each entry is exact in `dtype`, or is there only to mask."""
    if not table.is_floating_point() or table.is_meta or table.layout is not torch.strided:
        return False
    return bool(((table.to(dtype).to(table.dtype) == table) | (table.float() <= -MASKED_BY_HAND)).all())


def wide_tables(case: Case, lane: Lane, model: nn.Module) -> list[str]:
    """The non-persistent buffers that are wider than `model.half()` would leave them."""
    tables = weights.buffers_of(model, persistent=False) if lane.weight_dtype.itemsize == 2 else {}
    return [name for name, t in tables.items() if lane_dtype(case, lane, Key(Kind.BUFFER, name), t) != t.dtype]
