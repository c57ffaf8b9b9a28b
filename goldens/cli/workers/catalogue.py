"""A project's cases as plain data. Only workers import test files, since an import can crash or print."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from goldens.base.errors import GoldenError
from goldens.base.paths import relative_path
from goldens.base.wording import counted, printable, printable_lines
from goldens.cli.workers import signals
from goldens.cli.workers.worker import Crashed, Worker, emit
from goldens.harness.cases.classes import tests_of
from goldens.harness.discovery.project import Found, Project, discover
from goldens.harness.discovery.selection import named_files, select
from goldens.harness.requirements import Requirements
from goldens.spec.lanes import Lane
from goldens.store.paths import project_root
from goldens.timing.cases import FORWARD, STEP


@dataclass(frozen=True)
class Source:
    """All that a worker needs to find the same cases."""

    root: Path
    named: tuple[Path, ...] = ()
    """Files that the command line names."""
    crashing: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Test:
    method: str
    lane: Lane
    via: str
    label: str

    @property
    def timed(self) -> bool:
        return self.via in (f"{FORWARD} time", f"{STEP} time")


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    tests: list[Test]
    recorded_as: str
    """The name of the case that owns the golden."""


@dataclass(frozen=True)
class Catalogue:
    source: Source
    entries: list[Entry]
    project: Project
    """Without its cases, which cannot leave the worker."""

    def print_problems(self) -> None:
        for line in self.project.skipped + self.project.problems:
            print(f"goldens: {printable_lines(line)}", file=sys.stderr)

    def problem_count(self) -> str:
        """Follows a command's totals, so that its last line never looks well when the exit status is not."""
        problems = self.project.problems
        return f"; {counted(len(problems), 'problem')} in the test files" if problems else ""


_projects: dict[Source, tuple[Project, dict[str, Found]]] = {}


def read_catalogue(worker: Worker, patterns: Sequence[str] | None, root: Path | None = None) -> Catalogue:
    """The cases that match `patterns`. With None, all of them, and finding none is no error."""
    root = root or project_root(Path.cwd())
    crashes: dict[Path, str] = {}
    while True:
        imported: list[Path] = []
        source = Source(root, named_files(patterns or (), root), tuple(crashes))
        try:
            return worker.call(_catalogue, source, patterns, list(crashes.values()), on_event=imported.append)
        except (Crashed, KeyboardInterrupt) as crash:
            label = relative_path(imported[-1], root) if imported else None
            if isinstance(crash, KeyboardInterrupt) or signals.received():
                signals.say_where(f"importing {printable(label or 'torch')}")
                raise KeyboardInterrupt from None
            if label is None:
                raise GoldenError(
                    f"A worker process {crash} as it started. Its own words, if any, are above."
                ) from None
            crashes[imported[-1]] = f"{label} failed to import: its process {crash}"


def read_requirements(worker: Worker) -> Requirements:
    """Call this after `read_catalogue`: test files may bring back ends and devices of their own."""
    return worker.call(partial(Requirements.read, search=False))


def find_case(source: Source, name: str) -> Found:
    """In a worker: the case of that name."""
    project, by_name = _project(source)
    if name in by_name:
        return by_name[name]
    causes = "".join(f"\n{problem}" for problem in project.problems)
    raise GoldenError(f"{name} was not found when the test files were imported again. Give it a fixed name.{causes}")


def _project(
    source: Source, importing: Callable[[Path], object] = lambda file: None
) -> tuple[Project, dict[str, Found]]:
    def wanted(file: Path) -> bool:
        importing(file)
        return file not in source.crashing

    if source not in _projects:
        project = discover(source.root, wanted, source.named)
        _projects[source] = project, {found.declared.case.name: found for found in project.cases}
    return _projects[source]


def _catalogue(source: Source, patterns: Sequence[str] | None, crashes: list[str]) -> Catalogue:
    project, _ = _project(source, emit)
    project.problems += [crash for crash in crashes if crash not in project.problems]
    cases = project.cases if patterns is None else select(project, patterns)
    return Catalogue(source, list(map(_entry, cases)), replace(project, cases=[]))


def _entry(found: Found) -> Entry:
    tests = [
        Test(test.name, test.check.lane, test.check.via, test.check.label)
        for test in tests_of(found.owner, found.declared)
        if found.only is None or test.name in found.only
    ]
    return Entry(found.declared.case.name, found.declared.path, tests, found.declared.case.recorded_as.name)
