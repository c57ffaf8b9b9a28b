"""A copy of the user's DataLoader that reports, with each batch, which worker and which samples made it.

Only the sampler, `collate_fn` and `worker_init_fn` are wrapped. The dataset stays as it is, because
`worker_init_fn` reaches it through `get_worker_info()`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from goldens.pipelines.generators import GeneratorState, generator_states
from goldens.pipelines.samples import Glimpse, Trait, digest, glimpse, is_distinctive, traits

WATCHED_BATCHES = 4
GLIMPSED_SAMPLES = 32


@dataclass
class Provenance:
    """What one batch was before it was collated."""

    size: int
    worker: int = 0
    traits: list[list[Trait]] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    glimpses: list[Glimpse] = field(default_factory=list)
    distinctive: bool = False
    generators: list[dict[str, GeneratorState]] = field(default_factory=list)


class WatchedLoader:
    """`loader` yields `(batch, Origin)`. For a map-style dataset, `indices[n]` lists the samples of batch `n`."""

    def __init__(self, original: DataLoader, num_workers: int | None = None) -> None:
        self.indices: list[list[Any]] = []
        batching: dict[str, Any]
        if isinstance(original.dataset, IterableDataset):
            batching = {"batch_size": original.batch_size, "drop_last": original.drop_last}
        elif original.batch_sampler is None:
            batching = {"batch_size": None, "sampler": _Recorded(original.sampler, self.indices, batched=False)}
        else:
            batching = {"batch_sampler": _Recorded(original.batch_sampler, self.indices, batched=True)}
        watcher = _Watcher(original)
        count = original.num_workers if num_workers is None else num_workers
        self.loader = with_workers_of(original, count, watcher.start_worker, watcher.collate, **batching)


def with_workers_of(
    original: DataLoader,
    count: int,
    start_worker: Callable[[int], None],
    collate: Callable[[Any], Any],
    **batching: Any,
) -> DataLoader:
    """A loader of the same dataset, whose `count` workers are started as the original's are."""
    return DataLoader(
        original.dataset,
        num_workers=count,
        collate_fn=collate,
        worker_init_fn=start_worker,
        pin_memory=original.pin_memory,
        timeout=original.timeout,
        multiprocessing_context=original.multiprocessing_context,
        generator=original.generator,
        prefetch_factor=original.prefetch_factor,
        **batching,
    )


@dataclass
class _Recorded:
    sampler: Iterable[Any]
    indices: list[list[Any]]
    batched: bool

    def __iter__(self) -> Iterator[Any]:
        for item in self.sampler:
            item = list(item) if self.batched else item
            self.indices.append(item if self.batched else [item])
            yield item


class _Watcher:
    """Runs where the samples are made: in each worker, or in this process if there are none."""

    def __init__(self, loader: DataLoader) -> None:
        self.collate_fn = loader.collate_fn
        self.worker_init_fn = loader.worker_init_fn
        self.batched = loader.batch_sampler is not None
        self.batches = self.samples = 0
        self.unsent: list[dict[str, GeneratorState]] = []

    def start_worker(self, worker_id: int) -> None:
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker_id)
        self._watch_generators()

    def collate(self, fetched: Any) -> tuple[Any, Provenance]:
        samples = fetched if self.batched and isinstance(fetched, list | tuple) else [fetched]
        origin = Provenance(len(samples))
        # The default collation hides varying dtypes and extra keys. A custom one may be meant to even them out.
        if self.collate_fn is default_collate:
            origin.traits = [traits(sample) for sample in samples]
        worker = get_worker_info()
        if worker is not None and isinstance(worker.dataset, IterableDataset):
            origin.digests = [digest(sample) for sample in samples]
            origin.glimpses = [glimpse(sample) for sample in samples[: max(0, GLIMPSED_SAMPLES - self.samples)]]
            self.samples += len(samples)
            origin.distinctive = any(map(is_distinctive, samples))
        batch = self.collate_fn(fetched)
        if worker is not None:
            self.batches += 1
            if self.batches <= WATCHED_BATCHES:
                self._watch_generators()
            origin.worker, origin.generators, self.unsent = worker.id, self.unsent, []
        return batch, origin

    def _watch_generators(self) -> None:
        worker = get_worker_info()
        assert worker is not None
        self.unsent.append(generator_states({"dataset": worker.dataset, "collate_fn": self.collate_fn}))
