"""Recognises a tensor that crosses one module boundary after another without being written to."""

from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from goldens.base.torch_private import version_of

T = TypeVar("T")


def is_plain(tensor: Tensor | None) -> bool:
    """Whether a value is a dense tensor of real numbers, with something in it."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return bool(tensor.numel()) and not (tensor.is_complex() or tensor.is_quantized or tensor.is_inference())


class TensorMemo(Generic[T]):
    """Remembers a value for a plain tensor's present contents, for as long as its memory lives.

    A custom kernel may write to a tensor without raising its version, and the memo does not notice that.
    """

    def __init__(self) -> None:
        self._by_storage: WeakKeyDictionary[Any, dict[object, T]] = WeakKeyDictionary()

    def slot(self, tensor: Tensor) -> tuple[dict[object, T], object]:
        """A dict, and the key in it under which this tensor's value is kept."""
        place = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, version_of(tensor))
        return self._by_storage.setdefault(tensor.untyped_storage(), {}), place
