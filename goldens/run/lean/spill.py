"""Keeps a long sequence's fp64 activations in a temporary file between the forward and the backward pass."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from goldens.base.memory import Churn
from goldens.base.torch_private import holders_of, version_of, without_python_dispatch
from goldens.numerics.tensors import is_plain
from goldens.run.lean.lazy_weight import LazyWeight, NotLean
from goldens.run.probes import Probe
from goldens.run.subject.builder import Subject

ALLOWANCE = 2**26
"""The bytes of activations that stay in memory, so that a short sequence never touches the disk."""
_SMALLEST = 2**16
_USES_BETWEEN_LOOKS = 16


@dataclass(eq=False)
class _Saved:
    """One tensor that the backward pass needs."""

    tensor: Tensor
    version: int


@dataclass
class _Memory:
    saved: "WeakSet[_Saved]" = field(default_factory=WeakSet)
    in_file: tuple[int, int] | None = None
    """Its offset and size there, once it has been written."""


class Spill(Probe):
    """Takes a saved tensor's memory away once nothing but the graph holds it, and gives it back when it is needed.

    Until then a probe or the model may still write to it. It stays the same storage, so probes still know it.
    """

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self._memories: WeakKeyDictionary[Any, _Memory] = WeakKeyDictionary()
        self._present: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
        self._file: IO[bytes] | None = None
        self._count = self._end = 0
        self._churn = Churn()
        try:
            yield subject
        finally:
            if self._file:
                self._file.close()

    def during_forward(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> _Saved:
        if not is_plain(tensor):
            is_no_result = tensor.is_leaf or isinstance(tensor, LazyWeight)  # A result would hold its own graph.
            return _Saved(tensor if is_no_result else tensor.detach(), version_of(tensor))
        with without_python_dispatch():
            saved = _Saved(tensor.detach(), version_of(tensor))
            storage = tensor.untyped_storage()
            if storage.nbytes() >= _SMALLEST and storage.resizable():
                self._memories.setdefault(storage, _Memory()).saved.add(saved)
                self._present[storage] = None
        self._now_and_then_spill()
        return saved

    def _now_and_then_spill(self) -> None:
        self._count += 1
        if self._count % _USES_BETWEEN_LOOKS:
            return
        excess = sum(storage.nbytes() for storage in self._present) - ALLOWANCE
        # They stay in memory if the disk is full, or if the device cannot resize a storage.
        with suppress(OSError, RuntimeError), without_python_dispatch():
            for storage in list(self._present):
                if excess > 0 and storage.resizable() and holders_of(storage) == len(self._memories[storage].saved):
                    excess -= self._spill(storage)

    def _spill(self, storage: torch.UntypedStorage) -> int:
        """Gives the bytes that were freed. One that was read back is written again, since a kernel may have used it."""
        memory, size = self._memories[storage], storage.nbytes()
        offset = memory.in_file[0] if memory.in_file and memory.in_file[1] == size else self._end
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        self._file.seek(offset)
        # A copy, since memory that NumPy has seen can never be resized.
        self._file.write(_bytes_of(storage).to("cpu", copy=True).numpy().data)
        self._file.flush()
        memory.in_file, self._end = (offset, size), max(self._end, offset + size)
        storage.resize_(0)
        del self._present[storage]
        self._churn.freed(size)
        return size

    def _unpack(self, saved: _Saved) -> Tensor:
        tensor = saved.tensor
        if version_of(tensor) != saved.version:  # Under hooks autograd does not look, and a plain run has its error.
            raise NotLean("it overwrites a tensor that the backward pass needs")
        if not is_plain(tensor):
            return tensor
        self._now_and_then_spill()
        storage = tensor.untyped_storage()
        memory = self._memories.get(storage)
        with without_python_dispatch():
            if memory and memory.in_file and self._file and storage not in self._present:
                offset, size = memory.in_file
                content = bytearray(size)
                self._file.seek(offset)
                self._file.readinto(content)  # type: ignore[attr-defined]
                _bytes_of(storage.resize_(size)).copy_(torch.frombuffer(content, dtype=torch.uint8))
                self._present[storage] = None
            return tensor.detach()  # One more holder, so that it stays while it is in use.


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
