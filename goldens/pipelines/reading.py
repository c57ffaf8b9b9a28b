"""Read from a dataset or a loader, and leave no worker process behind."""

import copy
import gc
import itertools
import multiprocessing
import traceback
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def first_samples(source: Any, count: int) -> list[Any]:
    """Return the first `count` samples of a dataset or batches of a loader; fewer if it ends sooner."""
    with Reader(source) as reader:
        # Copied, since a stream may fill one buffer again and again.
        return [copy.deepcopy(sample) for sample in itertools.islice(reader, count)]


def is_map_style(source: Any) -> bool:
    if isinstance(source, IterableDataset | DataLoader) or not hasattr(source, "__getitem__"):
        return False
    return isinstance(source, Sized) or not isinstance(source, Iterable)


def declared_length(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None


class Reader:
    """One pass over any source, as a context manager. After a sample raises, it moves on to the next."""

    def __init__(self, source: Any) -> None:
        if not is_map_style(source) and not isinstance(source, Iterable):
            raise TypeError(f"Expected a dataset, an iterable or a DataLoader, not {type(source).__name__}.")
        if isinstance(source, DataLoader) and source.persistent_workers:
            # The loader would keep its workers, and it refuses a plain assignment.
            source = copy.copy(source)
            vars(source)["persistent_workers"] = False
        self._source = source
        self._iterator: Iterator[Any] | None = None
        self._errors: list[BaseException] = []
        self._earlier_children = set(multiprocessing.active_children())

    def __enter__(self) -> "Reader":
        return self

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> Any:
        try:
            if self._iterator is None:
                self._iterator = iter(())  # A source that fails to start is not started again.
                self._iterator = _by_index(self._source) if is_map_style(self._source) else iter(self._source)
            return next(self._iterator)
        except BaseException as error:
            self._errors.append(error)
            raise

    def __exit__(self, *exception: object) -> None:
        # A loader stops its workers when its iterator is freed, and the frames in a traceback hold that iterator.
        self._iterator = iter(())
        if set(multiprocessing.active_children()) - self._earlier_children:
            for error in self._errors:
                _clear_frames(error)
            gc.collect()
        self._errors.clear()


def _by_index(dataset: Any) -> Iterator[Any]:
    length = declared_length(dataset)
    if length is None:
        return iter(dataset)

    def sample(index: int) -> Any:
        try:
            return dataset[index]
        except StopIteration as error:  # It would pass for the end of the data.
            raise RuntimeError("__getitem__ raised StopIteration") from error

    return map(sample, range(length))


def _clear_frames(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
