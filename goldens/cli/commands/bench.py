"""`goldens bench`: time the work tree against a git revision."""

import argparse
import math
import tempfile
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import SkipTest

import torch

from goldens.base.errors import GoldenError
from goldens.base.wording import printable, printable_lines
from goldens.cli import arguments
from goldens.cli.git import resolve_revision
from goldens.cli.revision import Tree, extract
from goldens.cli.workers import signals
from goldens.cli.workers.catalogue import Catalogue, Entry, Source, find_case, read_catalogue
from goldens.cli.workers.pool import close_all
from goldens.cli.workers.worker import Crashed, Worker, emit
from goldens.harness.fixtures import with_fixtures
from goldens.run.executors.compiled import compiled
from goldens.run.subject.builder import Subject, with_subject
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP32, Lane, require_device
from goldens.store.paths import project_root
from goldens.timing.cases import passes_of, workload
from goldens.timing.crowding import wait_for_idle_threads
from goldens.timing.gate import allowed_ratio, gate
from goldens.timing.ratio import Sample, ratio_of_timers, take_sample

# A process that has just woken runs on cold caches, so a sample is far longer than one within a single process.
_SAMPLE_SECONDS = 0.02
_SLOWER, _SKIPPED, _ERROR = "slower", "skipped", "could not run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_cases(parser)
    parser.add_argument("--against", required=True, metavar="REV", help="a git revision, such as HEAD or main")
    parser.add_argument("--device", type=arguments.device, default="cpu", help="default: cpu")
    parser.add_argument("--dtype", type=arguments.precision, default=FP32, help="default: fp32")


def run(options: argparse.Namespace) -> int:
    root, lane = project_root(Path.cwd()), Lane(options.device, options.dtype)
    commit = resolve_revision(root, options.against)
    require_device(lane.device)
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory(prefix="goldens-bench-") as scratch, ExitStack() as stack:
        copy = Path(scratch).resolve()
        extract(root, commit, copy)
        new, old = _Side("the work tree", Tree(root, root)), _Side(options.against, Tree(root, copy))
        stack.callback(close_all, [new.worker, old.worker])
        old.worker.start()  # Both import torch at once.
        current, earlier = new.catalogue(options.cases), old.catalogue(None)
        current.print_problems()
        for entry in current.entries:
            try:
                for verdict, text in _bench(entry, lane, (new, current), (old, earlier)):
                    counts[verdict] += 1
                    print(printable_lines(text), flush=True)
            except KeyboardInterrupt:
                signals.say_where(f"timing {printable(entry.name)}")
                raise
    totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    print(printable(f"against {options.against} ({commit[:10]}): {totals}{current.problem_count()}"))
    if set(counts) == {_SKIPPED}:
        raise GoldenError("Nothing was timed. Choose a case, a lane and a revision that go together.")
    return 2 if counts[_ERROR] or current.project.problems else 1 if counts[_SLOWER] else 0


@dataclass(frozen=True)
class _Ready:
    parts: list[str]
    shapes: dict[str, tuple[int, ...]]


class _Side:
    """One tree and the worker that imports it."""

    def __init__(self, label: str, tree: Tree) -> None:
        self.label, self.tree = label, tree
        self.worker = Worker(tree.search_path(), prepare=tree.enter)

    def catalogue(self, patterns: list[str] | None) -> Catalogue:
        with self._named_in_errors():
            return read_catalogue(self.worker, patterns, self.tree.folder)

    @contextmanager
    def holding(self, source: Source, name: str, lane: Lane) -> Iterator[_Ready]:
        """Keep the case built in the worker, ready for `sample`."""
        self._talk: Generator[Any, Any, None] = self.worker.converse(_serve_samples, self.tree, source, name, lane)
        with self._named_in_errors():
            ready = next(self._talk)
        try:
            yield ready
        except Exception:
            self._release()
            raise
        self._release()

    def sample(self, part: str, calls: int) -> Sample:
        with self._named_in_errors():
            return self._talk.send((part, calls))

    def _release(self) -> None:
        with self._named_in_errors(), suppress(StopIteration):
            self._talk.send(None)

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except GoldenError as error:
            raise GoldenError(f"in {self.label}: {'its process ' * isinstance(error, Crashed)}{error}") from None


def _bench(
    entry: Entry, lane: Lane, now: tuple[_Side, Catalogue], then: tuple[_Side, Catalogue]
) -> Iterator[tuple[str, str]]:
    """The verdict and text of each pass."""
    (new, current), (old, earlier) = now, then
    name = entry.name
    if not any(str(test.lane) == str(lane) for test in entry.tests):
        yield _SKIPPED, f"{name}: skipped: it has no {lane} lane"
    elif not any(other.name == name for other in earlier.entries):
        causes = "".join(f"\n  {cause}" for cause in earlier.project.problems + earlier.project.skipped)
        verdict = _ERROR if earlier.project.problems else _SKIPPED
        yield verdict, f"{name}: {verdict}: there is no such case at {old.label}{causes}"
    else:
        try:
            with new.holding(current.source, name, lane) as ours, old.holding(earlier.source, name, lane) as theirs:
                caveat = "" if ours.shapes == theirs.shapes else "; the inputs' shapes differ"
                for part in (part for part in ours.parts if part in theirs.parts):
                    calls = _calls_per_sample(new, old, part)
                    timers = partial(new.sample, part, calls), partial(old.sample, part, calls)
                    ratio = ratio_of_timers(*timers, limit=allowed_ratio(stored=1.0))
                    verdict = gate(ratio, stored=1.0)
                    yield verdict, f"{name} [{lane} {part}]: {verdict}: {ratio}{caveat}"
        except SkipTest as reason:
            yield _SKIPPED, f"{name}: skipped: {reason}"
        except GoldenError as error:
            yield _ERROR, f"{name}: could not run {error}"


def _calls_per_sample(new: _Side, old: _Side, part: str) -> int:
    """One count for both sides. The best of three leaves warm-up and compilation out."""
    slower = max(min(side.sample(part, 1).seconds for _ in range(3)) for side in (new, old))
    return math.ceil(_SAMPLE_SECONDS / max(slower, 1e-6))


def _serve_samples(tree: Tree, source: Source, name: str, lane: Lane) -> None:
    def serve(subject: Subject) -> None:
        case = subject.case
        inputs = {key: t for key, t in subject.setup.items() if key.kind is Kind.INPUT and t is not None}
        runnable = compiled(subject) if case.compile else subject
        workloads = {part: workload(runnable, part) for part in passes_of(case)}
        for first_run in workloads.values():
            first_run()  # A model may import as it runs.
        tree.require_own_modules()
        request = emit(_Ready(list(workloads), {key: tuple(tensor.shape) for key, tensor in inputs.items()}))
        while request is not None:
            part, calls = request
            sample = take_sample(workloads[part], torch.device(lane.device), calls)
            wait_for_idle_threads()
            request = emit(sample)

    with_fixtures(find_case(source, name), lambda declared: with_subject(declared.case, lane, serve))
