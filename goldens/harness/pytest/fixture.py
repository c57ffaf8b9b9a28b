"""What the `check_golden` fixture gives a test."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from goldens.base.errors import CaseError, GoldenError
from goldens.base.wording import Advice, advising
from goldens.harness.cases.declared import Check, Declared, checks_of
from goldens.harness.cases.options import CASE_OPTIONS, CaseOptions
from goldens.harness.session import RecordingSession, Session
from goldens.invariants.invariant import Invariant
from goldens.judge.checked import SKIPPED, Checked
from goldens.report.causes import fault_lines
from goldens.run.executors.deployed import Backend
from goldens.spec.case import HOOKS, Case, suggestion
from goldens.spec.lanes import Lane
from goldens.store.paths import function_golden_path

if TYPE_CHECKING:
    from typing_extensions import Unpack

_CLASS_ONLY = {
    "variants": "Use pytest.mark.parametrize.",
    "parallel": "Other processes import it: use a GoldenCase.",
    "same_as": "It names a class that has a golden: make both cases GoldenCase classes.",
}


class FixtureOptions(CaseOptions, total=False):
    reference: Callable[[], Callable[..., Any]] | None
    weight_map: Callable[..., Any] | None
    outputs: Callable[[Any, Any], Any] | None
    loss: Callable[[Any, Any], Any] | None
    cast: Callable[..., Any] | None
    loop: Callable[..., Any] | None


class CheckGolden:
    """One test's `check_golden`. It keeps the results of its calls."""

    def __init__(
        self, test_id: str, file: Path, session: Session, advice: Advice, is_chosen: Callable[[Lane], bool]
    ) -> None:
        self._test_id, self._file, self._session, self._advice = test_id, file, session, advice
        self._is_chosen = is_chosen
        self._names: list[str] = []
        self.results: list[tuple[Check, Checked]] = []

    def __call__(
        self,
        model: Callable[[], Callable[..., Any]],
        inputs: Callable[[], Any] | None = None,
        *,
        backends: Sequence[Backend] = (),
        invariants: Sequence[Invariant] = (),
        **options: "Unpack[FixtureOptions]",
    ) -> None:
        """Check a model against this test's golden in every lane that this machine has, or record the golden.

        Args:
            model: A function that builds the module or function to test.
            inputs: A function that returns a tensor, a tuple of arguments, or a dict of keyword arguments. Give
                `loop=` in its place to check a training loop.
            backends: Back ends to hold to the same golden, such as `[goldens.export.OnnxRuntime()]`.
            invariants: Properties that need no golden, such as `[goldens.invariants.Causal()]`.
            **options: The other arguments of `goldens.Case`. `name` tells apart several goldens of one test, which
                are otherwise numbered.

        Raises:
            AssertionError: A lane failed, or could not run. Lanes that fail alike are reported once.

        Example:
            >>> def test_net(check_golden):
            ...     check_golden(model=lambda: nn.Linear(8, 4), inputs=lambda: torch.randn(16, 8), train=True)
        """
        __tracebackhide__ = True
        try:
            case = self._case(model, inputs, dict(options))
            declared = Declared(
                case, function_golden_path(case.name, self._file), checks_of(case, backends, invariants)
            )
        except GoldenError as error:
            raise AssertionError(str(error)) from None
        checks = [check for check in declared.checks if self._is_chosen(check.lane)]
        with advising(self._advice):
            # One recording serves every lane.
            run = checks[:1] if isinstance(self._session, RecordingSession) else checks
            ended = [self._session.run(declared, check) for check in run]
        self.results += zip(run, ended, strict=True)
        if faults := fault_lines(ended):
            raise AssertionError("\n".join(faults).lstrip("\n"))

    def skip_reason(self) -> str | None:
        """Why the test compared nothing, if it called this and no lane ran. One call does not end the test for it."""
        if not self._names or any(checked.status != SKIPPED for _, checked in self.results):
            return None
        return self.results[0][1].message if self.results else "no lane matches --goldens-device and --goldens-dtype"

    def _case(self, model: Any, inputs: Any, options: dict[str, Any]) -> Case:
        known = [*CASE_OPTIONS, *HOOKS, "loop"]
        for option in options.keys() - known:
            hint = f" {_CLASS_ONLY[option]}" if option in _CLASS_ONLY else suggestion(option, known)
            raise CaseError(f"check_golden has no argument {option!r}.{hint}")
        label = options.pop("name", None) or (len(self._names) + 1 if self._names else None)
        name = f"{self._test_id}::{label}" if label else self._test_id
        if name in self._names:
            raise CaseError(f"{self._test_id} has two goldens named {label!r}. Give each a name= of its own.")
        self._names.append(name)
        return Case(name, model, **options if inputs is None else options | {"inputs": inputs})
