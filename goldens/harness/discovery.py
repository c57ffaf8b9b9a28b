"""Finds the cases that a project's test files declare."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from unittest import SkipTest

from goldens.base.errors import GoldenError
from goldens.capture.user_code import describe_exception
from goldens.harness.declared import Declared
from goldens.harness.golden_case import GoldenCase, declared_by, incompleteness, require_own_file
from goldens.spec import keys
from goldens.spec.case import suggestion
from goldens.store.paths import is_root, project_root

_NOT_SOURCE = frozenset({"__pycache__", "node_modules", "site-packages", "build", "dist"})


@dataclass(frozen=True)
class Found:
    declared: Declared
    owner: type[GoldenCase]
    file: Path
    """The test file whose import gives the case."""


@dataclass
class Project:
    root: Path
    cases: list[Found] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Files that failed to import and cases that cannot run. With any, `cases` may be incomplete."""
    skipped: list[str] = field(default_factory=list)
    """Files that skipped themselves on import, whose cases are unknown."""

    def select(self, patterns: Sequence[str]) -> list[Found]:
        """A pattern is a case's name or a class's (for all its variants), and may hold `*`."""

        def named(found: Found, pattern: str) -> bool:
            name = found.declared.case.name
            return keys.matches(pattern, name) or keys.matches(f"{pattern}.*", name)

        names = [found.declared.case.name for found in self.cases]
        cause = "".join(f"\n{problem}" for problem in self.problems + self.skipped)
        if not names:
            raise GoldenError(f"No GoldenCase was found in the test*.py and *_test.py files under {self.root}.{cause}")
        for pattern in patterns:
            if not any(named(found, pattern) for found in self.cases):
                hint = (
                    suggestion(pattern, names)
                    or f" The cases are {', '.join(names[:10])}{', ...' * (len(names) > 10)}."
                )
                raise GoldenError(f"No case matches {pattern!r}.{hint}{cause}")
        return [found for found in self.cases if not patterns or any(named(found, pattern) for pattern in patterns)]


def discover(start: Path | None = None, wanted: Callable[[Path], bool] = lambda file: True) -> Project:
    """Import every wanted test file of the project that holds `start`, by default the working directory."""
    project = Project(project_root(start or Path.cwd()))
    classes: dict[type[GoldenCase], Path] = {}
    for file in filter(wanted, _test_files(project.root)):
        label = file.relative_to(project.root)
        try:
            for owner in case_classes(import_file(file, project.root)):
                classes.setdefault(owner, file)
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # pytest's skip and sys.exit() are not Exceptions.
            if isinstance(error, SkipTest) or type(error).__name__ == "Skipped":
                project.skipped.append(f"{label} skipped itself: {error}")
            else:
                project.problems.append(f"{label} failed to import: {describe_exception(error)}")
    for owner, file in classes.items():
        if "test_is_complete" in vars(owner):
            project.problems.append(str(incompleteness(owner)))
        for declared in declared_by(owner):
            try:
                require_own_file(owner, declared)
            except GoldenError as error:
                project.problems.append(str(error))
                continue
            if not any(found.declared.path == declared.path for found in project.cases):
                project.cases.append(Found(declared, owner, file))
    return project


def case_classes(module: ModuleType) -> list[type[GoldenCase]]:
    return [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, GoldenCase)]


def import_file(file: Path, root: Path) -> ModuleType:
    """Import a file under the name that unittest and pytest give it, with the root importable as under `python -m`."""
    top = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    for folder in (root, top):
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    name = ".".join(file.relative_to(top).with_suffix("").parts)
    module = importlib.import_module(name)
    if Path(module.__file__ or "").resolve() != file.resolve():
        raise ImportError(f"the module name {name} is taken by {module.__file__}. Rename one, or add __init__.py files")
    return module


def _test_files(root: Path) -> Iterator[Path]:
    for folder, children, files in os.walk(root):
        children[:] = sorted(child for child in children if _holds_own_source(Path(folder, child)))
        for name in sorted(files):
            if name.endswith("_test.py") or (name.startswith("test") and name.endswith(".py")):
                yield Path(folder, name)


def _holds_own_source(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return not (folder.name.startswith(".") or folder.name in _NOT_SOURCE or is_environment or is_root(folder))
