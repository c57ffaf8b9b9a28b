"""Finds the cases that a project's test files declare: the same ones that unittest would run."""

import unittest
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType

from goldens.base.errors import CaseError, GoldenError
from goldens.base.paths import relative_path
from goldens.harness.cases.classes import declared_by, info_of, require_own_file, tests_of
from goldens.harness.cases.declared import Declared
from goldens.harness.cases.marks import refuse_parametrize
from goldens.harness.discovery.files import find_test_files, import_folder, import_test_file
from goldens.run.user_code import describe_exception
from goldens.store.paths import file_stem

_IMPORT_HINT = (
    ". If that is your own code, install it with `pip install -e .` or add its folder to PYTHONPATH. "
    "If pytest's settings make it importable, run `pytest` and `pytest --goldens-record` instead."
)


@dataclass(frozen=True)
class Found:
    """A case, and the class that declares it."""

    declared: Declared
    owner: type[unittest.TestCase]
    places: Sequence[tuple[Path, str]] = ()
    """Each test file that holds the class, with the class's name there."""
    only: frozenset[str] | None = None
    """The test methods that were chosen, if not all."""


@dataclass
class Project:
    root: Path
    cases: list[Found] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Files that failed to import and cases that cannot run. With any, `cases` may be incomplete."""
    skipped: list[str] = field(default_factory=list)
    """Files that skipped themselves on import, whose cases are unknown."""
    files: list[Path] = field(default_factory=list)
    """Every test file."""
    unimportable: dict[Path, str] = field(default_factory=dict)
    """The files that failed to import, each with its entry in `problems`. pytest may be able to import them."""
    owned: set[Path] = field(default_factory=set)
    """The goldens of all declared cases, also of those that no test runs."""


def discover(root: Path, wanted: Callable[[Path], bool] = lambda file: True, extra: Sequence[Path] = ()) -> Project:
    """Import the `wanted` test files of the project at `root`, and the `extra` files whatever their names."""
    project = Project(root)
    project.files = list(dict.fromkeys([*find_test_files(project.root), *extra]))
    places: dict[type[unittest.TestCase], list[tuple[Path, str]]] = {}
    for file in filter(wanted, project.files):
        try:
            module = import_test_file(file, project.root)
            project.owned.update(declared.path for value in vars(module).values() for declared in declared_by(value))
            for owner, name in _classes_in(module, file):
                places.setdefault(owner, []).append((file, name))
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # pytest's skip and sys.exit() are not Exceptions.
            _note_failure(project, file, error)
    _add_cases(project, places)
    project.problems = list(dict.fromkeys(project.problems))
    return project


def _classes_in(module: ModuleType, file: Path) -> Iterator[tuple[type[unittest.TestCase], str]]:
    """The case classes that unittest loads from a module, each with its name there."""
    names = {value: name for name, value in vars(module).items() if info_of(value)}
    if not hasattr(module, "load_tests"):
        yield from names.items()
        return
    loader = unittest.TestLoader()
    if file.name == "__init__.py":
        suite = loader.discover(str(file.parent), top_level_dir=str(import_folder(file)))
    else:
        suite = loader.loadTestsFromModule(module)
        if loader.errors:
            raise CaseError(f"its load_tests() raised {str(loader.errors[0]).strip().splitlines()[-1]}")
    yield from ((owner, names.get(owner, owner.__name__)) for owner in dict.fromkeys(_classes_of(suite)))


def _classes_of(tests: unittest.TestSuite | unittest.TestCase) -> Iterator[type[unittest.TestCase]]:
    if isinstance(tests, unittest.TestSuite):
        for test in tests:
            yield from _classes_of(test)
    elif info_of(type(tests)):
        yield type(tests)


def _note_failure(project: Project, file: Path, error: BaseException) -> None:
    label = relative_path(file, project.root)
    if isinstance(error, unittest.SkipTest) or type(error).__name__ == "Skipped":
        project.skipped.append(f"{label} skipped itself: {error}")
        return
    cause = str(error) if isinstance(error, GoldenError) else describe_exception(error)
    project.problems.append(f"{label} failed to import: {cause}{_IMPORT_HINT * isinstance(error, ModuleNotFoundError)}")
    if isinstance(error, Exception):
        project.unimportable[file] = project.problems[-1]


def _add_cases(project: Project, places: dict[type[unittest.TestCase], list[tuple[Path, str]]]) -> None:
    by_name: dict[str, list[Found]] = {}
    for owner, held in places.items():
        if (info := info_of(owner)) and info.incomplete:
            project.problems.append(info.incomplete)
        for declared in declared_by(owner):
            project.owned.add(declared.path)
            try:
                refuse_parametrize(owner)
                require_own_file(owner, declared)
            except GoldenError as error:
                project.problems.append(str(error))
            else:
                if tests_of(owner, declared):
                    by_name.setdefault(file_stem(declared.case.name), []).append(Found(declared, owner, held))
    # The commands know a case by its name, so they could run only one of two that share it.
    for first, *others in by_name.values():
        if rivals := [other for other in others if not _is_second_import(first, other)]:
            where = " and ".join(f"{found.places[0][1]} in {found.places[0][0]}" for found in (first, *rivals))
            name = first.declared.case.name
            project.problems.append(f"Two cases are named {name!r}, {where}. Give each a name= of its own.")
        else:
            project.cases.append(replace(first, places=[place for found in (first, *others) for place in found.places]))


def _is_second_import(first: Found, second: Found) -> bool:
    """Whether one statement made both classes, because its file was imported under two names."""
    ours, theirs = info_of(first.owner), info_of(second.owner)
    assert ours and theirs
    return (ours.file, ours.line) == (theirs.file, theirs.line) and ours.module != theirs.module
