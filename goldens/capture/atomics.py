"""Finds the sums that a GPU makes with atomic additions in half precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from goldens.capture.modes import Args, KernelMode, Kwargs, bind, name_of
from goldens.capture.probes import Probe
from goldens.capture.subject import Subject

_SCATTERS = frozenset({"scatter_add", "scatter_reduce", "index_add", "index_reduce", "put"})
_MANY_TERMS = 32


class HalfAtomics(Probe):
    """After a run, `longest` holds the operation that added most half-precision terms into one place, if many."""

    before_modes = True

    def __init__(self) -> None:
        self.longest: tuple[int, str] | None = None

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        with _ScatterWatch() as watch:
            yield subject
        self.longest = max((found for found in watch.found if found[0] >= _MANY_TERMS), default=None)


class _ScatterWatch(KernelMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[int, str]] = []

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = self.call(func, args, kwargs)
        name = name_of(func).rstrip("_")
        if name in _SCATTERS and result.is_floating_point() and result.element_size() == 2:
            given = bind(func, args, kwargs)
            index = given["index"]
            if index.numel() and given.get("accumulate", True) and given.get("reduce", "sum") in ("sum", "mean"):
                if name.startswith("scatter"):
                    counts = index.new_zeros(result.shape).scatter_add_(
                        given["dim"], index, index.new_ones(index.shape)
                    )
                else:
                    counts = index.unique(return_counts=True)[1]
                self.found.append((int(counts.max()), name))
        return result
