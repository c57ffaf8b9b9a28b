"""Keeps a long sequence's fp64 activations in a temporary file between the forward and the backward pass."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from goldens.base.torch_private import holders_of, version_of, without_python_dispatch
from goldens.run.lean.lazy_weight import LazyWeight, NotLean
from goldens.run.probes import Probe
from goldens.run.subject.builder import Subject
from goldens.run.tensor_memo import is_plain

ALLOWANCE = 2**27
"""The bytes of activations that stay in memory, so that a short sequence never touches the disk."""
_SMALLEST = 2**16
_SAVES_BETWEEN_LOOKS = 16


@dataclass(eq=False)
class _Saved:
    """One tensor that the backward pass needs."""

    tensor: Tensor
    version: int


@dataclass
class _Memory:
    saved: "WeakSet[_Saved]" = field(default_factory=WeakSet)
    in_file: tuple[int, int] | None = None
    """Its offset and size there, while it is not in memory."""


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
            self._count += 1
            if self._count % _SAVES_BETWEEN_LOOKS == 0:
                with suppress(OSError):  # With no room on the disk, they stay in memory.
                    self._spill_oldest()
        return saved

    def _spill_oldest(self) -> None:
        excess = sum(storage.nbytes() for storage in self._present) - ALLOWANCE
        for storage in list(self._present):
            memory = self._memories[storage]
            if excess > 0 and storage.resizable() and holders_of(storage) == len(memory.saved):
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.seek(self._end)
                # A copy, since memory that NumPy has seen can never be resized.
                self._file.write(_bytes_of(storage).to("cpu", copy=True).numpy().data)
                self._file.flush()
                memory.in_file = self._end, storage.nbytes()
                self._end, excess = self._end + storage.nbytes(), excess - storage.nbytes()
                storage.resize_(0)
                del self._present[storage]

    def _unpack(self, saved: _Saved) -> Tensor:
        tensor = saved.tensor
        if version_of(tensor) != saved.version:  # Under hooks autograd does not look, and a plain run has its error.
            raise NotLean("it overwrites a tensor that the backward pass needs")
        memory = self._memories.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if memory and memory.in_file and self._file:
            (offset, size), memory.in_file = memory.in_file, None
            content = bytearray(size)
            self._file.seek(offset)
            self._file.readinto(content)  # type: ignore[attr-defined]
            with without_python_dispatch():
                _bytes_of(tensor.untyped_storage().resize_(size)).copy_(torch.frombuffer(content, dtype=torch.uint8))
        return tensor


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
