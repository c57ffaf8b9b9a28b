"""Puts off the draws that initialise a model's parameters, since seeding is about to replace nearly all of them.

A draw waits until something reads its memory, so the code that builds a model sees the values as ever. It is dropped
with that memory. Those that still wait after a run belong to a model that the user holds, and are made then.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from goldens.base.torch_private import without_modes
from goldens.run.state.layouts import is_whole, storage_of

_waiting: WeakKeyDictionary[Any, Callable[[torch.UntypedStorage], object]] = WeakKeyDictionary()


def any_waiting() -> bool:
    return bool(_waiting)


def defer(target: Tensor, fill: Callable[[Tensor], object]) -> None:
    """Call `fill` with the target: later if that is a whole parameter, and otherwise now. `fill` must not hold it."""
    if type(target) is not nn.Parameter or (storage := storage_of(target)) is None or not is_whole(target):
        settle([target])
        fill(target)
        return
    dtype, layout = target.dtype, (target.storage_offset(), target.shape, target.stride())
    _waiting[storage] = lambda memory: fill(torch.empty(0, dtype=dtype, device=memory.device).set_(memory, *layout))


def settle(tensors: Iterable[Tensor]) -> None:
    """Make the draws that these tensors are waiting for."""
    _settle(map(storage_of, tensors))


def settle_all_but(replaced: Iterable[Tensor] = ()) -> None:
    _settle(set(_waiting) - set(map(storage_of, replaced)))


def _settle(storages: Iterable[torch.UntypedStorage | None]) -> None:
    for storage in storages:
        if storage is not None and storage in _waiting:
            with without_modes():
                _waiting[storage](storage)
            del _waiting[storage]


@contextmanager
def watching_lists() -> Iterator[None]:
    """`tolist()` reads a tensor with no operation that a dispatch mode would see."""

    def tolist(parameter: nn.Parameter) -> object:
        settle([parameter])
        return Tensor.tolist(parameter)

    with mock.patch.object(nn.Parameter, "tolist", tolist):
        yield
