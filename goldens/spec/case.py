"""What is tested."""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, NoReturn

import torch

from goldens.base.errors import CaseError
from goldens.spec import renames
from goldens.spec.lanes import DTYPES, Lane, Precision, device_name, precision_of
from goldens.spec.options import RecordedOptions
from goldens.spec.rules import Rules

ALLOWANCES = ("nan", "overflow", "zeros")
HOOKS = ("model", "inputs", "reference", "weight_map", "outputs", "loss", "cast")

_NOT_FOR_LOOPS = {
    **dict.fromkeys(("reference", "weight_map"), "To hold one loop to another, use same_as=."),
    **dict.fromkeys(("outputs", "loss"), "The loop computes its own loss, and yields what it wants compared."),
    "autocast": "Its half-precision lanes always use autocast. If the loop turns that on, declare own_autocast=True.",
    **dict.fromkeys(("compile", "timing"), "A loop is run eagerly, and is not timed."),
}


def _no_inputs() -> tuple[()]:
    return ()


@dataclass(frozen=True)
class Case:
    """A model, its inputs and how to run them, for `record` and `check`. A GoldenCase builds one from its methods.

    Args:
        name: The case's name in reports.
        model: Builds the model on the CPU, in fp32. It returns a module or a function, and every run calls it again.
        inputs: Builds a tensor, a tuple of arguments or a dict of keyword arguments.
        train: Run in training mode, and record the buffers too.
        weights: "auto" keeps the weights that `model` loaded, and its frozen tables, and fills each other one from its
            name. "seeded" fills them all, and "keep" none.
        reference: Builds a plain model that gives the truth and the tolerances.
        weight_map: Makes the model's weights, by name, from those of the reference or of `same_as`.
        outputs: Given the output and the inputs, returns what to record in place of the output.
        loss: Given the output and the inputs, returns the scalar that the backward pass starts from.
        cast: Given a tensor's key and the lane's dtype, returns the dtype that the tensor should have.
        gradients: "all", "parameters" (not the inputs) or "none".
        dtypes: The lanes' dtypes. By default all four, less those that the model cannot run in.
        devices: The lanes' devices.
        autocast: Add fp16 and bf16 lanes that keep fp32 weights and run under `torch.autocast`.
        compile: A mode of `torch.compile`, for compiled checks and timings.
        timing: For each lane that is timed, such as "cpu fp32", a limit on the ratio of times or None.
        widen: Factors on the tolerances of the tensors that match each pattern.
        allow: Any of "nan", "overflow" and "zeros", which recording otherwise refuses.
        budget: How many bytes of tensors to store whole. The rest are sketched. None stores all of them whole.
        seed: Picks other weights, inputs and dropout masks.
        stepwise: Judge half-precision lanes segment by segment, as well as end to end.
        renamed: Old names of modules or parameters, each with its new name. The model keeps its seeded weights, and
            so its golden. `*` stands for one part of a name, as in {"blocks.*.fc1": "blocks.*.up"}.
        same_as: Another case, whose golden this one is held to. It is never recorded itself.
        loop: In place of `inputs`, a function `(model)` or `(model, lane)` that trains the model. See `TrainingCase`.
        own_autocast: The loop turns autocast on by itself in the half-precision lanes.

    Raises:
        GoldenError: An argument is not valid.

    Example:
        >>> case = goldens.Case("Net", model=lambda: nn.Linear(8, 4), inputs=lambda: torch.randn(16, 8))
        >>> goldens.record(case, "net.h5").status
        'new'
    """

    name: str
    model: Callable[[], Callable[..., Any]]
    inputs: Callable[[], Any] = _no_inputs
    train: bool = False
    weights: str = "auto"
    reference: Callable[[], Callable[..., Any]] | None = None
    _: KW_ONLY
    weight_map: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]] | None = None
    outputs: Callable[[Any, Any], Any] | None = None
    loss: Callable[[Any, Any], torch.Tensor] | None = None
    cast: Callable[[str, torch.dtype], torch.dtype] | None = None
    gradients: str = "all"
    dtypes: Collection[torch.dtype] | None = None
    devices: Collection[str] = ("cpu", "cuda")
    autocast: bool = False
    compile: str | None = None
    timing: Mapping[str, float | None] = field(default_factory=dict)
    widen: Mapping[str, float] = field(default_factory=dict)
    allow: Collection[str] = ()
    budget: int | None = 256_000
    seed: int = 0
    stepwise: bool = True
    renamed: Mapping[str, str] = field(default_factory=dict)
    same_as: "Case | None" = None
    loop: Callable[..., Any] | None = None
    own_autocast: bool = False

    rules = Rules()  # It is not an argument. A golden decides it, through `under`.
    adapt = None  # Nor are these. See RecordedCase.
    float_model: ClassVar[Any] = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise CaseError(f"A case's name must be some text, not {self.name!r}.")
        self._check_hooks()
        self._check_loop()
        self._check_run_options()
        self._check_lanes()
        self._check_timing()
        self._check_same_as()

    @property
    def precisions(self) -> tuple[Precision, ...]:
        plain = set(DTYPES) if self.dtypes is None else set(map(precision_of, self.dtypes))
        return tuple(each for each in Precision if each in plain or (self.autocast and each.autocast))

    @property
    def lanes(self) -> list[Lane]:
        return [Lane(device, precision) for device in self.devices for precision in self.precisions]

    @property
    def home_device(self) -> str:
        """Where the model is recorded: on the CPU, unless it does not run there."""
        return "cpu" if "cpu" in self.devices else next(iter(self.devices))

    @property
    def truth_device(self) -> str:
        """Where the truth is computed. A reference always runs on the CPU."""
        return "cpu" if self.reference else self.home_device

    @property
    def source_of_truth(self) -> "Case":
        """The case whose own model gives this one's truth: itself, or one of its reference."""
        if self.reference is None:
            return self
        return replace(
            self, model=self.reference, reference=None, weight_map=None, devices=["cpu"], timing={}, stepwise=False
        )

    @property
    def no_fp64(self) -> str | None:
        """The reason that the model gives for having no fp64 run, in an attribute of this name."""
        return getattr(self.model, "no_fp64", None)

    @property
    def seeds(self) -> str:
        """`weights`, as it applies. Before version 3 of the rules, the default seeded every weight."""
        if self.float_model and self.weights == "auto":  # Both must stay as they were when one was quantised.
            return "keep"
        return "seeded" if self.weights == "auto" and not self.rules.as_written else self.weights

    @property
    def stored_options(self) -> RecordedOptions:
        return RecordedOptions(
            train=self.train,
            weights=self.seeds,
            gradients=self.gradients,
            seed=self.seed,
            widen={pattern: float(factor) for pattern, factor in self.widen.items()},
            allow=sorted(self.allow),
            budget=self.budget,
            reference=self.reference is not None,
            stepwise=self.stepwise,
            loop=self.loop is not None,
            own_autocast=self.own_autocast,
        )

    @property
    def recorded_as(self) -> "Case":
        """The case whose golden this one is held to: itself, unless it has `same_as`."""
        return self.same_as or self

    def under(self, rules: Rules) -> "RecordedCase":
        """This case, to be run by other rules."""
        arguments: dict[str, Any] = {**vars(self), "rules": rules}
        if (other := self.reference or self.float_model) and not self.same_as:
            if rules.quantised and (self.weight_map or (self.timing and not self.compile)):
                raise CaseError(
                    f"{self.name}: the model is quantised, so its reference only shows what each layer loses. "
                    "Remove weight_map() and timing=."
                )
            arguments["reference"], arguments["float_model"] = (None, other) if rules.quantised else (other, None)
        return RecordedCase(**arguments)

    def seed_name(self, name: str) -> str:
        """The name that a weight or a buffer is seeded by. It is the one that it had before any rename."""
        return renames.new_name(self.rules.seed_names, name)

    def lists(self, precision: Precision) -> bool:
        """Whether `dtypes` names this precision, so that the model must run in it."""
        return self.dtypes is not None and precision in self.precisions

    def _reject(self, option: str, wanted: str) -> NoReturn:
        raise CaseError(f"{self.name}: {option}={getattr(self, option)!r} is not valid. It must be {wanted}.")

    def _check_hooks(self) -> None:
        for hook in HOOKS:
            value = getattr(self, hook)
            optional = hook not in ("model", "inputs")
            if isinstance(value, torch.nn.Module) or not (callable(value) or (optional and value is None)):
                raise CaseError(
                    f"{self.name}: {hook} must be a function, not a {type(value).__name__}. "
                    f"Each run calls it afresh: write a method in a GoldenCase, or {hook}=lambda: ... in a Case."
                )
        if self.weight_map and not self.reference and self.same_as is None:
            raise CaseError(
                f"{self.name}: weight_map maps another model's weights, so the case needs a reference or same_as=."
            )

    def _check_loop(self) -> None:
        if isinstance(self.same_as, Case) and (self.loop is None) != (self.same_as.loop is None):
            raise CaseError(f"{self.name}: same_as= holds a training loop to a loop, and a model to a model.")
        if self.loop is None:
            if self.inputs is _no_inputs:
                raise CaseError(f"{self.name}: give the case inputs=, or loop= to check a training loop.")
            if self.own_autocast:
                raise CaseError(f"{self.name}: own_autocast is for a training loop. Did you mean autocast=True?")
            return
        if not callable(self.loop):
            self._reject("loop", "a function that trains the model that it is given")
        unused = {name: advice for name, advice in _NOT_FOR_LOOPS.items() if getattr(self, name)}
        unused |= {"inputs": "The loop makes its own batches."} if self.inputs is not _no_inputs else {}
        unused |= {"gradients": "Freeze weights in model() or loop()."} if self.gradients != "all" else {}
        for name, advice in unused.items():
            raise CaseError(f"{self.name}: a training case has no use for {name}. {advice}")
        object.__setattr__(self, "train", True)

    def _check_run_options(self) -> None:
        for flag in ("train", "autocast", "stepwise", "own_autocast"):
            if not isinstance(getattr(self, flag), bool):
                self._reject(flag, "True or False")
        for option, choices in (("weights", ("auto", "seeded", "keep")), ("gradients", ("all", "parameters", "none"))):
            if getattr(self, option) not in choices:
                self._reject(option, " or ".join(map(repr, choices)))
        if not _is_collection(self.allow) or any(word not in ALLOWANCES for word in self.allow):
            self._reject("allow", f"a list of some of {', '.join(map(repr, ALLOWANCES))}")
        if self.budget is not None and (type(self.budget) is not int or self.budget < 0):
            self._reject("budget", "a number of bytes, or None to store every tensor whole")
        if type(self.seed) is not int:
            self._reject("seed", "an integer")
        if not isinstance(self.widen, Mapping) or not all(
            isinstance(pattern, str) and _is_finite(factor) and factor >= 1 for pattern, factor in self.widen.items()
        ):
            self._reject("widen", "a dict from tensor to a factor of at least 1, such as {'grad head.weight': 2}")
        if self.compile is not None and not isinstance(self.compile, str):
            self._reject("compile", "a mode of torch.compile, such as 'default' or 'max-autotune'")
        if not renames.is_valid(self.renamed):
            self._reject("renamed", "a dict from old name to new, such as {'fc1': 'up'}, with as many * on each side")

    def _check_same_as(self) -> None:
        if self.same_as is None:
            return
        if not isinstance(self.same_as, Case):
            self._reject("same_as", "another Case")
        if self.same_as.same_as:
            raise CaseError(
                f"{self.name}: {self.same_as.name} has no golden of its own. Use same_as={self.same_as.same_as.name}."
            )
        if self.timing:
            raise CaseError(f"{self.name}: a case with same_as= has no file to store timings in. Remove timing=.")
        if self.renamed:
            raise CaseError(f"{self.name}: with same_as=, give the new names in weight_map() and not in renamed=.")

    def _check_lanes(self) -> None:
        if self.dtypes is not None and not (
            _is_collection(self.dtypes) and self.dtypes and all(dtype in DTYPES.values() for dtype in self.dtypes)
        ):
            self._reject("dtypes", f"a list of some of {', '.join(map(str, DTYPES.values()))}")
        if not _is_collection(self.devices) or not self.devices or not all(isinstance(d, str) for d in self.devices):
            self._reject("devices", "a list of names, such as ['cpu', 'cuda']")
        for device in self.devices:
            device_name(device)

    def _check_timing(self) -> None:
        lanes = [str(lane) for lane in self.lanes]
        if not isinstance(self.timing, Mapping) or not all(
            lane in lanes and (limit is None or (_is_finite(limit) and limit > 0))
            for lane, limit in self.timing.items()
        ):
            self._reject("timing", f"a dict from lane ({', '.join(lanes)}) to a limit above 0 or None")
        if self.timing and not (self.reference or self.compile):
            raise CaseError(
                f"{self.name}: timing needs something to be timed against. Give the case a reference or compile=, "
                "or time it against a git revision with `goldens bench --against REV`."
            )


@dataclass(frozen=True, kw_only=True)
class RecordedCase(Case):
    """A case with the rules that its golden was recorded by."""

    rules: Rules = field(default_factory=Rules)
    adapt: Callable[[Any], Any] | None = None  # type: ignore[assignment]
    """Changes each subject that is built, so that a model whose structure has changed can be held to the golden."""
    float_model: Callable[[], Callable[..., Any]] | None = None  # type: ignore[misc]
    """What a quantised model was given as its reference. That is no truth for it, since quantising is no rounding."""


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _is_collection(value: object) -> bool:
    return isinstance(value, list | tuple | set | frozenset)


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
