"""Builds a case's model and inputs for one lane."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from goldens.base.errors import CaseError
from goldens.base.memory import one_collection
from goldens.capture import weights
from goldens.capture.building import Inputs, build_inputs, build_model
from goldens.capture.constant_inputs import refuses_gradient, with_fewest_constants
from goldens.capture.device_errors import device_errors
from goldens.capture.environment import differentiable_rnns, exact_arithmetic, isolated, reseed
from goldens.capture.invariants import restore_invariants
from goldens.capture.loose_tensors import naming_unmoved_tensors
from goldens.capture.reference import ReferenceLink
from goldens.capture.strides import with_strides
from goldens.capture.trees import flatten, map_tensors
from goldens.capture.user_code import CannotRun, attempt, user_code
from goldens.capture.weights import Jitter, is_inexact
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import DTYPES, FP64, Lane, require_device

T = TypeVar("T")
_CHEAP_TO_COPY = 4_000_000
"""In weights. A copy of many more would show in the time and memory of a check."""


@dataclass
class Subject:
    """A model that is ready to run in one lane."""

    case: Case
    lane: Lane
    module: nn.Module
    call: Callable[..., Any]
    inputs: tuple[Any, ...] | Mapping[str, Any]
    leaves: dict[str, Tensor]
    """The inputs that take a gradient, by name."""
    setup: dict[Key, Tensor | None]
    """Inputs and weights before the lane's cast, by key. A seeded weight is a meta tensor: only its shape counts.

    The others may share memory with the model, so read them before it runs.
    """
    ties: list[list[str]]
    link: ReferenceLink | None
    uncovered: set[str] = field(default_factory=set)
    """Random operations that the portable stream does not cover."""
    opaque: dict[Key, str] = field(default_factory=dict)
    constants: frozenset[str] = frozenset()
    """The floating inputs that take no gradient, because the model raises if they do."""


def with_subject(
    case: Case, lane: Lane, action: Callable[[Subject], T], *, reference: bool = False, jitter: Jitter | None = None
) -> T:
    """Build the case's model (or its reference), hand it to `action`, and put every global back.

    If the model raises in a way that another preparation may avoid, it is built again and `action` is called again.
    """
    require_device(lane.device)
    has_tables = has_weights = False
    differentiated: list[str] = []

    def run(cast_tables: bool, constants: frozenset[str]) -> T:
        nonlocal has_tables, has_weights, differentiated
        with device_errors(case, lane), _prepared(case, lane, reference, jitter, cast_tables, constants) as subject:
            has_tables = any(t.is_floating_point() for t in weights.buffers_of(subject.module, False).values())
            has_weights = any(weight.requires_grad for weight in subject.module.parameters())
            differentiated = list(subject.leaves)
            with naming_unmoved_tensors(subject.module, subject.call, lane.device_type):
                return action(subject)

    def attempted(cast_tables: bool) -> T | CannotRun:
        def with_constants(names: frozenset[str]) -> T | CannotRun:
            return attempt(case, partial(run, cast_tables, names))

        outcome = with_constants(frozenset())
        if isinstance(outcome, CannotRun) and refuses_gradient(outcome):
            return with_fewest_constants(with_constants, differentiated, has_weights, outcome)
        return outcome

    # Non-persistent buffers, such as rotary tables, keep their dtype. If the run then raises, cast them too.
    with nullcontext() if case.loop else one_collection():  # A loop may leave tensors in cycles at every step.
        outcome = attempted(cast_tables=False)
        if isinstance(outcome, CannotRun) and has_tables and lane.weight_dtype.itemsize == 2:
            outcome = attempted(cast_tables=True)
    if isinstance(outcome, CannotRun):
        raise outcome.error
    return outcome


@contextmanager
def _prepared(
    case: Case, lane: Lane, reference: bool, jitter: Jitter | None, cast_tables: bool, constants: frozenset[str]
) -> Iterator[Subject]:
    with isolated(lane.device), ExitStack() as stack:
        builder = _Builder(case, lane, jitter, stack)
        inputs, setup = builder.inputs()
        module, call = builder.model("reference" if case.reference else "model", inputs, case.weights == "seeded")
        setup |= builder.set_weights(module)
        ties, link = weights.ties_of(module), None
        if case.reference and not reference:
            source = module
            module, call = builder.model("model", inputs, to_be_seeded=False)
            link = ReferenceLink(case, source, module)
        builder.cast(module, cast_tables)
        with user_code(case, f"moving the model to {lane.device}"):
            module.to(lane.device)
            module.train(case.train)
        stack.enter_context(exact_arithmetic())  # Again, since model() or what it imports may have turned TF32 on.
        if case.gradients != "none":
            stack.enter_context(differentiable_rnns(module))
        inputs, leaves = builder.place(inputs, constants)
        reseed(case.seed, "run", lane.device)
        yield Subject(
            case, lane, module, call, inputs, leaves, setup, ties, link, builder.uncovered, builder.opaque, constants
        )


class _Builder:
    def __init__(self, case: Case, lane: Lane, jitter: Jitter | None, stack: ExitStack) -> None:
        self.case, self.lane, self.jitter, self.stack = case, lane, jitter, stack
        self.wide = lane.precision == FP64
        self.uncovered: set[str] = set()
        self.opaque: dict[Key, str] = {}

    def inputs(self) -> tuple[Inputs, dict[Key, Tensor | None]]:
        inputs, self.uncovered = build_inputs(self.case, self.lane)
        found, opaque = flatten(inputs)
        self.opaque = {Key(Kind.INPUT, name): kind for name, kind in opaque.items()}
        return inputs, {Key(Kind.INPUT, name): tensor for name, tensor in found.items()}

    def model(self, hook: str, inputs: Inputs, to_be_seeded: bool) -> tuple[nn.Module, Callable[..., Any]]:
        built = build_model(self.case, self.lane, hook, inputs, to_be_seeded)
        self.uncovered |= built.uncovered
        # Kept weights are held for the whole run anyway, and a cached model needs them again in its next lane.
        disposable = built.overwritten if self.case.weights == "seeded" else set()
        self.stack.enter_context(weights.borrowed(built.module, disposable))
        return built.module, built.call

    def _precise(self, tensor: Tensor) -> torch.dtype:
        """The dtype of a value before the lane's cast."""
        if tensor.is_complex():
            return torch.complex128 if self.wide else tensor.dtype
        if tensor.dtype in DTYPES.values():
            return torch.float64 if self.wide else torch.float32
        return tensor.dtype

    def set_weights(self, module: nn.Module) -> dict[Key, Tensor | None]:
        seeded = weights.seeded_tensors(module) if self.case.weights == "seeded" else {}
        for name, tensor in seeded.items():
            tensor.data = torch.empty_like(tensor, dtype=self._precise(tensor))
            weights.seed_tensor(tensor, self.case.seed_name(name), self.case.seed)
        if seeded and self.case.rules.derives_state:
            restore_invariants(module, self.case.seed)
        setup: dict[Key, Tensor | None] = {}
        parameters = weights.parameters_of(module)
        # Running statistics are loaded with the weights; other buffers are the model's own arithmetic.
        kept = {} if seeded else weights.seeded_tensors(module)
        # The run gets a copy of the weights, so that a model that the user holds stays as it was.
        writes = self.case.train or any(getattr(child, "max_norm", None) is not None for child in module.modules())
        protect = writes or sum(tensor.numel() for tensor in kept.values()) <= _CHEAP_TO_COPY
        for name, tensor in (parameters | kept).items():
            key, values = Key(Kind.WEIGHT, name), tensor.data
            if name in seeded:
                setup[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            else:
                setup[key], values = values, values.clone() if protect else values
            tensor.data = self._jittered(values, name, owned=name in seeded or protect)
        return setup

    def _jittered(self, tensor: Tensor, name: str, owned: bool = False) -> Tensor:
        """`owned` says that nobody else holds the tensor, so it may be changed in place."""
        precise = tensor.to(self._precise(tensor))
        if self.jitter is None or precise.element_size() <= 2:
            return precise
        return self.jitter.applied(precise, name, in_place=owned or precise is not tensor)

    def _lane_dtype(self, key: str, tensor: Tensor, round_it: bool = True) -> torch.dtype:
        if self.wide or tensor.dtype not in DTYPES.values():
            return self._precise(tensor)
        dtype = self.lane.weight_dtype if round_it else tensor.dtype
        if self.case.cast:
            with user_code(self.case, "cast()"):
                dtype = self.case.cast(key, dtype)
            if not isinstance(dtype, torch.dtype):
                raise CaseError(f"{self.case.name}: cast() returned {dtype!r} for {key!r}. Return a torch.dtype.")
        return dtype

    def cast(self, module: nn.Module, cast_tables: bool) -> None:
        for kind, tensors, round_them in (
            (Kind.WEIGHT, weights.parameters_of(module), True),
            (Kind.BUFFER, weights.buffers_of(module), True),
            (Kind.BUFFER, weights.buffers_of(module, persistent=False), cast_tables),
        ):
            for name, tensor in tensors.items():
                tensor.data = tensor.data.to(self._lane_dtype(Key(kind, name), tensor, round_them))

    def place(self, inputs: Inputs, constants: frozenset[str]) -> tuple[Any, dict[str, Tensor]]:
        placed: dict[int, Tensor] = {}  # One tensor passed twice stays one tensor, as in self-attention.
        leaves: dict[str, Tensor] = {}

        def convert(name: str, tensor: Tensor) -> Tensor:
            if id(tensor) not in placed:
                key = Key(Kind.INPUT, name)
                values = self._jittered(tensor.detach(), key).to(self.lane.device, self._lane_dtype(key, tensor))
                placed[id(tensor)] = with_strides(values, tensor)
                if self.case.gradients == "all" and is_inexact(tensor) and name not in constants:
                    leaves[name] = placed[id(tensor)].requires_grad_()
            return placed[id(tensor)]

        return map_tensors(convert, inputs), leaves
