"""Reads pytest's marks without pytest, so that a marked class means the same under every runner."""

import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from goldens.base.errors import CaseError
from goldens.harness.cases.classes import info_of
from goldens.store.paths import project_root

_FIXTURE_WORDS = re.compile(rb"\b(autouse|usefixtures)\b")


def marked_skip(cls: type) -> str | None:
    """The reason, if pytest.mark.skip or pytest.mark.skipif applies to the class or to its module."""
    info = info_of(cls)
    for mark in [*_class_marks(cls), *_marks(sys.modules.get(info.module if info else cls.__module__))]:
        if mark.name == "skip":
            return str(mark.kwargs.get("reason") or (mark.args[0] if mark.args else "pytest.mark.skip"))
        if mark.name == "skipif":
            conditions = [mark.kwargs["condition"]] if "condition" in mark.kwargs else mark.args
            if not conditions or any(map(_holds, conditions)):
                return str(mark.kwargs.get("reason") or "pytest.mark.skipif")
    return None


def _holds(condition: object) -> bool:
    """A condition that is text is an expression, which sees the names that pytest gives it, apart from `config`."""
    if not isinstance(condition, str):
        return bool(condition)
    try:
        return bool(eval(condition, {"os": os, "sys": sys, "platform": platform}))
    except Exception:  # pytest evaluates it too, and reports what is wrong with it.
        return False


def refuse_parametrize(cls: type) -> None:
    """Raise CaseError for pytest.mark.parametrize, which pytest silently ignores on a TestCase."""
    hooks = [value for name, value in vars(cls).items() if callable(value) and not name.startswith("test")]
    marks = [*_class_marks(cls), *(mark for hook in hooks for mark in _marks(hook))]
    if any(mark.name == "parametrize" for mark in marks):
        raise CaseError(
            f"{cls.__name__}: pytest.mark.parametrize does nothing on a GoldenCase. Give the class variants=[...] and "
            "read self.variant, or parametrize a test function that takes the check_golden fixture."
        )


def may_have_fixtures(file: Path) -> bool:
    """Whether pytest may run fixtures for the classes of this test file that unittest does not run."""
    root = project_root(file.parent)
    for source in (file, *(folder / "conftest.py" for folder in file.parents if folder.is_relative_to(root))):
        with suppress(OSError):
            if _FIXTURE_WORDS.search(source.read_bytes()):
                return True
    return False


def _class_marks(cls: type) -> list[Any]:
    return [mark for base in cls.__mro__ for mark in _marks(base)]


def _marks(holder: object) -> list[Any]:
    marks = getattr(holder, "__dict__", {}).get("pytestmark", [])
    return list(marks) if isinstance(marks, list | tuple) else [marks]
