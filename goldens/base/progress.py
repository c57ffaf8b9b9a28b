"""Shows on a terminal how far a long recording or check has come."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from goldens.base.wording import printable

QUIET_SECONDS = 2.0
"""Work that ends sooner shows nothing."""
_TICK_SECONDS = 0.25
_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"


class _Bar:
    """Counts a model's runs. A thread draws it, so that its clock goes on during a long kernel."""

    def __init__(self, case: str, runs: int) -> None:
        from tqdm import tqdm  # Most checks have no terminal, and should not pay for the import.

        self.case, self.lane, self.planned = printable(case), "", runs
        self.finished, self.work, self.work_done = 0, 0, 0
        self._tqdm = tqdm(
            total=runs, file=sys.stderr, leave=False, delay=QUIET_SECONDS, bar_format=_FORMAT, miniters=0, smoothing=0
        )
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._tick, daemon=True)
        self._thread.start()

    def _tick(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            # A failure takes further runs to explain, so there may be more than were planned.
            self._tqdm.total = max(self.planned, self.finished + 1)
            self._tqdm.set_description_str(f"{self.case} [{self.lane}]", refresh=False)
            share = min(self.work_done / self.work, 0.99) if self.work else 0.0
            self._tqdm.update(max(self.finished + share - self._tqdm.n, 0))

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._tqdm.close()


_bars: list[_Bar] = []
"""Holds the one bar that is showing. A GPU's backward pass has a thread of its own, so this is no context variable."""


@contextmanager
def showing_progress(case: str, runs: int) -> Iterator[None]:
    """Show a bar for work that is expected to take so many runs, unless it is part of other work that has one."""
    if _bars or sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    _bars.append(_Bar(case, runs))
    try:
        yield
    finally:
        _bars.pop().close()


@contextmanager
def one_run(lane: str) -> Iterator[None]:
    for bar in _bars:
        bar.lane = lane
    try:
        yield
    finally:
        for bar in _bars:
            bar.finished, bar.work, bar.work_done = bar.finished + 1, 0, 0


def expect_work(amount: int) -> None:
    """Say how much `did_work` will add up to in this run, so that the bar moves during it."""
    for bar in _bars:
        bar.work = amount


def did_work(amount: int) -> None:
    for bar in _bars:
        bar.work_done += amount


def announce(line: str) -> None:
    """Say something that should not wait for the result, whether or not stderr is a terminal."""
    from tqdm import tqdm

    tqdm.write(printable(line), file=sys.stderr)
