"""GoldenCase: a unittest.TestCase with one test for each lane."""

import re
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from goldens.base.errors import CaseError, GoldenError
from goldens.base.wording import advising
from goldens.harness.cases.classes import (
    CaseClass,
    LaneTest,
    command_advice,
    describe_class,
    info_of,
    register,
    require_own_file,
)
from goldens.harness.cases.declared import Declared, checks_of, parallel_checks_of
from goldens.harness.cases.marks import marked_skip, refuse_parametrize
from goldens.harness.cases.options import CASE_OPTIONS, ClassOptions, named_variants, reject_typos
from goldens.harness.cases.same_as import with_original
from goldens.harness.requirements import Attempt
from goldens.harness.session import Session, current_session, in_session, printing_timings
from goldens.harness.unittest_run import note_attempt
from goldens.judge.checked import ERROR, SKIPPED
from goldens.spec.case import HOOKS, Case
from goldens.store.paths import golden_path

if TYPE_CHECKING:
    from typing_extensions import Unpack

__unittest = True  # Keeps this file's frames out of unittest's tracebacks.


class GoldenCase(unittest.TestCase):
    """A test class that holds a model to its golden, with one test for each lane: a device and a precision.

    Example::

        class Net(goldens.GoldenCase, train=True):
            def model(self):
                return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))

            def inputs(self):
                return torch.randn(16, 8)

    `goldens record` writes its golden to data/goldens/. After that, unittest, pytest and `goldens check` all run
    test_cpu_fp64, test_cpu_fp32 and so on. A lane whose device is absent skips, and a missing golden fails. `setUp`,
    skip decorators and `mock.patch` work as on any TestCase, also while recording.

    Methods to define:
        model(): Build the module or function to test. It is called afresh for each run, with seeded randomness.
        inputs(): Return a tensor, a tuple of arguments, or a dict of keyword arguments.
        reference(): Optional. Build a plain model that gives the truth, for a kernel that cannot run in fp64.
        weight_map(weights): Optional. Turn the weights of the reference, or of `same_as`, into the model's.
        outputs(output, inputs): Optional. Choose what is compared.
        loss(output, inputs): Optional. Return the scalar to differentiate, in place of seeded upstream gradients.
        cast(key, dtype): Optional. Return the dtype that one input or weight takes in a lane.

    Class keywords, which subclasses inherit (except for `name`):
        name: The case's name, by default the class's. No two cases of a project may share one.
        variants: A list of values, or a dict from a name to a value. Each is a case with a golden of its own, and
            `self.variant` holds its value.
        backends: Back ends to hold to the same golden, such as `[goldens.export.OnnxRuntime()]`.
        invariants: Properties that need no golden, such as `[goldens.invariants.Causal()]`. Each is a test.
        parallel: Parallel runs to hold to the same golden, such as `[goldens.distributed.DDP()]`.
        same_as: Another GoldenCase, whose golden this one is held to. It has no golden of its own, and takes the
            other's inputs(), outputs(), loss(), cast() and options unless it has its own.
        train, weights, gradients, dtypes, devices and the rest: The options of `goldens.Case`.

    Raises:
        GoldenError: When the class is defined, if a keyword is unknown or not valid, if an option is written as an
            attribute, or if a method's name looks like a misspelling of one above.
    """

    variant: Any = None
    """With `variants=`, the value of the variant that is running."""

    _golden_options: ClassVar[dict[str, Any]] = {}
    _golden_needs: ClassVar[tuple[str, ...]] = ("model", "inputs")
    _golden_info: ClassVar[CaseClass]

    def __init__(self, methodName: str = "runTest") -> None:
        super().__init__(methodName)
        if test := lane_test_of(self):  # Set this early, so that setUp sees it.
            self.variant = test.variant

    def __init_subclass__(cls, **options: "Unpack[ClassOptions]") -> None:
        super().__init_subclass__()
        reject_typos(cls, options)
        cls._golden_options = with_original(cls, _inherit(cls), options)
        info = cls._golden_info = describe_class(cls, cls._golden_options.get("name", cls.__name__))
        if "_golden_base" in vars(cls):  # One of the library's own classes, which test modules import.
            return
        if missing := [f"{hook}()" for hook in cls._golden_needs if getattr(cls, hook, None) is None]:
            problem = info.incomplete = f"{cls.__name__} tests nothing: define {' and '.join(missing)}."
            _add_test(cls, "test_is_complete", lambda self: self.fail(problem))
        else:
            _add_cases(cls, info)

    def __call__(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        test = lane_test_of(self)
        if current_session() or test is None or not isinstance(result, unittest.TestResult):
            return super().__call__(result)
        session = Session(printing_timings)
        with in_session(session):
            ended = super().__call__(result)
        note_attempt(result, Attempt.of(test.check.lane.device, test.check.via, next(iter(session.results), None)))
        return ended

    def _golden_hooks(self) -> dict[str, Callable[..., Any]]:
        """The functions of the case. A base class that asks its users for other methods makes them from those."""
        return {hook: getattr(self, hook) for hook in HOOKS if hasattr(type(self), hook)}


def lane_test_of(instance: unittest.TestCase) -> LaneTest | None:
    """The check that a test runs, or None if it is an ordinary test."""
    info = info_of(type(instance))
    return info.tests.get(instance._testMethodName) if info else None


def has_model(cls: type) -> bool:
    """False for a case whose golden is data."""
    return issubclass(cls, GoldenCase) and "model" in cls._golden_needs


def _inherit(cls: type[GoldenCase]) -> dict[str, Any]:
    """Return the options of the class's bases, and hide their tests, since the class may have other lanes."""
    inherited: dict[str, Any] = {}
    for base in reversed(cls.__mro__[1:]):
        if issubclass(base, GoldenCase) and (info := info_of(base)):
            inherited |= {name: value for name, value in base._golden_options.items() if name != "name"}
            for test in info.tests.keys() - vars(cls).keys():
                setattr(cls, test, None)
            if info.incomplete:
                info.incomplete = None
                delattr(base, "test_is_complete")
    return inherited


def _add_cases(cls: type[GoldenCase], info: CaseClass) -> None:
    labels: dict[Path, str] = {}
    for label, variant in named_variants(info.name, cls._golden_options.get("variants")).items():
        instance = cls()
        instance.variant = variant
        declared = _declare(instance, label)
        if not declared.case.same_as and (rival := labels.setdefault(declared.path, label)) != label:
            raise CaseError(f"{info.name}: the variants {rival!a} and {label!a} would share one golden. Rename one.")
        tests = info.tests_by_case[declared.case.name] = []
        for index, check in enumerate(declared.checks):
            if check.label in [earlier.label for earlier in declared.checks[:index]]:
                raise CaseError(
                    f"{info.name}: two of its devices, back ends or parallel runs both give the test "
                    f"{check.label!r}. Remove one, or give it another name."
                )
            name = _unused_name(info, label, check.method_suffix)
            tests.append(LaneTest(name, declared, check, variant, generated=vars(cls).get(name) is None))
            info.tests[name] = tests[-1]
            _add_test(cls, name, _test_method(label, index, declared.path))
        info.cases.append(declared)
        register(cls, declared)


def _unused_name(info: CaseClass, label: str, suffix: str) -> str:
    """Variants such as "+1" and "-1" look alike in a method's name, so the later one is numbered."""
    prefix = re.sub(r"\W", "_", f"test_{label}_") if label else "test_"
    name, number = f"{prefix}{suffix}", 1
    while name in info.tests:
        number += 1
        name = f"{prefix}{number}_{suffix}"
    return name


def _declare(instance: GoldenCase, label: str, path: Path | None = None) -> Declared:
    """One variant's case, whose functions are the methods of `instance`."""
    cls, options = type(instance), instance._golden_options
    name = f"{cls._golden_info.name}.{label}" if label else cls._golden_info.name
    arguments: dict[str, Any] = {option: options[option] for option in CASE_OPTIONS if option in options}
    original = _original_of(instance, label)
    arguments |= {**instance._golden_hooks(), "name": name, "same_as": original and original.case}
    case = Case(**arguments)
    checks = checks_of(case, options.get("backends", []), options.get("invariants", []))
    checks += parallel_checks_of(case, options.get("parallel", []), cls)
    path = path or (original.path if original else golden_path(case.name, cls._golden_info.source))
    return Declared(case, path, checks)


def _original_of(instance: GoldenCase, label: str) -> Declared | None:
    """The case that `same_as=` names: its variant of the same name, or its only one."""
    other = instance._golden_options.get("same_as")
    if other is None:
        return None
    variants = named_variants(other._golden_info.name, other._golden_options.get("variants"))
    label = "" if "" in variants else label
    if label not in variants:
        raise CaseError(f"{type(instance).__name__}: {other.__name__} has no variant {label!r} to hold it to.")
    # A subclass lends the other case what its setUp made.
    twin = other()
    vars(twin).update(vars(instance) if isinstance(instance, other) else {}, variant=variants[label])
    return _declare(twin, label)


def _add_test(cls: type, name: str, test: Callable[[GoldenCase], None]) -> None:
    test.__name__, test.__qualname__ = name, f"{cls.__qualname__}.{name}"
    if vars(cls).get(name) is None:  # A test that the class writes itself wins.
        setattr(cls, name, test)


def _test_method(label: str, index: int, path: Path) -> Callable[[GoldenCase], None]:
    def test(self: GoldenCase, *mocks: object) -> None:  # A mock.patch on the class passes its mock to every test.
        __tracebackhide__ = True  # Keeps this frame out of pytest's tracebacks.
        cls, session = type(self), current_session() or Session(printing_timings)
        if reason := marked_skip(cls):
            self.skipTest(reason)
        try:
            # Declared afresh, so that the case's functions see what setUp put on this instance.
            declared = _declare(self, label, path)
            refuse_parametrize(cls)
            require_own_file(cls, declared)
        except GoldenError as error:
            raise self.failureException(str(error)) from None
        with advising(command_advice(cls)):
            checked = session.run(declared, declared.checks[index])
        if checked.status == SKIPPED:
            self.skipTest(checked.message)
        if checked.is_fault:
            cause = session.error.__cause__ if checked.status == ERROR and session.error else None
            raise self.failureException(checked.message) from cause

    return test
