"""Builds a case's model and inputs for one lane."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from unittest import SkipTest

import torch
from torch import Tensor, nn

from goldens.base.errors import Refused
from goldens.base.memory import one_collection
from goldens.base.progress import one_run
from goldens.numerics.tensors import is_inexact
from goldens.run.device_errors import BrokenDevice, device_errors
from goldens.run.lean import sizes
from goldens.run.lean.lazy_weight import NotLean
from goldens.run.randomness import deferred_draws
from goldens.run.state.environment import differentiable_rnns, exact_arithmetic, isolated, reseed
from goldens.run.state.guard import Snapshot, guarded
from goldens.run.subject import weights
from goldens.run.subject.constant_inputs import refuses_gradient, with_fewest_constants
from goldens.run.subject.functions import roots_of
from goldens.run.subject.inputs import Inputs, converted_inputs
from goldens.run.subject.lane_dtypes import Tables, cast_model, lane_dtype, wide_tables
from goldens.run.subject.loose_tensors import closure_tensors, naming_unmoved_tensors
from goldens.run.subject.origins import Kept, Origin, origin_of, stays_its_own
from goldens.run.subject.placement import is_placed
from goldens.run.subject.reference import Link, StaysItsOwn
from goldens.run.subject.user_objects import BuiltModel, build_inputs, build_model
from goldens.run.subject.weight_setter import WeightSetter
from goldens.run.subject.weights import Jitter
from goldens.run.trees import flatten
from goldens.run.user_code import CannotRun, OutOfMemory, attempt, user_code
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane, require_device

T = TypeVar("T")


@dataclass
class Subject:
    """A model that is ready to run in one lane."""

    case: Case
    lane: Lane
    module: nn.Module
    call: Callable[..., Any]
    inputs: Inputs
    leaves: dict[str, Tensor]
    """The inputs that take a gradient, by name."""
    setup: dict[Key, Tensor | None]
    """Inputs and weights before the lane's cast, by key. A seeded weight is a meta tensor: only its shape counts.

    The others may share memory with the model, so read them before it runs.
    """
    ties: list[list[str]]
    link: Link | None
    uncovered: set[str] = field(default_factory=set)
    """Random operations that the portable stream does not cover."""
    opaque: dict[Key, str] = field(default_factory=dict)
    constants: frozenset[str] = frozenset()
    """The floating inputs that take no gradient, because the model raises if they do."""
    kept: dict[str, Kept] = field(default_factory=dict)
    """Why each weight that was not seeded was kept, where the case leaves that open."""
    held: list[str] = field(default_factory=list)
    """The seeded weights that existed before model() was called, where the case leaves seeding open."""
    in_eval: list[str] = field(default_factory=list)
    """The parts that stay in eval mode in a model that trains."""
    wide_tables: list[str] = field(default_factory=list)
    """The non-persistent buffers that are still wide, and that `model.half()` would round."""
    is_lazy: bool = False
    """Whether its large weights are `LazyWeight`s, which only an fp64 run may compute with."""
    packed: list[str] = field(default_factory=list)
    """The weights that model() made of a tensor subclass with its own kernels, as quantised ones are."""

    name_outputs: Callable[[dict[str, Tensor | None]], dict[str, Tensor | None]] = dict
    """Gives the outputs the names that they were recorded under."""

    @property
    def differentiable(self) -> dict[Key, Tensor]:
        """The weights and inputs that take a gradient, by that gradient's key."""
        parameters = weights.parameters_of(self.module).items()
        found = {Key(Kind.GRAD, name): weight for name, weight in parameters if weight.requires_grad}
        return found | {Key(Kind.INPUT_GRAD, name): leaf for name, leaf in self.leaves.items()}

    @property
    def seeded(self) -> list[str]:
        """The names of the weights that were seeded."""
        on_meta = (key for key, tensor in self.setup.items() if tensor is not None and tensor.is_meta)
        return [key.name for key in on_meta if key.kind == Kind.WEIGHT and key.name not in self.kept]


def with_subject(
    case: Case,
    lane: Lane,
    action: Callable[[Subject], T],
    *,
    reference: bool = False,
    jitter: Jitter | None = None,
    lazy: bool = False,
) -> T:
    """Build the case's model (or its reference), hand it to `action`, and put every global back.

    If the model raises in a way that another preparation may avoid, it is built again and `action` is called again.
    With `lazy`, a large model's large weights take no memory. That suits an action that runs it in fp64, or not at all.
    """
    require_device(lane.device)
    values_if_plain = 0

    def noting_size(subject: Subject) -> T:
        nonlocal values_if_plain
        values_if_plain = sizes.values_held(case, subject.module) if subject.is_lazy else 0
        return action(case.adapt(subject) if case.adapt else subject)

    build = partial(_prepared, case, lane, reference, jitter)
    try:
        return _with_fitting_subject(case, lane, noting_size, partial(build, lazy))
    except (NotLean, Exception) as error:
        if not values_if_plain or isinstance(error, (OutOfMemory, BrokenDevice, Refused, SkipTest)):
            raise
        if no_room := sizes.why_no_room(values_if_plain, torch.float64):
            if not isinstance(error, NotLean):
                raise
            raise OutOfMemory(
                f"{case.name}: the model needs plain weights for its fp64 run, since {error}. But {no_room}. "
                "Change that, test fewer layers, or use a larger machine."
            ) from None
    return _with_fitting_subject(case, lane, noting_size, partial(build, False))


def _with_fitting_subject(
    case: Case,
    lane: Lane,
    action: Callable[[Subject], T],
    prepared: Callable[[Tables, frozenset[str]], AbstractContextManager[Subject]],
) -> T:
    """Try other tables and constants, until the model runs."""
    has_tables = has_weights = False
    differentiated: list[str] = []

    def run(cast_tables: Tables, constants: frozenset[str]) -> T:
        nonlocal has_tables, has_weights, differentiated
        with one_run(str(lane)), device_errors(case, lane), prepared(cast_tables, constants) as subject:
            has_tables = any(t.is_floating_point() for t in weights.buffers_of(subject.module, False).values())
            has_weights = any(weight.requires_grad for weight in subject.module.parameters())
            differentiated = list(subject.leaves)
            with naming_unmoved_tensors(subject.module, subject.call, lane.device_type):
                return action(subject)

    def attempted(cast_tables: Tables) -> T | CannotRun:
        def with_constants(names: frozenset[str]) -> T | CannotRun:
            return attempt(case, partial(run, cast_tables, names))

        outcome = with_constants(frozenset())
        if isinstance(outcome, CannotRun) and refuses_gradient(outcome):
            return with_fewest_constants(with_constants, differentiated, has_weights, outcome)
        return outcome

    # Non-persistent buffers, such as rotary tables, keep their dtype. If the run then raises, cast them too.
    try:
        with nullcontext() if case.loop else one_collection():  # A loop may leave tensors in cycles at every step.
            outcome = attempted(Tables.NONE)
            masks_first = case.rules.as_written or lane.device_type != "cpu"
            for tables in (Tables.MASKS, Tables.ALL) if masks_first else (Tables.ALL,):
                if isinstance(outcome, CannotRun) and has_tables and lane.weight_dtype.itemsize == 2:
                    outcome = attempted(tables)
    finally:
        deferred_draws.settle_all_but()
    if isinstance(outcome, CannotRun):
        raise outcome.error
    return outcome


@contextmanager
def _prepared(
    case: Case,
    lane: Lane,
    reference: bool,
    jitter: Jitter | None,
    lazy: bool,
    cast_tables: Tables,
    constants: frozenset[str],
) -> Iterator[Subject]:
    with isolated(lane.device), ExitStack() as stack:
        builder = _Builder(case, lane, jitter, stack)
        inputs, setup = builder.inputs()
        built = source = builder.model("reference" if case.reference else "model", inputs, case.seeds != "keep")
        is_linked = case.reference is not None and not reference
        # Seeding and casting give the tensors new memory, which has no origin.
        own = _own_tensors(source) if is_linked and case.rules.as_written else None
        held = [name for name, t in source.seeded.items() if case.seeds == "auto" and Origin.UNKNOWN in origin_of(t)]
        setup |= builder.weights.set_weights(source)
        link, ties = None, weights.ties_of(source.module)
        if is_linked:
            built = builder.model("model", inputs, to_be_seeded=False)
            link = builder.weights.link(source, built, own)
        module, is_lazy = built.module, builder.weights.settle(built, setup, lazy)
        cast_model(case, lane, module, cast_tables)
        tables = wide_tables(case, lane, module) if case.rules.as_written else []
        with user_code(case, f"moving the model to {lane.device}"):
            if not (case.rules.knows_checkpoints and is_placed(module)):
                module.to(lane.device)
            in_eval = _set_mode(module, case)
        builder.shield()
        stack.enter_context(exact_arithmetic())  # Again, since model() or what it imports may have turned TF32 on.
        if case.gradients != "none":
            stack.enter_context(differentiable_rnns(module))
        inputs, leaves = builder.place(inputs, constants)
        reseed(case.seed, "run", lane.device)
        yield Subject(
            case,
            lane,
            module,
            built.call,
            inputs,
            leaves,
            setup,
            ties,
            link,
            uncovered=builder.uncovered,
            opaque=builder.opaque,
            constants=constants,
            kept=source.kept,
            held=held,
            in_eval=in_eval,
            wide_tables=tables,
            is_lazy=is_lazy,
            packed=list(built.packed),
        )


def _own_tensors(reference: BuiltModel) -> StaysItsOwn:
    """Tells which of a model's tensors its reference's do not replace: its constants, and what it loaded itself."""
    seeded = set(map(id, reference.seeded.values()))
    origins = {id(t): origin_of(t) for t in (*reference.module.parameters(), *reference.module.buffers())}
    return lambda own, source: id(source) not in seeded and stays_its_own(own, origins.get(id(source), Origin.CONSTANT))


def _set_mode(model: nn.Module, case: Case) -> list[str]:
    """Put the model in the case's mode, and name the parts that stay in eval mode.

    A model that is in eval mode as a whole, as `from_pretrained` leaves it, says nothing of its parts.
    """
    trains = [root for root in roots_of(model) if root.training] if case.train and case.rules.as_written else []
    frozen = {module for root in trains for module in root.modules() if not module.training}
    model.train(case.train)
    frozen = {module for module in frozen if module.training}
    for module in frozen:
        module.training = False
    outermost = frozen - {child for module in frozen for child in module.children()}
    return [weights.plain_name(name) for name, module in model.named_modules() if module in outermost] if frozen else []


class _Builder:
    def __init__(self, case: Case, lane: Lane, jitter: Jitter | None, stack: ExitStack) -> None:
        self.case, self.lane, self.stack = case, lane, stack
        self.uncovered: set[str] = set()
        self.opaque: dict[Key, str] = {}
        self.weights = WeightSetter(case, lane, jitter, stack)
        self.shield: Callable[[], None]
        """Gives the last model that was built other memory than the user's, where it has none yet."""

    def inputs(self) -> tuple[Inputs, dict[Key, Tensor | None]]:
        inputs, self.uncovered = build_inputs(self.case, self.lane)
        self.stack.callback(Snapshot((), inputs).restore)
        found, opaque = flatten(inputs, self.case.rules.as_written)
        self.opaque = {Key(Kind.INPUT, name): kind for name, kind in opaque.items()}
        return inputs, {Key(Kind.INPUT, name): tensor for name, tensor in found.items()}

    def model(self, hook: str, inputs: Inputs, to_be_seeded: bool) -> BuiltModel:
        built = build_model(self.case, self.lane, hook, inputs, to_be_seeded)
        self.uncovered |= built.uncovered
        spared = [*built.packed.values(), *(built.large if built.is_fresh else ())]
        guard = guarded(built.module, closure_tensors(built.call), shield=False, spared=spared)
        self.shield = self.stack.enter_context(guard)
        return built

    def place(self, inputs: Inputs, constants: frozenset[str]) -> tuple[Inputs, dict[str, Tensor]]:
        def dtype_of(name: str, tensor: Tensor) -> torch.dtype:
            return lane_dtype(self.case, self.lane, Key(Kind.INPUT, name), tensor)

        def convert(name: str, tensor: Tensor) -> Tensor:
            return self.weights.jittered(tensor, Key(Kind.INPUT, name)).to(self.lane.device, dtype_of(name, tensor))

        def takes_gradient(name: str, tensor: Tensor) -> bool:
            return self.case.gradients == "all" and is_inexact(tensor) and name not in constants

        return converted_inputs(inputs, convert, takes_gradient, dtype_of, self.case.rules.as_written)
