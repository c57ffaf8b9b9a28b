"""Frees a model's random buffers from the order in which `model()` draws.

A parameter is seeded by its name. A buffer cannot be, since only the model's own code knows its distribution. So the
model is built once while a ledger follows each draw into the tensors that are computed from it. If some draw reaches a
buffer, the model is built again, and that draw is replaced:

- one that initialises a seeded weight gives the seeded values, so that what is derived from the weight agrees with it;
- any other gets a key from its size and from its rank, in the order of the buffers' names, among draws of that size.

This is part of the file format, from version 2 of the seeding rules.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from goldens.base.torch_private import without_modes
from goldens.numerics import stream
from goldens.run.dispatch.modes import OVERWRITING, Args, Kwargs, name_of, only_creates, tensors_in
from goldens.run.state.layouts import is_whole, storage_of
from goldens.run.subject.weights import seed_tensor


@dataclass(frozen=True)
class SeededWeight:
    """In place of a key: the draw is to give this weight's seeded values."""

    name: str
    seed: int


Replacements = Mapping[int, int | SeededWeight]
"""What to draw instead, by the key that torch's generator gave."""


class DrawLedger:
    """Knows which draws each tensor's memory was computed from. A draw is named by the key that it was given."""

    def __init__(self, replacements: Replacements | None = None) -> None:
        self._replacements = replacements or {}
        self._shapes: dict[int, torch.Size] = {}
        self._sources: WeakKeyDictionary[Any, frozenset[int]] = WeakKeyDictionary()
        self._filled_by: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    @property
    def has_draws(self) -> bool:
        return bool(self._shapes)

    def draw(self, target: Tensor, key: int, fill: Callable[[int], object]) -> None:
        """Fill `target` by calling `fill` with the key, or with what replaces it."""
        replacement = self._replacements.get(key, key)
        if not isinstance(replacement, SeededWeight):
            fill(replacement)
        else:
            with without_modes():
                seed_tensor(target, replacement.name, replacement.seed)
        if (storage := storage_of(target)) is not None:
            self._shapes.setdefault(key, target.shape)
            self._sources[storage] = frozenset([key]) | (frozenset() if is_whole(target) else self._of(target))
            if is_whole(target):
                self._filled_by[storage] = key

    def follow(self, func: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Note that an operation's results come from whatever its arguments came from."""
        name = name_of(func)
        if not self._shapes or func.is_view or only_creates(name):
            return
        if name in OVERWRITING and (storage := storage_of(args[0])) is not None and is_whole(args[0]):
            self._sources[storage] = frozenset().union(*map(self._of, tensors_in(args[1:])))
            self._filled_by.pop(storage, None)
        elif sources := frozenset().union(*map(self._of, tensors_in((args, kwargs)))):
            for tensor in tensors_in(result):
                if (storage := storage_of(tensor)) is not None:
                    self._sources[storage] = sources | self._of(tensor)

    def replacements(self, state: Mapping[str, Tensor], seeded: Mapping[str, Tensor], seed: int) -> Replacements:
        """What to replace so that `state`, the tensors that are not seeded by name, is free of the order of draws."""
        weights: dict[int, str] = {}
        for name, weight in sorted(seeded.items(), reverse=True):
            key = None if (storage := storage_of(weight)) is None else self._filled_by.get(storage)
            if key is not None and self._shapes[key] == weight.shape:
                weights[key] = name
        order = {key: index for index, key in enumerate(self._shapes)}
        found: dict[int, int | SeededWeight] = {}
        ranks: Counter[int] = Counter()
        for name in sorted(state):
            for key in sorted(self._of(state[name]) - found.keys(), key=order.__getitem__):
                if key in weights:
                    found[key] = SeededWeight(weights[key], seed)
                else:
                    size = self._shapes[key].numel()
                    found[key] = stream.key_of("state", seed, size, ranks[size])
                    ranks[size] += 1
        return found

    def _of(self, tensor: Tensor) -> frozenset[int]:
        storage = storage_of(tensor)
        return frozenset() if storage is None else self._sources.get(storage, frozenset())
