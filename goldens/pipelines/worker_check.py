"""Find workers that repeat each other: the same stream, or the same random numbers."""

import collections
import contextlib
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

from torch.utils.data import DataLoader, IterableDataset

from goldens.pipelines.faults import PipelineFault
from goldens.pipelines.generators import GeneratorState, on_one_sequence
from goldens.pipelines.hidden_repeats import repeats_in_another_order, repeats_in_order
from goldens.pipelines.noisy_repeats import line_up
from goldens.pipelines.reading import Reader, declared_length
from goldens.pipelines.samples import Glimpse
from goldens.pipelines.shared_draws import Effect, effect_of
from goldens.pipelines.watched_loader import GLIMPSED_SAMPLES, WATCHED_BATCHES, Provenance, WatchedLoader

# Samples read from each worker of a stream: always, and while the workers have samples in common.
_FEW_SAMPLES = 32
_MANY_SAMPLES = 1024

_States = list[GeneratorState | None]


@dataclass
class _Worker:
    number: int
    batches: int = 0
    samples: int = 0
    digests: list[bytes] = field(default_factory=list)
    glimpses: list[Glimpse] = field(default_factory=list)
    distinctive: bool = False
    # After `worker_init_fn`, then after each of the first batches.
    generators: list[dict[str, GeneratorState]] = field(default_factory=list)

    def states(self, name: str) -> _States:
        return [moment.get(name) for moment in self.generators]


class WorkerEvidence:
    """Gathers what each worker made, says when that is enough, and judges it."""

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.workers = [_Worker(number) for number in range(loader.num_workers)]
        self._first_maker: dict[bytes, int] = {}
        self._overlap = False
        self._effects: dict[str, Effect] = {}

    def add(self, origin: Provenance) -> None:
        worker = self.workers[origin.worker]
        worker.batches += 1
        worker.samples += origin.size
        worker.distinctive |= origin.distinctive
        worker.glimpses += origin.glimpses
        worker.generators += origin.generators
        if len(worker.digests) <= _MANY_SAMPLES:
            worker.digests += origin.digests
            for digest in origin.digests:
                self._overlap |= self._first_maker.setdefault(digest, origin.worker) != origin.worker

    def is_enough(self) -> bool:
        # Workers take turns, so one that lags by more than a batch has finished.
        busiest = max(self.workers, key=lambda worker: worker.batches)
        wanted = (_MANY_SAMPLES if self._overlap else _FEW_SAMPLES) if self.is_stream else 0
        return busiest.batches > WATCHED_BATCHES and len(busiest.digests) >= wanted

    def judge(self, checks: Collection[str], finished: bool) -> None:
        active = [worker for worker in self.workers if worker.batches]
        for first, second in itertools.combinations(active, 2):
            who = f"Workers {first.number} and {second.number}"
            repeats = self.is_stream and self._repeats(first, second, finished)
            # Workers that share a generator all do, so neighbours suffice for this slower search.
            name = self._shared_generator(first, second) if second.number == first.number + 1 else None
            if name is not None and "shared_generator" in checks:
                effect = "repeat the same stream of samples" if repeats else "draw the same random numbers"
                raise PipelineFault(
                    f"{who} {effect}: {name} is a copy with the same seed in every worker. "
                    "Reseed it in each worker from torch.utils.data.get_worker_info().seed.",
                    "shared_generator",
                )
            if name is not None and repeats:
                return
            if "repeated_stream" in checks and (repeats or (name is None and self._repeats_with_noise(first, second))):
                raise _repeated_stream(who, noisy=not repeats)
        if "repeated_stream" in checks and self.is_stream and len(active) > 1 and self._hides_repeats(finished):
            raise _repeated_stream("Workers 0 and 1", noisy=True)

    def _hides_repeats(self, finished: bool) -> bool:
        if finished and self.workers[0].samples != self.workers[1].samples:
            return False
        is_finite = finished or declared_length(self.loader.dataset) is not None
        limit = max(_MANY_SAMPLES, self.workers[0].samples)
        return repeats_in_order(self.loader, is_finite) or repeats_in_another_order(self.loader, limit, finished)

    def _repeats(self, first: _Worker, second: _Worker, finished: bool) -> bool:
        if finished and len(first.digests) != len(second.digests):
            return False
        count = min(len(first.digests), len(second.digests))
        ours, theirs = first.digests[:count], second.digests[:count]
        variety = len(set(ours))
        if variety == 1 and count > 1:  # A constant stream looks the same whether or not it is sharded.
            return False
        if ours != theirs:
            reordered = collections.Counter(ours) == collections.Counter(theirs)
            return finished and reordered and variety >= max(3, count // 2)
        # Correct shards of bare labels can be equal by chance. A single worker then yields another sequence.
        return first.distinctive or self._lone_worker(count) == ours

    def _repeats_with_noise(self, first: _Worker, second: _Worker) -> bool:
        """Neighbouring shards of a smooth stream line up too, but not with what a single worker yields."""
        if not line_up(first.glimpses, second.glimpses):
            return False
        lone = self._read_alone(GLIMPSED_SAMPLES).glimpses
        return line_up(first.glimpses, lone) and line_up(second.glimpses, lone)

    def _lone_worker(self, limit: int, until: Collection[bytes] = ()) -> list[bytes]:
        return self._read_alone(limit, until).digests[:limit]

    def _read_alone(self, limit: int, until: Collection[bytes] = ()) -> _Worker:
        """Read the stream unsharded, up to `limit` samples or until all of `until` have appeared."""
        worker, missing = _Worker(0), set(until)
        # An error this far in belongs to samples that the user did not ask about.
        with Reader(WatchedLoader(self.loader, num_workers=1).loader) as reader, contextlib.suppress(Exception):
            for _, origin in reader:
                worker.digests += origin.digests
                worker.glimpses += origin.glimpses
                missing.difference_update(origin.digests)
                if len(worker.digests) >= limit or (until and not missing):
                    break
        return worker

    def _shared_generator(self, first: _Worker, second: _Worker) -> str | None:
        for name in first.generators[-1]:
            ours, theirs = first.states(name), second.states(name)
            both_draw = _keeps_drawing(ours) and _keeps_drawing(theirs)
            # A stream is read on, to meet a rare draw. Until the first one, copies have a state in common.
            if not (both_draw or (self.is_stream and not set(ours).isdisjoint(theirs))):
                continue
            pairs = list(zip(ours[1:], theirs[1:], strict=False))
            if not all(a is not None and b is not None and on_one_sequence(a, b) for a, b in (pairs[0], pairs[-1])):
                continue
            if not self.is_stream or self._spoils_stream(first, second, name):
                return name
        return None

    def _spoils_stream(self, first: _Worker, second: _Worker, name: str) -> bool:
        """Say whether a generator that the workers share does harm in a stream.

        Draws after sharding give every shard the same noise, which is a fault. Draws before sharding need one seed.
        """
        ours, theirs = first.states(name), second.states(name)
        always_draws = len(set(ours)) == len(ours) > 2 and _keeps_drawing(theirs)
        early = second.digests[:_FEW_SAMPLES]
        if early == first.digests[:_FEW_SAMPLES]:
            return always_draws
        if name not in self._effects:
            self._effects[name] = effect_of(name, self.loader, _MANY_SAMPLES)
        if self._effects[name] is not Effect.UNKNOWN or not always_draws:
            return self._effects[name] is Effect.SAME_NOISE
        # If the draws come first, sharding only deals out the samples that a lone worker would make.
        unsharded = self._lone_worker(_MANY_SAMPLES * len(self.workers), until=early)
        if set(early) <= set(unsharded):
            return False
        # If the samples hold other randomness, that comparison proves nothing. Then only equal states count.
        return ours[1] == theirs[1] or unsharded[:1] == self.workers[0].digests[:1]


def _repeated_stream(who: str, noisy: bool) -> PipelineFault:
    return PipelineFault(
        f"{who} yield the same samples{' apart from noise' if noisy else ''}: every worker repeats the stream. "
        "Give each worker its own shard or seed in __iter__, using torch.utils.data.get_worker_info().",
        "repeated_stream",
    )


def _keeps_drawing(states: _States) -> bool:
    """Say whether a generator advances. One that is unused, used once or reset before every sample does not."""
    return len(set(states[1:] if len(states) > 2 else states)) > 1
