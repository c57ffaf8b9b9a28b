"""Recognises a tensor that crosses one module boundary after another without being written to."""

from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor

from goldens.base.torch_private import version_of
from goldens.run.state.layouts import layout_of

T = TypeVar("T")


class TensorMemo(Generic[T]):
    """Remembers a value for a plain tensor's present contents, for as long as its memory lives.

    A custom kernel may write to a tensor without raising its version, and the memo does not notice that.
    """

    def __init__(self) -> None:
        self._by_storage: WeakKeyDictionary[Any, dict[object, T]] = WeakKeyDictionary()

    def slot(self, tensor: Tensor) -> tuple[dict[object, T], object]:
        """A dict, and the key in it under which this tensor's value is kept."""
        return self._by_storage.setdefault(tensor.untyped_storage(), {}), (layout_of(tensor), version_of(tensor))
