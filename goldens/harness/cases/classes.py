"""What is known about each GoldenCase class: where it was made, its cases, and its test methods."""

import inspect
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from goldens.base.errors import CaseError
from goldens.base.paths import relative_path
from goldens.base.wording import CommandAdvice
from goldens.harness.cases.declared import Check, Declared
from goldens.harness.discovery.files import is_found_by_commands, is_test_name


@dataclass(frozen=True)
class LaneTest:
    """The test method that runs one check of one case."""

    name: str
    declared: Declared
    check: Check
    variant: Any
    generated: bool
    """False where the class writes a test of that name itself."""


@dataclass
class CaseClass:
    name: str
    """The name of its case, without the variant."""
    source: Path
    """The file that holds the class statement. Its project holds the goldens."""
    module: str
    """The module that was being imported when the class was made. If a helper made it, that is the helper's caller."""
    file: Path
    line: int
    """`file` and `line` are the statement of that module that made the class."""
    incomplete: str | None = None
    """Which methods are missing. It is None once the class has a subclass, since it is then a base and not a slip."""
    cases: list[Declared] = field(default_factory=list)
    tests: dict[str, LaneTest] = field(default_factory=dict)
    tests_by_case: dict[str, list[LaneTest]] = field(default_factory=dict)


_owners: defaultdict[Path, "weakref.WeakSet[type]"] = defaultdict(weakref.WeakSet)
_ways: set[str] = set()


def describe_class(cls: type, name: str) -> CaseClass:
    """Start the record of a class. Call this while the class is being made."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else cls.__module__
    # types.new_class() and abc.ABCMeta() name themselves as the class's module.
    source = _file_of(module if cls.__module__ in ("types", "abc") else cls.__module__)
    return CaseClass(name, source, module, _file_of(module), frame.f_lineno if frame else 1)


def info_of(value: object) -> CaseClass | None:
    """The record of a subclass of GoldenCase, and None for anything else."""
    info = vars(value).get("_golden_info") if issubclass(type(value), type) else None
    return info if isinstance(info, CaseClass) else None


def declared_by(cls: type) -> list[Declared]:
    """A class's cases, one for each variant."""
    return info.cases if (info := info_of(cls)) else []


def original_of(cls: type) -> type | None:
    """The class that this one is held to with `same_as=`, if any."""
    return getattr(cls, "_golden_options", {}).get("same_as")


def tests_of(cls: type, declared: Declared) -> list[LaneTest]:
    """The tests of one case that unittest would run. A class may have removed some."""
    tests = info.tests_by_case[declared.case.name] if (info := info_of(cls)) else []
    return [test for test in tests if callable(getattr(cls, test.name, None))]


def register(cls: type, declared: Declared) -> None:
    """Note that a class owns a golden, and how its checks run."""
    if not declared.case.same_as:
        _owners[declared.path].add(cls)
    _ways.update(check.via.lower() for check in declared.checks)


def declared_ways() -> set[str]:
    """The names of the back ends and parallel runs of every class that was made so far."""
    return _ways - {""}


def require_own_file(cls: type, declared: Declared) -> None:
    """Raise CaseError if another class has a case of the same name, since they would overwrite each other's golden."""
    if declared.case.same_as or len(_owners[declared.path]) < 2:
        return
    ours = sorted(places_of(cls))
    for other in list(_owners[declared.path]):
        theirs = [] if other is cls else sorted(places_of(other))
        # A class in no module is never run. One in the same place comes from a file that was imported twice.
        if theirs and not set(theirs) & set(ours):
            first, second = sorted(_describe_place(places, owner) for places, owner in ((ours, cls), (theirs, other)))
            raise CaseError(
                f"Two cases are named {declared.case.name!r}, {first} and {second}, and would share one golden. "
                "Rename one, or give each a name= of its own."
            )


def places_of(cls: type) -> Iterator[tuple[Path, str]]:
    """The files that hold the class in a variable, each with the variable's name."""
    info = info_of(cls)
    for module in {cls.__module__, info.module if info else cls.__module__}:
        variables = getattr(sys.modules.get(module), "__dict__", {})
        yield from ((_file_of(module), name) for name, value in list(variables.items()) if value is cls)


def command_advice(cls: type) -> CommandAdvice:
    """The command that records this class's golden. It names the file if the commands would not import it."""
    cls = original_of(cls) or cls
    info = info_of(cls)
    if info is None or is_found_by_commands(info.file) or not info.file.is_file():
        return CommandAdvice()
    for name in [name for name in list(sys.modules) if is_test_name(f"{name.rpartition('.')[2]}.py")]:
        holds = any(value is cls for value in getattr(sys.modules[name], "__dict__", {}).values())
        if holds and is_found_by_commands(_file_of(name)):
            return CommandAdvice()
    held = any(file == info.file for file, _ in places_of(cls))
    return CommandAdvice(relative_path(info.file) if held else None)


def _describe_place(places: list[tuple[Path, str]], cls: type) -> str:
    return f"{places[0][1]} in {places[0][0]}" if places else f"{cls.__qualname__} of the module {cls.__module__}"


def _file_of(module: str) -> Path:
    return Path(getattr(sys.modules.get(module), "__file__", None) or "interactive").resolve()
