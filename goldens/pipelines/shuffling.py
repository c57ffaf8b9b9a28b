"""Shuffles that are the same on every machine and release.

They use only `random.Random.random`, whose sequence Python promises to keep. Neither torch's `randperm` nor
Python's `shuffle` makes that promise.
"""

import random
from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch.utils.data import Sampler

T = TypeVar("T")


def shuffled(items: Iterable[T], key: str, buffer_size: int) -> Iterator[T]:
    """Yield each item once while holding at most `buffer_size`. The shuffle is uniform if they all fit."""
    draw = random.Random(key).random
    buffer: list[T] = []

    def take() -> T:
        index = int(draw() * len(buffer))
        buffer[index], buffer[-1] = buffer[-1], buffer[index]
        return buffer.pop()

    for item in items:
        buffer.append(item)
        if len(buffer) >= buffer_size:
            yield take()
    while buffer:
        yield take()


class ShuffledIndices(Sampler[int]):
    """Every index once, in a new order on each pass."""

    def __init__(self, length: int, seed: int) -> None:
        self.length, self.seed, self.epoch = length, seed, 0

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        # A generator, so that an iterator that the loader makes and never reads does not count as a pass.
        self.epoch += 1
        yield from shuffled(range(self.length), f"indices {self.seed} {self.epoch}", self.length)
