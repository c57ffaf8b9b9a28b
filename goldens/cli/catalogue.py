"""A project's cases as plain data. Only workers import test files, since an import can crash or print."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from goldens.base.errors import GoldenError
from goldens.cli.worker import Crashed, Emit, Worker
from goldens.harness.discovery import Found, Project, discover
from goldens.spec.lanes import Lane
from goldens.timing.cases import FORWARD, STEP


@dataclass(frozen=True)
class Source:
    """All that a worker needs to find the same cases."""

    root: Path
    crashing: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Test:
    index: int
    lane: Lane
    label: str
    timed: bool


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    tests: list[Test]


@dataclass(frozen=True)
class Catalogue:
    source: Source
    entries: list[Entry]
    problems: list[str]
    skipped: list[str]


_projects: dict[Source, Project] = {}


def read_catalogue(worker: Worker, root: Path, patterns: Sequence[str] | None) -> Catalogue:
    """The cases that match `patterns`. With None, all of them, and finding none is no error."""
    crashes: dict[Path, str] = {}
    while True:
        imported: list[Path] = []
        source = Source(root, tuple(crashes))
        try:
            return worker.call(_catalogue, source, patterns, list(crashes.values()), on_event=imported.append)
        except Crashed as crash:
            if not imported:
                raise GoldenError(
                    f"A worker process {crash} as it started. Its own words, if any, are above."
                ) from None
            crashes[imported[-1]] = f"{imported[-1].relative_to(root)} failed to import: its process {crash}"


def find_case(source: Source, name: str) -> Found:
    """In a worker: the case of that name."""
    project = _project(source, lambda file: None)
    for found in project.cases:
        if found.declared.case.name == name:
            return found
    causes = "".join(f"\n{problem}" for problem in project.problems)
    raise GoldenError(f"{name} was not found when the test files were imported again. Give it a fixed name.{causes}")


def _project(source: Source, importing: Emit) -> Project:
    def wanted(file: Path) -> bool:
        importing(file)
        return file not in source.crashing

    if source not in _projects:
        _projects[source] = discover(source.root, wanted)
    return _projects[source]


def _catalogue(emit: Emit, source: Source, patterns: Sequence[str] | None, crashes: list[str]) -> Catalogue:
    project = _project(source, emit)
    project.problems += [crash for crash in crashes if crash not in project.problems]
    cases = project.cases if patterns is None else project.select(patterns)
    return Catalogue(source, list(map(_entry, cases)), project.problems, project.skipped)


def _entry(found: Found) -> Entry:
    tests = [
        Test(index, check.lane, check.label, check.via in (f"{FORWARD} time", f"{STEP} time"))
        for index, check in enumerate(found.declared.checks)
    ]
    return Entry(found.declared.case.name, found.declared.path, tests)
