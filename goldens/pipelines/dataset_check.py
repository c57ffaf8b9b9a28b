"""`test_dataset`: read the start of a dataset or loader, and fail on what would spoil training."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from goldens.pipelines.faults import PipelineFault, describe_error, enabled_checks, require_integers
from goldens.pipelines.reading import Reader, declared_length, is_map_style
from goldens.pipelines.samples import Trait, digest, find_nan, is_distinctive, traits
from goldens.pipelines.watched_loader import Provenance, WatchedLoader
from goldens.pipelines.worker_check import WorkerEvidence

logger = logging.getLogger(__name__)

_WORKER_CHECKS = ("repeated_stream", "shared_generator")
CHECKS = ("empty", "error", "nan", "keys", "dtypes", "repeated_batch", *_WORKER_CHECKS, "length")
# How long to read on before calling a loader stuck, a stream endless, or its errors permanent.
_PATIENCE = 64


@dataclass(frozen=True)
class DatasetReport:
    """What `test_dataset` read. For a loader, a sample is a batch.

    Attributes:
        samples: How many of the requested samples were checked.
        extra_samples: How many more were read to rule out a fault.
        errors: How many samples raised. It is 0 unless "error" was allowed.
        finished: Whether the data ended.
        seconds: How long each of the requested samples took to arrive.

    Example:
        >>> report = test_dataset([1.0, 2.0])
        >>> report.samples, report.finished
        (2, True)
    """

    samples: int
    extra_samples: int
    errors: int
    finished: bool
    seconds: tuple[float, ...]

    def __str__(self) -> str:
        text = f"{self.samples} samples checked in {sum(self.seconds):.3g} s"
        text += f", and {self.extra_samples} more to rule out faults" if self.extra_samples else ""
        text += f"; {self.errors} raised" if self.errors else ""
        return text + ("; the data ended" if self.finished else "")


def test_dataset(
    ds: Any,
    max_samples: int | None = 3,
    log_interval: int = 10,
    callback: Callable[[Any], object] | None = None,
    *,
    allow: str | Iterable[str] = (),
) -> DatasetReport:
    """Read the start of a dataset or a loader, and fail on anything that would spoil training.

    The checks are "empty", "error" (a sample raises), "nan", "keys" and "dtypes" (they vary between samples),
    "repeated_batch", "repeated_stream" and "shared_generator" (workers repeat each other), and "length" (`len()`
    disagrees with a finished iteration). No worker process is left running.

    Args:
        ds: A map-style dataset, any iterable, or a `DataLoader`.
        max_samples: How many samples to check, or batches for a loader. None reads everything.
        log_interval: Every so many samples, log one's time to the `goldens.pipelines` logger.
        callback: A function to call on each of those samples.
        allow: The names of checks to turn off.

    Returns:
        A `DatasetReport`.

    Raises:
        AssertionError: A check failed. The message names the sample and the cause.
        ValueError: A number is out of range, or `allow` names an unknown check.
        TypeError: `ds` can be neither indexed nor iterated.

    Example:
        >>> test_dataset([{"x": 1.0}, {"x": float("nan")}])
        Traceback (most recent call last):
        goldens.pipelines.faults.PipelineFault: Found NaN in sample 1, at ['x'].
        If this is intended, pass allow=["nan"].
    """
    require_integers(1, max_samples=1 if max_samples is None else max_samples, log_interval=log_interval)
    checks = enabled_checks(CHECKS, allow)
    # A subclass with its own __iter__ must be read as it is, so its workers need a pass of their own.
    plain_loader = isinstance(ds, DataLoader) and type(ds).__iter__ is DataLoader.__iter__
    run = _Pass(ds, checks, WatchedLoader(ds) if plain_loader else None)
    report = run.check(max_samples, log_interval, callback)
    if isinstance(ds, DataLoader) and not plain_loader and ds.num_workers > 1:
        _Pass(ds, checks.intersection(_WORKER_CHECKS), WatchedLoader(ds)).check(0, log_interval, None)
    logger.info("%s", report)
    return report


# Keeps pytest from collecting this function in every module that imports it.
test_dataset.__test__ = False  # type: ignore[attr-defined]


class _Pass:
    """One pass over a dataset or a loader, and what it has seen so far."""

    def __init__(self, source: Any, checks: frozenset[str], watched: WatchedLoader | None) -> None:
        self.source, self.checks, self.watched = source, checks, watched
        self.is_loader = isinstance(source, DataLoader)
        self.loads_stream = self.is_loader and isinstance(source.dataset, IterableDataset)
        self.length = declared_length(source)
        # A loader over a stream declares two lengths: its own in batches, and the stream's in samples.
        self.stream_length = declared_length(source.dataset) if self.loads_stream and watched else None
        watch = watched is not None and source.num_workers > 1 and not checks.isdisjoint(_WORKER_CHECKS)
        self.workers = WorkerEvidence(source) if watch else None
        self.first_traits: dict[tuple[bool, str, str], tuple[str, str]] = {}
        self.position = self.counted = self.errors = 0
        self.finished = False
        self.watch_repeats = "repeated_batch" in checks and not is_map_style(source)
        self.last_digest, self.repeats = b"", 0

    def check(self, count: int | None, log_interval: int, callback: Callable[[Any], object] | None) -> DatasetReport:
        seconds: list[float] = []
        with Reader(self.watched.loader if self.watched else self.source) as reader:
            while not self.finished and (count is None or self.position < count):
                for sample, elapsed in self._read(reader):
                    if len(seconds) % log_interval == 0:
                        logger.info("%s took %.3g s", self._name(self.position - 1), elapsed)
                    seconds.append(elapsed)
                    if callback is not None:
                        callback(sample)
            measure = "length" in self.checks and self._reached_a_length()
            last = self.position + _PATIENCE + self.position * (self.source.num_workers if self.is_loader else 1)
            give_up = self.errors + _PATIENCE
            while not self.finished and self.errors < give_up:
                if not (self._in_doubt() or (measure and self.position < last)):
                    break
                self._read(reader)
        if self.position == self.errors:
            self._fail("empty", self._why_empty())
        if self.workers is not None:
            self.workers.judge(self.checks, self.finished)
        self._judge_repeats()
        self._judge_length()
        extra = self.position - self.errors - len(seconds)
        return DatasetReport(len(seconds), extra, self.errors, self.finished, tuple(seconds))

    def _reached_a_length(self) -> bool:
        counts = ((self.length, self.position), (self.stream_length, self.counted))
        return any(declared is not None and read >= declared for declared, read in counts)

    def _in_doubt(self) -> bool:
        """Say whether more samples are needed to judge the workers, or a run of equal batches."""
        if self.workers is not None and not self.workers.is_enough():
            return True
        return self.watch_repeats and self.repeats < _PATIENCE and (self.repeats > 1 or self.repeats == self.position)

    def _read(self, reader: Reader) -> list[tuple[Any, float]]:
        """Read and check one sample. Return it with its time, or nothing at the end and for an allowed error."""
        start = time.perf_counter()
        try:
            sample = next(reader)
        except StopIteration:
            self.finished = True
            return []
        except Exception as error:
            if "error" in self.checks:
                raise PipelineFault(self._explain(error), "error") from error
            self.position += 1
            self.errors += 1
            return []
        elapsed = time.perf_counter() - start
        sample, origin = sample if self.watched else (sample, Provenance(1))
        self._inspect(sample, origin)
        self.position += 1
        self.counted += origin.size
        return [(sample, elapsed)]

    def _inspect(self, sample: Any, origin: Provenance) -> None:
        name = self._name(self.position)
        if "nan" in self.checks and (where := find_nan(sample)):
            self._fail("nan", f"Found NaN in {name}, {where}.")
        indices = self._indices(self.position)
        for row, found in enumerate(origin.traits):
            known = len(indices) == len(origin.traits)
            self._compare(f"sample {indices[row]}" if known else f"row {row} of {name}", found, collated=False)
        if not origin.traits:
            self._compare(name, traits(sample, count_fields=not self.is_loader), collated=self.is_loader)
        if self.workers is not None:
            self.workers.add(origin)
        if self.watch_repeats:
            current = digest(sample) if self.is_loader or is_distinctive(sample) else b""
            self.repeats = bool(current) + (self.repeats if current == self.last_digest else 0)
            self.last_digest = current

    def _compare(self, name: str, found: list[Trait], collated: bool) -> None:
        for check, path, value in found:
            first_name, expected = self.first_traits.setdefault((collated, check, path), (name, value))
            if value != expected:
                place = f" at {path}" if path.startswith(("[", ".")) else ""
                self._fail(check, f"The {check} vary{place}: {name} has {value}, but {first_name} has {expected}.")

    def _judge_repeats(self) -> None:
        throughout = self.is_loader and self.finished and self.repeats == self.position > 1
        if (throughout or self.repeats >= _PATIENCE) and not self._repeats_are_in_the_data():
            first = self.position - self.repeats
            self._fail(
                "repeated_batch",
                f"The loader repeats one batch: numbers {first} to {self.position - 1} are identical. "
                "Check that its position advances, that __getitem__ uses its index, and that no seed is reset.",
            )

    def _repeats_are_in_the_data(self) -> bool:
        """Say whether equal batches are harmless: one batch is the whole dataset, or only some samples are equal."""
        length = declared_length(self.source.dataset) if self.watched and not self.loads_stream else None
        if not length:
            return False
        batches = [repr(self._indices(n)) for n in range(self.position - self.repeats, self.position)]
        if len(set(batches)) == 1:
            return len(set(map(repr, self._indices(self.position - 1)))) >= length
        spread = {(length - 1) * step // _PATIENCE for step in range(_PATIENCE + 1)}
        try:
            return len({digest(self.source.dataset[index]) for index in spread}) > 1
        except Exception:  # It takes other keys, or works only inside a worker.
            return False

    def _judge_length(self) -> None:
        if not self.finished or self.errors:
            return
        if self.stream_length is not None:
            dropped = (self.source.batch_size - 1) * max(1, self.source.num_workers) if self.source.drop_last else 0
            if not self.stream_length - dropped <= self.counted <= self.stream_length:
                self._fail("length", _wrong_length("__len__", self.stream_length, "samples", self.counted))
        if self.length is None or self.length == self.position:
            return
        name, unit = ("len(loader)", "batches") if self.is_loader else ("__len__", "samples")
        message = _wrong_length(name, self.length, unit, self.position)
        if self.stream_length is not None and self.source.num_workers > 1 and self.source.batch_size:
            message += (
                " Each worker batches its own shard, so each may end on an incomplete batch. "
                "Give the workers whole batches in turn, or remove the stream's __len__."
            )
        self._fail("length", message)

    def _why_empty(self) -> str:
        if self.errors:
            return f"The dataset is as good as empty: all {self.errors} samples that were read raised."
        if self.is_loader and self.source.drop_last:
            return "The loader is empty: it has no samples, or drop_last dropped its only, incomplete batch."
        return f"The {'loader' if self.is_loader else 'dataset'} is empty: it yielded nothing."

    def _explain(self, error: Exception) -> str:
        """Describe an error. A loader's samples are read again one by one, to find the one that raised."""
        name = self._name(self.position)
        for index in self._indices(self.position):
            try:
                sample = self.source.dataset[index]
            except Exception as again:
                if describe_error(again) in describe_error(error):
                    name = f"sample {index} (in batch {self.position})"
                    break
            else:
                if self.source.collate_fn is default_collate:  # It raises on a missing key or a None.
                    self._compare(f"sample {index}", traits(sample), collated=False)
        text = f"Reading {name} raised {describe_error(error)}"
        if isinstance(error, IndexError) and is_map_style(self.source):
            text += f"\n__len__ says {self.length}; check that it is right."
        return text

    def _indices(self, position: int) -> list[Any]:
        return self.watched.indices[position] if self.watched and position < len(self.watched.indices) else []

    def _name(self, position: int) -> str:
        if not self.is_loader:
            return f"sample {position}"
        indices = self._indices(position)
        if self.loads_stream and self.watched and self.source.num_workers <= 1:
            size = self.source.batch_size or 1
            indices = list(range(position * size, (position + 1) * size))
        listed = ", ".join(map(str, indices[:8])) + (", ..." if len(indices) > 8 else "")
        return f"batch {position}" + (f" (sample{'s' * (len(indices) > 1)} {listed})" if indices else "")

    def _fail(self, check: str, message: str) -> None:
        if check in self.checks:
            raise PipelineFault(message, check)


def _wrong_length(name: str, declared: int, unit: str, yielded: int) -> str:
    return f"{name} says {declared} {unit}, but a whole iteration yielded {yielded}."
