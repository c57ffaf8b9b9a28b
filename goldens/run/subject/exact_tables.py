"""Computes a model's tables in fp64 on the side, while `model()` runs in the dtypes that it asks for.

A checkpoint's weights are what they are, and promoting the code that loads or quantises them would cost memory or
break it. But a table such as a rotary one must be exact, since fp32's last bits differ between machines.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from goldens.base.torch_private import tree_map_only, without_modes
from goldens.run.dispatch.modes import Args, KernelMode, Kwargs, name_of, tensors_in, written_by
from goldens.run.dispatch.poison import ALLOCATORS
from goldens.run.dispatch.precision import true_fp64
from goldens.run.lean.sizes import is_large
from goldens.run.randomness.portable import may_draw
from goldens.run.state.layouts import overlaps, storage_of
from goldens.run.subject.origins import Origin, origin_of
from goldens.spec.lanes import DTYPES
from goldens.tolerance.constants import FAR_ERROR

_NO_FORMULA = Origin.DRAWN | Origin.LOADED | Origin.UNKNOWN


class ExactTables(KernelMode):
    """Repeats in fp64 each operation whose arguments all come from formulas. Origins must be noted below it."""

    def __init__(self) -> None:
        super().__init__()
        self._twins: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()
        """For a storage, its elements in fp64."""

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if func.is_view or name_of(func) in ALLOCATORS:
            return func(*args, **kwargs)
        read, written = tensors_in((args, kwargs)), tensors_in(written_by(func, args, kwargs))
        is_formula = func.namespace == "aten" and not may_draw(func) and torch.Tag.inplace_view not in func.tags
        if not (is_formula and _are_tables(read)) or "out" in kwargs:
            for storage in filter(None, map(storage_of, written)):
                self._twins.pop(storage, None)
            return func(*args, **kwargs)
        with without_modes():  # The twins are made first, since the operation may overwrite its arguments.
            wide_args, wide_kwargs = tree_map_only(Tensor, self._twin, (args, kwargs))
        result = func(*args, **kwargs)
        results = tensors_in(result)
        if any(map(_has_twin, results)) and _are_tables(results) and all(map(_has_twin, written)):
            with without_modes():
                self._repeat(func, wide_args, wide_kwargs, [] if written else results)
        return result

    def _repeat(self, func: Any, args: Args, kwargs: Kwargs, results: list[Tensor]) -> None:
        with true_fp64():
            exact = tensors_in(func(*args, **kwargs))
        for tensor, values in zip(results, exact, strict=False):
            if _has_twin(tensor) and tensor.shape == values.shape and not overlaps(tensor):
                self._twin(tensor).copy_(values)

    def _twin(self, tensor: Tensor) -> Tensor:
        if not _has_twin(tensor):
            return tensor
        storage = tensor.untyped_storage()
        if storage not in self._twins:
            self._twins[storage] = tensor.new_empty(0).set_(storage).double()
        return self._twins[storage].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def widen(self, tensors: Iterable[Tensor]) -> None:
        """Give each of these tensors that has exact values those values, and make the others fp64 as they are."""
        for tensor in filter(_has_twin, tensors):
            has_values = tensor.untyped_storage() in self._twins and not _NO_FORMULA & origin_of(tensor)
            rounded = tensor.data.double()
            exact = self._twin(tensor) if has_values else rounded
            # Code that no operation shows, such as NumPy's, may have written other values since.
            is_stale = (exact - rounded).nan_to_num(0, 0, 0).norm() > FAR_ERROR * rounded.nan_to_num(0, 0, 0).norm()
            tensor.data = rounded if is_stale else exact


def _has_twin(tensor: Tensor) -> bool:
    is_narrow = tensor.dtype in DTYPES.values() and tensor.dtype is not torch.float64
    return is_narrow and storage_of(tensor) is not None and not tensor.is_meta


def _are_tables(tensors: list[Tensor]) -> bool:
    """A large tensor of one number is most likely a weight, and needs no twin to be exact."""
    origins = [origin_of(tensor) for tensor in tensors]
    if any(_NO_FORMULA & origin for origin in origins) or any(tensor.is_meta for tensor in tensors):
        return False
    return any(Origin.COMPUTED in origin for origin in origins) or not any(map(is_large, tensors))
