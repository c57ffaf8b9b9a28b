"""What is tested."""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import Any, NoReturn

import torch

from goldens.base.errors import CaseError
from goldens.spec.lanes import DTYPES, Lane, Precision, device_name, precision_of
from goldens.spec.options import LATEST_SEEDING, RecordedOptions

ALLOWANCES = ("nan", "overflow", "zeros")
_NO_NAMES: Mapping[str, str] = MappingProxyType({})
HOOKS = ("model", "inputs", "reference", "weight_map", "outputs", "loss", "cast")


@dataclass(frozen=True)
class Case:
    """A model, its inputs and how to run them. docs/cases.md describes each option."""

    name: str
    model: Callable[[], Callable[..., Any]]
    inputs: Callable[[], Any]
    train: bool = False
    weights: str = "seeded"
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

    # These two are not arguments. A golden decides them, through `RecordedCase`.
    seeding = LATEST_SEEDING
    seed_names = _NO_NAMES

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise CaseError(f"A case's name must be some text, not {self.name!r}.")
        self._check_hooks()
        self._check_run_options()
        self._check_lanes()
        self._check_timing()

    @property
    def precisions(self) -> tuple[Precision, ...]:
        plain = set(DTYPES) if self.dtypes is None else set(map(precision_of, self.dtypes))
        return tuple(each for each in Precision if each in plain or (self.autocast and each.autocast))

    @property
    def lanes(self) -> list[Lane]:
        return [Lane(device, precision) for device in self.devices for precision in self.precisions]

    @property
    def no_fp64(self) -> str | None:
        """The reason that the model gives for having no fp64 run, in an attribute of this name."""
        return getattr(self.model, "no_fp64", None)

    @property
    def stored_options(self) -> RecordedOptions:
        return RecordedOptions(
            train=self.train,
            weights=self.weights,
            gradients=self.gradients,
            seed=self.seed,
            widen={pattern: float(factor) for pattern, factor in self.widen.items()},
            allow=sorted(self.allow),
            budget=self.budget,
            reference=self.reference is not None,
        )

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
        if self.weight_map and not self.reference:
            raise CaseError(f"{self.name}: weight_map maps the reference's weights, so the case needs a reference.")

    def _check_run_options(self) -> None:
        for flag in ("train", "autocast"):
            if not isinstance(getattr(self, flag), bool):
                self._reject(flag, "True or False")
        for option, choices in (("weights", ("seeded", "keep")), ("gradients", ("all", "parameters", "none"))):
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


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _is_collection(value: object) -> bool:
    return isinstance(value, list | tuple | set | frozenset)


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
