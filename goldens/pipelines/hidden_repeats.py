"""Tells whether workers repeat one stream beneath their noise, by giving every sample the same random numbers.

A synthetic stream then yields one sample again and again. A stream of stored data still yields its data.
"""

import numpy as np
from torch.utils.data import DataLoader

from goldens.pipelines.samples import Glimpse
from goldens.pipelines.steering import Steered, Steering, read_steered
from goldens.pipelines.watched_loader import GLIMPSED_SAMPLES

_FEWEST = 8
"""Fewer different samples may agree by chance."""
_IN_TURN = 2 * GLIMPSED_SAMPLES
_EVERY_OTHER = Steering(free=range(0, _IN_TURN, 2))
"""The free samples keep two random walks apart."""
_AFTER_THE_SHUFFLE = Steering(free=range(4))
_FIRST_LOOK = 160
"""Two shuffles of 1,024 samples have about 25 in common by then."""


def repeats_in_order(loader: DataLoader, is_finite: bool) -> bool:
    """Whether two workers and a lone one all put their noise on the same samples, in the same order."""
    (first, second, *_), _ = read_steered(loader, _EVERY_OTHER, _IN_TURN, loader.num_workers)
    paths = [path for path in _paths(first) if _is_data_under_noise(first, second, path)]
    if not paths:
        return False
    (lone,), ended = read_steered(loader, _EVERY_OTHER, 16 * _IN_TURN, 1)
    return any(
        lone.column(path)[1:_IN_TURN:2] == first.column(path)[1::2]
        and (is_finite or ended or not _is_schedule(first.glimpses[1::2], path))
        for path in paths
    )


def repeats_in_another_order(loader: DataLoader, limit: int, is_finite: bool) -> bool:
    """Whether the stream ends within `limit` samples, and each worker yields a shuffle of all that a lone one does."""

    def is_hopeless(workers: list[Steered]) -> bool:
        first, second = workers[:2]
        if is_finite or len(first.samples) != _FIRST_LOOK:
            return False
        return not any(_may_be_shuffles(first.column(path), second.column(path)) for path in _paths(first))

    (first, second, *_), ended = read_steered(loader, _AFTER_THE_SHUFFLE, limit, loader.num_workers, is_hopeless)
    if not (ended and any(_are_shuffles(first, second, path) for path in _paths(first))):
        return False
    (lone,), ended = read_steered(loader, _AFTER_THE_SHUFFLE, limit, 1)
    return ended and len(lone.samples) == len(first.samples)


def _paths(worker: Steered) -> list[str]:
    return list(worker.samples[0]) if worker.samples else []


def _is_data_under_noise(first: Steered, second: Steered, path: str) -> bool:
    ours, theirs = first.column(path), second.column(path)
    frozen = ours[1::2]
    return frozen == theirs[1::2] and ours != theirs and len(set(frozen)) >= max(_FEWEST, 0.75 * len(frozen))


def _is_schedule(frozen: list[Glimpse], path: str) -> bool:
    """Whether the frozen samples only grow or shrink, as those of a synthetic stream with a curriculum do."""
    rows = [sample.get(path, np.zeros(0)) for sample in frozen]
    is_ragged = len(set(map(len, rows))) > 1
    steps = np.diff([[len(row)] for row in rows] if is_ragged else rows, axis=0)
    return bool(steps.any() and ((steps >= 0).all(0) | (steps <= 0).all(0)).all())


def _may_be_shuffles(ours: list[bytes], theirs: list[bytes]) -> bool:
    return 2 * len(set(ours)) >= len(ours) and not set(ours).isdisjoint(theirs)


def _are_shuffles(first: Steered, second: Steered, path: str) -> bool:
    free = len(_AFTER_THE_SHUFFLE.free)
    ours, theirs = (dict.fromkeys(worker.column(path)[free:]) for worker in (first, second))
    common = ours.keys() & theirs.keys()
    if len(first.samples) != len(second.samples) or len(common) < _FEWEST or 2 * len(common) <= len(first.samples):
        return False
    if [each for each in ours if each in common] != [each for each in theirs if each in common]:
        return True
    # A frozen shuffle buffer passes samples on in order, and differs only in those that it was filled with.
    return len(ours) - len(common) > free and not _is_schedule(first.glimpses[free:], path)
