"""Puts off the draws that initialise a model's parameters, since seeding is about to overwrite nearly all of them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch import Tensor, nn

from goldens.base.torch_private import without_modes
from goldens.capture.draw_ledger import is_whole, storage_of


class DeferredDraws:
    """Holds each draw until something reads its memory. So the code that builds a model sees the values as ever."""

    def __init__(self) -> None:
        self._waiting: dict[torch.UntypedStorage | None, Callable[[], object]] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def defer(self, target: Tensor, fill: Callable[[Tensor], object]) -> None:
        """Call `fill` with the target: later if that is a whole parameter, and otherwise now."""
        if type(target) is nn.Parameter and (storage := storage_of(target)) is not None and is_whole(target):
            # The alias keeps this memory, even if the parameter is given other data meanwhile.
            self._waiting[storage] = partial(fill, target.detach())
        else:
            self.settle([target])
            fill(target)

    def settle(self, tensors: Iterable[Tensor]) -> None:
        """Make the draws that these tensors are waiting for."""
        for tensor in tensors:
            if fill := self._waiting.pop(storage_of(tensor), None):
                with without_modes():
                    fill()

    def settle_all_but(self, overwritten: Collection[Tensor]) -> None:
        unneeded = set(map(storage_of, overwritten))
        waiting, self._waiting = self._waiting, {}
        with without_modes():
            for storage, fill in waiting.items():
                if storage not in unneeded:
                    fill()

    @contextmanager
    def watching_lists(self) -> Iterator[None]:
        """`tolist()` reads a tensor with no operation that a dispatch mode would see."""

        def tolist(parameter: nn.Parameter) -> object:
            self.settle([parameter])
            return Tensor.tolist(parameter)

        with mock.patch.object(nn.Parameter, "tolist", tolist):
            yield
