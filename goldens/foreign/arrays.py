"""Turns another library's arrays into tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from goldens.base.errors import GoldenError
from goldens.run.trees import walk
from goldens.spec.lanes import DTYPES


def as_tensors(arrays: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Each array as a contiguous tensor on the CPU. Those in nested dicts and lists get dotted names."""
    found: dict[str, Tensor] = {}
    for name, value, children in walk(arrays, child_path=lambda path, key: f"{path}.{key}" if path else str(key)):
        if children is None and value is not None:
            if name in found:
                raise GoldenError(f"Two of the port's tensors are named {name!r}. Give each a name of its own.")
            found[name] = _as_tensor(name, value)
    return found


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        tensor = _converted(value).detach().cpu()
        tensor = tensor.to_dense() if tensor.is_sparse else tensor
        if tensor.is_floating_point():
            return (tensor if tensor.dtype in DTYPES.values() else tensor.float()).contiguous()
        return tensor if tensor.is_complex() else tensor.long().contiguous()
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise GoldenError(
            f"The port's {name!r} is a {type(value).__name__} that cannot be read as numbers: {error}. "
            "Give a NumPy array, or an array that supports DLPack."
        ) from None


def _converted(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        try:
            return torch.from_dlpack(value)
        except (RuntimeError, BufferError, TypeError):  # It is on a device that this torch lacks.
            if not hasattr(value, "__array__"):
                raise
    array = np.array(value, order="C")
    # NumPy has no bf16. It writes that of ml_dtypes, which JAX uses, to a file as two bytes with no type.
    if array.dtype.name in ("bfloat16", "void16") and array.dtype.names is None:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.name.startswith("float8"):
        array = array.astype(np.float32)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"its elements are {array.dtype.name}")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
