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

from goldens.base.errors import CaseError, GoldenError
from goldens.harness.declared import Check, Declared, checks_of, parallel_checks_of, run_check
from goldens.judge.checked import FAILED, SKIPPED
from goldens.spec.case import HOOKS, Case, suggestion
from goldens.store.paths import golden_path

__unittest = True  # Keeps this file's frames out of unittest's tracebacks.

_CLASS_OPTIONS = ("variants", "backends", "parallel")
_OPTIONS = (*(field.name for field in dataclasses.fields(Case) if field.name not in HOOKS), *_CLASS_OPTIONS)
_classes: "weakref.WeakSet[type[GoldenCase]]" = weakref.WeakSet()


Action = Callable[[Declared, Check], None]


@dataclasses.dataclass(frozen=True)
class _Test:
    declared: Declared
    variant: Any
    generated: bool
    """False where the class writes a test of that name itself."""


class GoldenCase(unittest.TestCase):
    """Define `model()` and `inputs()`. Options are class keywords, and subclasses inherit them."""

    variant: Any = None
    """With `variants={name: value}`, the value of the variant that is running."""

    _golden_options: ClassVar[dict[str, Any]] = {}
    _golden_cases: ClassVar[list[Declared]] = []
    _golden_tests: ClassVar[dict[str, "_Test"]] = {}
    _golden_needs: ClassVar[tuple[str, ...]] = ("model", "inputs")
    _golden_action: "Action | None" = None
    """What a command runs in place of the assertion, inside the same fixtures."""

    def __init__(self, methodName: str = "runTest") -> None:
        super().__init__(methodName)
        if test := self._golden_tests.get(methodName):  # Set this early so that setUp sees it.
            self.variant = test.variant

    def _golden_hooks(self) -> dict[str, Callable[..., Any]]:
        """A base class that asks its users for other methods makes the case's hooks from them."""
        return {hook: getattr(self, hook) for hook in HOOKS if hasattr(type(self), hook)}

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
        cls._golden_options, cls._golden_cases, cls._golden_tests = inherited | options, [], {}
        if "_golden_base" in vars(cls):  # One of the library's own, which test modules import.
            return
        if problem := incompleteness(cls):
            _add_test(cls, "test_is_complete", lambda self: self.fail(problem))
            return
        for label, variant in _variants(cls).items():
            instance = cls()
            instance.variant = variant
            declared = _declare(instance, label)
            cls._golden_cases.append(declared)
            prefix = re.sub(r"\W", "_", f"{label}_") if label else ""
            for index, check in enumerate(declared.checks):
                name = f"test_{prefix}{check.method_suffix}"
                if name in cls._golden_tests:
                    raise CaseError(
                        f"{cls.__name__}: two of its variants, devices, back ends or parallel runs "
                        "give one test name. Rename one."
                    )
                cls._golden_tests[name] = _Test(declared, variant, name not in vars(cls) or vars(cls)[name] is None)
                _add_test(cls, name, _test_of(label, index, declared.path))
        _classes.add(cls)


def incompleteness(cls: type[GoldenCase]) -> str | None:
    missing = [f"{hook}()" for hook in cls._golden_needs if getattr(cls, hook, None) is None]
    return f"{cls.__name__} tests nothing: define {' and '.join(missing)}." if missing else None


def has_model(cls: type[GoldenCase]) -> bool:
    """False for a case whose golden is data."""
    return "model" in cls._golden_needs


def declared_by(cls: type[GoldenCase]) -> list[Declared]:
    return cls._golden_cases


def tests_of(cls: type[GoldenCase], declared: Declared) -> dict[str, bool]:
    """The test method of each of a case's checks, in their order, with whether it is the generated one."""
    return {name: test.generated for name, test in cls._golden_tests.items() if test.declared is declared}


def with_action(cls: type[GoldenCase], test: str, action: Action) -> GoldenCase:
    """A test that hands its case, bound to the instance that setUp prepared, to `action`."""
    instance = cls(test)
    instance._golden_action = action
    return instance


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
            undefined = [hook for hook in HOOKS if not hasattr(cls, hook)]
            if close := difflib.get_close_matches(name, undefined, n=1, cutoff=0.87):
                raise CaseError(
                    f"{cls.__name__}: did you mean {close[0]}() rather than {name}()? If not, name it _{name}()."
                )


def _variants(cls: type[GoldenCase]) -> Mapping[str, Any]:
    name, variants = cls._golden_options.get("name", cls.__name__), cls._golden_options.get("variants")
    if variants is not None and not (
        isinstance(variants, Mapping) and variants and all(isinstance(v, str) and v for v in variants)
    ):
        raise CaseError(f"{name}: variants must be a dict from a name to the value that self.variant takes.")
    return variants or {"": None}


def _declare(instance: GoldenCase, label: str) -> Declared:
    """One variant's case, whose hooks are the methods of `instance`."""
    cls = type(instance)
    options = dict(cls._golden_options)
    name, backends = options.pop("name", cls.__name__), options.pop("backends", [])
    options.pop("variants", None)
    if not isinstance(backends, list | tuple) or not all(
        not isinstance(backend, type) and isinstance(getattr(backend, "name", None), str) and hasattr(backend, "run")
        for backend in backends
    ):
        raise CaseError(
            f"{name}: backends must be a list of objects with a name and run(), such as [goldens.export.C()]."
        )
    if backends and options.get("train"):
        raise CaseError(f"{name}: back ends run the forward pass in eval mode. List them on a case without train=True.")
    parallel = options.pop("parallel", [])
    hooks: dict[str, Any] = instance._golden_hooks()
    case = Case(f"{name}.{label}" if label else name, **hooks, **options)
    checks = checks_of(case, list(backends)) + parallel_checks_of(case, parallel, cls)
    return Declared(case, golden_path(case.name, _source_file(cls)), checks)


def _add_test(cls: type, name: str, test: Callable[[GoldenCase], None]) -> None:
    test.__name__, test.__qualname__ = name, f"{cls.__qualname__}.{name}"
    if vars(cls).get(name) is None:  # A test that the class writes itself wins.
        setattr(cls, name, test)


def _test_of(label: str, index: int, path: Path) -> Callable[[GoldenCase], None]:
    def test(self: GoldenCase, *mocks: object) -> None:  # A mock.patch on the class passes its mock to every test.
        __tracebackhide__ = True  # The same for pytest.
        try:
            # Declared afresh, so that the hooks see what setUp put on this instance.
            declared = dataclasses.replace(_declare(self, label), path=path)
            require_own_file(type(self), declared)
            if self._golden_action:
                return self._golden_action(declared, declared.checks[index])
            checked = run_check(declared, declared.checks[index])
        except GoldenError as error:
            raise self.failureException(str(error)) from error.__cause__
        if checked.status == SKIPPED:
            self.skipTest(checked.message)
        if checked.status == FAILED:
            self.fail(checked.message)
        if checked.result is None:
            print(checked.message)  # A timing test says what it measured and which limit it used.

    return test
