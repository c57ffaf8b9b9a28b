"""Spreads a command's cases over worker processes."""

import math
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar
from unittest import SkipTest

import torch
from tqdm import tqdm

from goldens.base.errors import GoldenError
from goldens.cli.workers import signals
from goldens.cli.workers.catalogue import Source, find_case
from goldens.cli.workers.worker import Crashed, Worker
from goldens.harness.discovery.project import Found

T = TypeVar("T")

NOT_STARTED = "not run, because the command was stopped first"


@dataclass(eq=False)
class Job(Generic[T]):
    """A call of `function(found, argument)` in a worker, for the case of that name."""

    name: str
    function: Callable[[Found, Any], T]
    argument: Any
    alone: bool = False
    """It measures time, so nothing may run beside it, and it keeps all the threads."""
    events: list[Any] = field(default_factory=list)
    """What it has emitted, even if it then crashed."""
    ending: T | SkipTest | GoldenError = field(default_factory=lambda: GoldenError(NOT_STARTED))
    """A skip, an error or a crash is kept here like a result, so that the other cases go on."""


class Pool:
    """Workers start when first used, and are all gone when the `with` block ends."""

    def __init__(self, size: int = 1, timeout: float = math.inf) -> None:
        """`timeout` is the most seconds that one job may take."""
        self.size, self.timeout = size, timeout
        self.first = Worker()
        self._workers = [self.first]

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *error: object) -> None:
        close_all(self._workers)

    def run(self, source: Source, jobs: Sequence[Job[Any]]) -> None:
        """Run the jobs. After a signal, the running ones fail, the others are left out, and this returns."""
        together = [job for job in jobs if not job.alone]
        count = max(1, min(self.size, len(together)))
        self._workers += [Worker() for _ in range(count - len(self._workers))]
        with (
            signals.responding(signals.OnSignal.WIND_DOWN),
            tqdm(total=len(jobs), unit="case", leave=False, file=sys.stderr, disable=not sys.stderr.isatty()) as bar,
        ):
            self._drain(source, together, self._workers[:count], bar)
            close_all(self._workers[1:])
            self._drain(source, [job for job in jobs if job.alone], [self.first], bar)

    def _drain(self, source: Source, jobs: Sequence[Job[Any]], workers: Sequence[Worker], bar: tqdm) -> None:
        waiting = deque(jobs)

        def drive(worker: Worker) -> None:
            while not (worker.cancelled or signals.received()):
                try:
                    job = waiting.popleft()
                except IndexError:
                    return
                bar.set_postfix_str("".join(filter(str.isprintable, job.name)))
                job.ending = self._attempt(worker, source, job, sharers=len(workers))
                bar.update()

        with ThreadPoolExecutor(len(workers)) as threads:
            try:
                futures = [threads.submit(drive, worker) for worker in workers]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                for worker in workers:
                    worker.cancelled = True
                raise

    def _attempt(self, worker: Worker, source: Source, job: Job[T], sharers: int) -> T | SkipTest | GoldenError:
        try:
            if self.timeout < math.inf:  # Starting a process and importing the test files is not the case's time.
                worker.call(_load, source, job.name)
            return worker.call(_on_case, source, job, sharers, on_event=job.events.append, timeout=self.timeout)
        except Crashed as crash:
            return Crashed(f"{job.name}: its process {crash}")
        except (GoldenError, SkipTest) as error:
            return error


def close_all(workers: Sequence[Worker]) -> None:
    with ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.close)
        for worker in workers:
            worker.ask_to_stop()


def _load(source: Source, name: str) -> None:
    find_case(source, name)


def _on_case(source: Source, job: Job[T], sharers: int) -> T:
    found = find_case(source, job.name)
    with ExitStack() as stack:
        if sharers > 1:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, torch.get_num_threads() // sharers))
        return job.function(found, job.argument)
