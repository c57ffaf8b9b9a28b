"""Chooses cases and lanes by the words on a command line: names, wildcards, paths, node ids, devices and dtypes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from goldens.base.errors import GoldenError
from goldens.base.wording import PytestAdvice, printable
from goldens.harness.cases.classes import info_of, tests_of
from goldens.harness.discovery.project import Found, Project
from goldens.harness.requirements import device_words
from goldens.numerics.summary import dtype_name
from goldens.spec import keys
from goldens.spec.case import suggestion
from goldens.spec.lanes import DTYPES, PRECISIONS, Lane, Precision

_NAMES_SHOWN = 10


def select(project: Project, patterns: Sequence[str]) -> list[Found]:
    """The cases that match a pattern, or all if there is none. Raises GoldenError if a pattern matches nothing."""
    by_name = {found.declared.case.name: found for found in project.cases}
    chosen: dict[str, Found] = {} if patterns else by_name
    for pattern in patterns:
        # A case's whole name never matches another case, so that the command in a failure touches only its own.
        matches = [by_name[pattern]] if pattern in by_name else _matching(project, pattern)
        if not matches:
            raise GoldenError(_no_match(project, pattern))
        for found in matches:
            before = chosen.get(found.declared.case.name, found).only
            chosen[found.declared.case.name] = replace(found, only=before and found.only and before | found.only)
    if not chosen:
        raise GoldenError(_no_case(project))
    return [chosen[name] for name in by_name if name in chosen]


def named_files(patterns: Sequence[str], root: Path) -> tuple[Path, ...]:
    """The Python files that the patterns name. They are imported even if they are not named like test files."""
    paths = filter(None, (_path_in(pattern, root) for pattern in patterns))
    return tuple(path for path in paths if path.suffix == ".py" and path.is_file())


def precision_named(text: str) -> Precision:
    """The precision that "fp32", "float32" or "torch.float32" names."""
    name = {dtype_name(dtype): str(each) for each, dtype in DTYPES.items()}.get(text.removeprefix("torch."), text)
    if name not in PRECISIONS:
        raise GoldenError(f"{text!r} is not one of {', '.join(PRECISIONS)}")
    return Precision(name)


def is_chosen_lane(lane: Lane, devices: Sequence[str] | None, precisions: Sequence[str] | None) -> bool:
    """Whether a lane has one of the devices and one of the precisions. None stands for all."""
    on_device = not devices or not device_words(lane.device).isdisjoint(devices)
    return on_device and (not precisions or lane.precision in precisions)


def _matching(project: Project, pattern: str) -> list[Found]:
    """The cases that the first reading of `pattern` to match any gives."""
    cases = project.cases
    return (
        [found for found in cases if printable(found.declared.case.name) == pattern]
        or [found for found in cases if _class_name(found) == pattern]
        or _at_place(project, pattern)
        or [
            found
            for found in cases
            if keys.matches(pattern, found.declared.case.name) or keys.matches(pattern, _class_name(found))
        ]
    )


def _at_place(project: Project, pattern: str) -> list[Found]:
    """The cases that FOLDER, FILE, FILE::CASE, FILE::Class or FILE::Class::test_method names."""
    path, rest = _path_in(pattern, project.root), pattern.partition("::")[2]
    if path is None:
        return []
    held = [
        (found, names)
        for found in project.cases
        if (names := {name for file, name in found.places if file.resolve().is_relative_to(path)})
    ]
    if exact := [found for found, _ in held if rest in (found.declared.case.name, printable(found.declared.case.name))]:
        return exact
    owner, _, method = rest.partition("::")
    cases = [found for found, names in held if not rest or owner in names or owner == _class_name(found)]
    if not method:
        return cases
    return [
        replace(found, only=frozenset({method}))
        for found in cases
        if any(test.name == method for test in tests_of(found.owner, found.declared))
    ]


def _path_in(pattern: str, root: Path) -> Path | None:
    """pytest prints paths from the working directory in some places, and from the root in others."""
    text = pattern.partition("::")[0]
    try:
        return next((path.resolve() for path in (Path(text), root / text) if text and path.exists()), None)
    except OSError:  # The pattern is too long to be a path.
        return None


def _class_name(found: Found) -> str:
    """The case's name without its variant."""
    info = info_of(found.owner)
    assert info
    return info.name


def _no_match(project: Project, pattern: str) -> str:
    names = [found.declared.case.name for found in project.cases]
    if named_files([pattern], project.root) and not project.problems:
        hint = f" If it is a test that takes check_golden, use pytest: {PytestAdvice(pattern).record(pattern, ())}"
    elif not names:
        return _no_case(project)
    else:
        listed = f"{', '.join(names[:_NAMES_SHOWN])}{', ...' * (len(names) > _NAMES_SHOWN)}"
        hint = suggestion(pattern, names) or f" The cases are {listed}."
    return "\n".join([f"No case matches {pattern!r}.{hint}", *project.problems, *project.skipped])


def _no_case(project: Project) -> str:
    if project.problems:
        return "\n".join([*project.problems, *project.skipped, "No case is left to run."])
    return "\n".join(
        [
            f"No GoldenCase was found in the test*.py and *_test.py files under {project.root}. "
            "For tests that take check_golden, run `pytest` and `pytest --goldens-record`.",
            *project.skipped,
        ]
    )
