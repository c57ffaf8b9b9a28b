"""Reads a stream while its workers' random generators are reseeded between samples, to see what each one decides."""

import contextlib
import gc
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from goldens.pipelines.generators import GeneratorState, generators_in, reseed, state_of
from goldens.pipelines.reading import Reader
from goldens.pipelines.samples import Glimpse, field_digests, glimpse, phrases
from goldens.pipelines.watched_loader import GLIMPSED_SAMPLES, with_workers_of

_FROZEN_SEED, _OTHER_SEED = 0x9E3779B9, 0x85EBCA6B
"""A seed that a user might choose would change nothing in that user's generator."""


@dataclass(frozen=True)
class Steering:
    """Which samples get random numbers of their own. All the others are frozen: they get the same numbers.

    The first sample is never frozen, and neither is what a stream does before it, such as a shuffle.
    """

    free: range = range(1)
    spared: str | None = None
    """The name of a generator that is left to run."""
    diverts_spared: bool = False
    """Whether that generator gets another seed after the first sample, the same in every worker."""


@dataclass
class Steered:
    """What one worker yielded."""

    samples: list[dict[str, bytes]] = field(default_factory=list)
    """For each sample, the digest of each field."""
    glimpses: list[Glimpse] = field(default_factory=list)
    phrases: list[set[int]] = field(default_factory=list)
    spared_drew: bool = False
    """Whether the spared generator drew after the first sample."""

    def column(self, path: str) -> list[bytes]:
        return [sample.get(path, b"") for sample in self.samples]

    def rows(self) -> list[bytes]:
        return [b"".join(sample.values()) for sample in self.samples]


def read_steered(
    original: DataLoader,
    steering: Steering,
    limit: int,
    num_workers: int,
    is_enough: Callable[[list[Steered]], bool] | None = None,
) -> tuple[list[Steered], bool]:
    """Read up to `limit` samples from each worker, and say whether the stream ended."""
    steerer = _Steerer(steering, original.worker_init_fn)
    loader = with_workers_of(original, num_workers, steerer.start_worker, steerer.collate, batch_size=None)
    workers = [Steered() for _ in range(num_workers)]
    # An error may come from the steering, or from samples that the user did not ask about.
    with Reader(loader) as reader, contextlib.suppress(Exception):
        for number, made in reader:
            worker = workers[number]
            if len(worker.samples) == limit or (is_enough and is_enough(workers)):
                return workers, False
            worker.samples += made.samples
            worker.glimpses += made.glimpses
            worker.phrases += made.phrases
            worker.spared_drew |= made.spared_drew
        return workers, True
    return workers, False


class _Steerer:
    """Runs in each worker. The loader does not batch, so `collate` is called between any two samples."""

    def __init__(self, steering: Steering, worker_init_fn: Callable[[int], None] | None) -> None:
        self._steering, self._worker_init_fn = steering, worker_init_fn
        self._made = 0
        self._steered: list[Any] = []
        self._spared: Any = None
        self._spared_state: GeneratorState | None = None

    def start_worker(self, worker_id: int) -> None:
        gc.freeze()  # From now on, the collector lists only what this worker has made.
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)

    def collate(self, sample: Any) -> tuple[int, Steered]:
        worker = get_worker_info()
        assert worker is not None
        self._made += 1
        if self._made.bit_count() == 1:  # The search is slow, and most generators exist from the start.
            self._find_generators(worker.dataset)
        if self._made == 1 and self._spared is not None:
            if self._steering.diverts_spared:
                reseed(self._spared, _OTHER_SEED)
            self._spared_state = state_of(self._spared)
        own_seed = hash((worker.id, worker.num_workers, self._made)) % 2**32
        for generator in self._steered:
            reseed(generator, own_seed if self._made in self._steering.free else _FROZEN_SEED)
        glimpses = [glimpse(sample)] if self._made <= 2 * GLIMPSED_SAMPLES else []
        drew = state_of(self._spared) != self._spared_state
        return worker.id, Steered([field_digests(sample)], glimpses, [phrases(sample)], drew)

    def _find_generators(self, dataset: Any) -> None:
        named = generators_in({"dataset": dataset})
        self._spared = named.get(self._steering.spared or "")
        # A generator that is a local variable of __iter__ cannot be reached from the dataset.
        made_here = gc.get_objects()
        everything = {id(each): each for each in itertools.chain(named.values(), gc.get_referents(*made_here))}
        spared = state_of(self._spared)  # By its state, since a NumPy generator and its bits are two objects.
        self._steered = [each for each in everything.values() if state_of(each) not in (None, spared)]
