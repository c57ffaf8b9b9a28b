"""GoldenCase: a unittest.TestCase with one test per lane."""

import dataclasses
import difflib
import re
import sys
import unittest
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from goldens.case import HOOKS, Case, suggestion
from goldens.declared import FAILED, SKIPPED, Check, Declared, checks_of, run_check
from goldens.errors import CaseError, GoldenError
from goldens.paths import golden_path

__unittest = True  # Keeps this file's frames out of unittest's tracebacks.

_CLASS_OPTIONS = ("variants", "backends")
_OPTIONS = (*(field.name for field in dataclasses.fields(Case) if field.name not in HOOKS), *_CLASS_OPTIONS)
_classes: "weakref.WeakSet[type[GoldenCase]]" = weakref.WeakSet()


class GoldenCase(unittest.TestCase):
    """Define `model()` and `inputs()`. Options are class keywords, and subclasses inherit them."""

    variant: Any = None
    """With `variants={name: value}`, the value of the variant that is running."""

    _golden_options: ClassVar[dict[str, Any]] = {}
    _golden_cases: ClassVar[list[Declared]] = []
    _golden_tests: ClassVar[list[str]] = []

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__()
        _reject_typos(cls, options)
        inherited: dict[str, Any] = {}
        for base in reversed([base for base in cls.__mro__[1:] if issubclass(base, GoldenCase)]):
            inherited |= {name: value for name, value in base._golden_options.items() if name != "name"}
            for test in base._golden_tests:
                if test not in vars(cls):
                    setattr(cls, test, None)
            if "test_is_complete" in vars(base):  # It has a subclass, so it is a base and not a slip.
                delattr(base, "test_is_complete")
        cls._golden_options, cls._golden_cases, cls._golden_tests = inherited | options, [], []
        if problem := incompleteness(cls):
            _add_test(cls, "test_is_complete", lambda self: self.fail(problem))
            return
        for prefix, declared in _declare(cls):
            cls._golden_cases.append(declared)
            for check in declared.checks:
                cls._golden_tests.append(f"test_{prefix}{check.method_suffix}")
                _add_test(cls, cls._golden_tests[-1], _test_of(declared, check))
        if len(set(cls._golden_tests)) < len(cls._golden_tests):
            raise CaseError(
                f"{cls.__name__}: two of its variants, devices or back ends give one test name. Rename one."
            )
        _classes.add(cls)


def incompleteness(cls: type[GoldenCase]) -> str | None:
    missing = [f"{hook}()" for hook in ("model", "inputs") if getattr(cls, hook, None) is None]
    return f"{cls.__name__} tests nothing: define {' and '.join(missing)}." if missing else None


def declared_by(cls: type[GoldenCase]) -> list[Declared]:
    return cls._golden_cases


def require_own_file(cls: type[GoldenCase], declared: Declared) -> None:
    """Two classes of one name would overwrite each other's golden."""
    for other in list(_classes):
        module = sys.modules.get(other.__module__)
        imported_twice = other.__module__ != cls.__module__ and _source_file(other) == _source_file(cls)
        if other is cls or imported_twice or not any(rival.path == declared.path for rival in other._golden_cases):
            continue
        if module and any(value is other for value in vars(module).values()):
            raise CaseError(
                f"Two cases are named {declared.case.name!r}, in {_source_file(cls)} and in {_source_file(other)}, "
                "and would share one golden. Rename one, or give it name=."
            )


def _source_file(cls: type) -> Path:
    return Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or "interactive").resolve()


def _reject_typos(cls: type, options: Mapping[str, Any]) -> None:
    for name in options:
        if name in HOOKS:
            raise CaseError(f"{cls.__name__}: {name} is a method, not a class keyword. Write `def {name}(self...)`.")
        if name not in _OPTIONS:
            hint = suggestion(name, _OPTIONS) or f" The options are {', '.join(_OPTIONS)}."
            raise CaseError(f"{cls.__name__}: there is no option {name!r}.{hint}")
    for name, value in vars(cls).items():
        if name in _OPTIONS and not callable(value):
            raise CaseError(
                f"{cls.__name__}: options are class keywords, so the attribute {name} would do nothing. "
                f"Write `class {cls.__name__}(..., {name}=...)`."
            )
        if callable(value) and name not in HOOKS and not name.startswith("_"):
            for hook in difflib.get_close_matches(name, [h for h in HOOKS if not hasattr(cls, h)], n=1, cutoff=0.87):
                raise CaseError(
                    f"{cls.__name__}: did you mean {hook}() rather than {name}()? If not, name it _{name}()."
                )


def _declare(cls: type[GoldenCase]) -> list[tuple[str, Declared]]:
    options = dict(cls._golden_options)
    name = options.pop("name", cls.__name__)
    variants, backends = options.pop("variants", None), options.pop("backends", [])
    if variants is not None and not (
        isinstance(variants, Mapping) and variants and all(isinstance(v, str) and v for v in variants)
    ):
        raise CaseError(f"{name}: variants must be a dict from a name to the value that self.variant takes.")
    if not isinstance(backends, list | tuple) or not all(
        not isinstance(backend, type) and isinstance(getattr(backend, "name", None), str) and hasattr(backend, "run")
        for backend in backends
    ):
        raise CaseError(
            f"{name}: backends must be a list of objects with a name and run(), such as [goldens.export.C()]."
        )
    if backends and options.get("train"):
        raise CaseError(f"{name}: back ends run the forward pass in eval mode. List them on a case without train=True.")
    found = []
    for label, value in (variants or {"": None}).items():
        instance = cls()
        instance.variant = value
        hooks = {hook: getattr(instance, hook) for hook in HOOKS if hasattr(instance, hook)}
        case = Case(f"{name}.{label}" if label else name, **hooks, **options)
        declared = Declared(case, golden_path(case.name, _source_file(cls)), checks_of(case, list(backends)))
        found.append((re.sub(r"\W", "_", f"{label}_") if label else "", declared))
    return found


def _add_test(cls: type, name: str, test: Callable[[GoldenCase], None]) -> None:
    test.__name__, test.__qualname__ = name, f"{cls.__qualname__}.{name}"
    if vars(cls).get(name) is None:  # A test that the class writes itself wins.
        setattr(cls, name, test)


def _test_of(declared: Declared, check: Check) -> Callable[[GoldenCase], None]:
    def test(self: GoldenCase) -> None:
        __tracebackhide__ = True  # The same for pytest.
        try:
            require_own_file(type(self), declared)
            checked = run_check(declared, check)
        except GoldenError as error:
            raise self.failureException(str(error)) from error.__cause__
        if checked.status == SKIPPED:
            self.skipTest(checked.message)
        if checked.status == FAILED:
            self.fail(checked.message)
        if checked.result is None:
            print(checked.message)  # A timing test says what it measured and which limit it used.

    return test
