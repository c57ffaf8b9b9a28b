"""Spreads a command's cases over worker processes."""

import math
import queue
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from unittest import SkipTest

import torch
from tqdm import tqdm

from goldens.base.errors import GoldenError
from goldens.cli.workers import signals
from goldens.cli.workers.catalogue import Source, find_case
from goldens.cli.workers.worker import Crashed, Emit, Worker

T = TypeVar("T")

NOT_STARTED = "not run, because the command was stopped first"


@dataclass(frozen=True)
class Runner:
    """One worker, and how many run beside it, itself included."""

    worker: Worker
    source: Source
    sharers: int
    timeout: float = math.inf

    def run(self, function: Callable[..., Any], name: str, *arguments: Any, on_event: Emit = lambda event: None) -> Any:
        """Call `function(emit, found, *arguments)` in the worker, for the case of that name."""
        if self.timeout < math.inf:  # Starting a process and importing the test files is not the case's time.
            self.worker.call(_load, self.source, name)
        call = (self.source, name, self.sharers, function, arguments)
        return self.worker.call(_on_case, *call, on_event=on_event, timeout=self.timeout)

    def attempt(self, function: Callable[..., T], name: str, *arguments: Any) -> T | SkipTest | GoldenError:
        """As `run`, but a skip, an error or a crash is returned, so that the other cases go on."""
        try:
            return self.run(function, name, *arguments)
        except Crashed as crash:
            return GoldenError(f"{name}: its process {crash}")
        except (GoldenError, SkipTest) as error:
            return error


@dataclass(frozen=True)
class Job:
    name: str
    work: Callable[[Runner], None]
    alone: bool = False
    """It measures time, so nothing may run beside it, and it keeps all the threads."""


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

    def run(self, source: Source, jobs: Sequence[Job]) -> None:
        """Run the jobs. After a signal, the running ones fail, the others are left out, and this returns."""
        together = [job for job in jobs if not job.alone]
        count = max(1, min(self.size, len(together)))
        self._workers += [Worker() for _ in range(count - len(self._workers))]
        with (
            signals.responding(signals.Response.WIND_DOWN),
            tqdm(total=len(jobs), unit="case", leave=False, file=sys.stderr, disable=not sys.stderr.isatty()) as bar,
        ):
            self._drain(
                together, [Runner(worker, source, count, self.timeout) for worker in self._workers[:count]], bar
            )
            close_all(self._workers[1:])
            self._drain([job for job in jobs if job.alone], [Runner(self.first, source, 1, self.timeout)], bar)

    def attempt_each(
        self, source: Source, function: Callable[..., T], arguments: Mapping[str, Any], alone: Collection[str] = ()
    ) -> dict[str, T | SkipTest | GoldenError]:
        """Call `function(emit, found, argument)` for each case that `arguments` names, and return how each ended."""
        endings: dict[str, T | SkipTest | GoldenError] = dict.fromkeys(arguments, GoldenError(NOT_STARTED))

        def attempt(name: str, runner: Runner) -> None:
            endings[name] = runner.attempt(function, name, arguments[name])

        self.run(source, [Job(name, partial(attempt, name), name in alone) for name in arguments])
        return endings

    def _drain(self, jobs: Sequence[Job], runners: Sequence[Runner], bar: tqdm) -> None:
        waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
        for job in jobs:
            waiting.put(job)

        def drive(runner: Runner) -> None:
            with suppress(queue.Empty):
                while not (runner.worker.cancelled or signals.received()):
                    job = waiting.get_nowait()
                    bar.set_postfix_str("".join(filter(str.isprintable, job.name)))
                    job.work(runner)
                    bar.update()

        with ThreadPoolExecutor(len(runners)) as threads:
            try:
                futures = [threads.submit(drive, runner) for runner in runners]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                for runner in runners:
                    runner.worker.cancelled = True
                raise


def close_all(workers: Sequence[Worker]) -> None:
    with ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.close)
        for worker in workers:
            worker.ask_to_stop()


def _load(emit: Emit, source: Source, name: str) -> None:
    find_case(source, name)


def _on_case(emit: Emit, source: Source, name: str, sharers: int, function: Callable[..., Any], arguments: Any) -> Any:
    found = find_case(source, name)
    with ExitStack() as stack:
        if sharers > 1:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, torch.get_num_threads() // sharers))
        return function(emit, found, *arguments)
