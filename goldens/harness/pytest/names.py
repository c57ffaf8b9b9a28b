"""Names a pytest function's golden after its test, and asks pytest which of those tests still exist."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from goldens.base.errors import GoldenError
from goldens.harness.cases.classes import declared_by
from goldens.store.paths import project_root

_LINES_SHOWN = 15


def names_of(node: pytest.Item | pytest.Collector) -> list[str]:
    """The parts of a node id after the file, such as ["TestNet", "test_wide[16]"]."""
    return [each.name for each in node.listchain() if isinstance(each, pytest.Class | pytest.Item)]


def id_in_project(item: pytest.Item) -> str:
    """The test's node id from the project's root, which unlike pytest's own does not depend on how pytest was run."""
    file = item.path.resolve()
    return "::".join([file.relative_to(project_root(file.parent)).as_posix(), *names_of(item)])


def program_of(config: pytest.Config) -> tuple[str, ...]:
    """How pytest was started. It matters: only `python -m pytest` can import from the working directory."""
    arguments = getattr(config, "workerinput", {}).get("mainargv", sys.argv)
    as_module = bool(arguments) and os.path.basename(arguments[0]) == "__main__.py"
    return ("python", "-m", "pytest") if as_module else ("pytest",)


@dataclass(eq=False)
class Collected:
    """A plugin that notes what pytest finds in some files, before any option or hook deselects a test."""

    tests: set[tuple[Path, str]] = field(default_factory=set)
    """Each test's project and its `id_in_project`."""
    without_parameters: set[tuple[Path, str]] = field(default_factory=set)
    """The same, up to the bracket, for tests whose list of parameters is empty on this machine."""
    goldens: set[Path] = field(default_factory=set)
    """The goldens of the GoldenCase classes."""
    skipped: list[str] = field(default_factory=list)

    def has_test_of(self, root: Path, golden_name: str) -> bool:
        parts = golden_name.split("::")
        return (root, golden_name.partition("[")[0]) in self.without_parameters or any(
            (root, "::".join(parts[:count])) in self.tests for count in range(2, len(parts) + 1)
        )

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        root, name = project_root(item.path.resolve().parent), id_in_project(item)
        self.tests.add((root, name))
        if any("empty parameter set" in str(mark.kwargs.get("reason")) for mark in item.iter_markers()):
            self.without_parameters.add((root, name.partition("[")[0]))
        if isinstance(item, pytest.Function) and item.cls:
            self.goldens.update(declared.path for declared in declared_by(item.cls))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self.skipped.append(report.nodeid)


def collect(files: Sequence[Path]) -> Collected:
    """Collect the files with the project's own pytest settings. Raises GoldenError unless every test is known."""
    collected, output = Collected(), io.StringIO()
    arguments = ["--collect-only", "-q", "--capture=no", "-p", "no:cacheprovider", *map(str, files)]
    with redirect_stdout(output), redirect_stderr(output):
        status = pytest.main(arguments, plugins=[collected])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise GoldenError(
            "\n".join(["pytest could not collect the tests:", *output.getvalue().splitlines()[-_LINES_SHOWN:]])
        )
    if collected.skipped:
        raise GoldenError(f"{collected.skipped[0]} skipped itself under pytest.")
    return collected
