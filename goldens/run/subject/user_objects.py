"""Calls the methods of a case that build its inputs and its models."""

import gc
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from goldens.base.errors import CaseError
from goldens.base.memory import PrivateMappings, collect_recent
from goldens.base.torch_private import own_buffers, own_parameters
from goldens.run.dispatch.precision import true_fp64
from goldens.run.lean.large_weights import large_weights_of
from goldens.run.lean.sizes import are_many
from goldens.run.randomness import deferred_draws
from goldens.run.randomness.child_processes import inherited_by_children
from goldens.run.randomness.draw_ledger import DrawLedger, Replacements
from goldens.run.randomness.portable import PortableRandomness, portable_randomness
from goldens.run.state.environment import plain_dropout_kernels, reseed
from goldens.run.state.guard import Snapshot
from goldens.run.state.stances import eager_stance
from goldens.run.subject import weights
from goldens.run.subject.exact_tables import ExactTables
from goldens.run.subject.functions import as_module, require_runnable
from goldens.run.subject.inputs import Inputs, as_arguments
from goldens.run.subject.loose_tensors import loose_tensors
from goldens.run.subject.origins import Kept, LoadWatch, Origin, origin_of
from goldens.run.subject.packed_weights import is_packed, packed_weights_of
from goldens.run.subject.placement import give_addresses, offloaded_weights
from goldens.run.trees import map_tensors
from goldens.run.user_code import attempt, user_code
from goldens.spec.case import Case
from goldens.spec.lanes import FP32, FP64, Lane

_built_plainly: "WeakValueDictionary[tuple[int, str], Case]" = WeakValueDictionary()
_builds_afresh: "WeakKeyDictionary[Callable[..., Any], bool]" = WeakKeyDictionary()
"""For each function that has built a large model, whether nothing kept that model's large weights alive."""


@dataclass(frozen=True)
class BuiltModel:
    module: nn.Module
    call: Callable[..., Any]
    seeded: dict[str, Tensor]
    """The weights that are to be seeded."""
    kept: dict[str, Kept]
    """Why each of the others is not, where the case leaves that open."""
    uncovered: set[str]
    """The random operations that the portable stream does not cover."""
    packed: dict[str, Tensor]
    """The weights that are tensor subclasses with kernels of their own."""
    tables: ExactTables | None = None
    """For an fp64 run of a model that was built in its own dtypes, the exact values of its tables."""
    large: Sequence[Tensor] = ()
    """A large model's large weights."""
    is_fresh: bool = False
    """Whether nobody else holds those weights, so that they need not be put back."""

    def expendable(self, weight: Tensor) -> Tensor | None:
        """A large weight's values, if a run may write to them. Memory that torch did not allocate may be an array's."""
        memory = weight.untyped_storage()
        return weight.data if self.is_fresh and (memory.resizable() or memory.data_ptr() in self._files) else None

    @cached_property
    def _files(self) -> PrivateMappings:
        return PrivateMappings()


def build_inputs(case: Case, lane: Lane) -> tuple[Inputs, set[str]]:
    """Return the model's arguments, and the random operations among them that the portable stream does not cover."""
    reseed(case.seed, "inputs", lane.device)
    # Under the first seeding, a spawned worker drew from torch's own generator, and its goldens hold those values.
    workers = inherited_by_children(portable_randomness) if case.rules.derives_state else nullcontext()
    with user_code(case, "inputs()"), eager_stance(), portable_randomness() as randomness, workers:
        randomness.poisons = case.rules.as_written
        inputs = case.inputs()
    return as_arguments(inputs, f"{case.name}: inputs() returned"), randomness.uncovered


def build_model(case: Case, lane: Lane, hook: str, inputs: Inputs, to_be_seeded: bool) -> BuiltModel:
    """Call `hook`, which is "model" or "reference". A model that has random buffers is built twice.

    With `to_be_seeded`, the parameters that seeding replaces have no values until `deferred_draws` is settled.
    """
    is_known = _was_fresh(getattr(case, hook)) is not None
    if lane.precision == FP64 and (id(case), hook) not in _built_plainly and not is_known:
        # A cached loader keeps the first model that it builds, which must not be one that was promoted to fp64.
        attempt(case, lambda: _build_once(case, Lane(lane.device, FP32), hook, inputs, DrawLedger(), defers=True))
        collect_recent()
    _built_plainly[id(case), hook] = case
    ledger = DrawLedger()
    built = _build_once(case, lane, hook, inputs, ledger, to_be_seeded)
    if built.large and not is_known:
        # A model that outlives its build is the user's own, and only letting go of one can tell.
        memories = [weakref.ref(weight.untyped_storage()) for weight in built.large]
        del built, ledger
        gc.collect()
        with suppress(TypeError):
            _builds_afresh[getattr(case, hook)] = not any(memory() is not None for memory in memories)
        built = _build_once(case, lane, hook, inputs, ledger := DrawLedger(), to_be_seeded)
    replacements = _replacements(case, built, ledger) if case.rules.derives_state and ledger.has_draws else {}
    if replacements:
        del built
        built = _build_once(case, lane, hook, inputs, DrawLedger(replacements), defers=False)
    deferred_draws.settle_all_but(built.seeded.values() if to_be_seeded else ())
    if not (built.large and _was_fresh(getattr(case, hook))):
        return built
    # A function that built afresh once may still hand over a model that the user has made since.
    origins = [origin_of(weight) for weight in built.large]
    return replace(built, is_fresh=all(Origin.UNKNOWN not in each or Origin.LOADED in each for each in origins))


def _was_fresh(build: Callable[..., Any]) -> bool | None:
    """None if it has built no large model yet, or if it is an object that cannot be remembered."""
    try:
        return _builds_afresh.get(build)
    except TypeError:
        return None


def _replacements(case: Case, built: BuiltModel, ledger: DrawLedger) -> Replacements:
    def by_seed_name(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {case.seed_name(name): tensor for name, tensor in tensors.items()}

    held = weights.buffers_of(built.module) | weights.buffers_of(built.module, persistent=False)
    held |= {name: tensor for name, (tensor, _) in loose_tensors(built.module, built.call).items()}
    if built.kept:
        held |= {name: tensor for name, tensor in weights.parameters_of(built.module).items() if name in built.kept}
    state = {name: tensor for name, tensor in held.items() if name not in built.seeded}
    return ledger.replacements(by_seed_name(state), by_seed_name(built.seeded), case.seed)


@contextmanager
def _modes(
    case: Case, lane: Lane, ledger: DrawLedger, defers: bool, tables: ExactTables | None
) -> Iterator[PortableRandomness]:
    precision = tables or (true_fp64() if lane.precision == FP64 else nullcontext())
    with eager_stance(), deferred_draws.watching_lists(), portable_randomness(ledger, defers) as randomness, precision:
        randomness.poisons = case.rules.as_written
        yield randomness


def _build_once(case: Case, lane: Lane, hook: str, inputs: Inputs, ledger: DrawLedger, defers: bool) -> BuiltModel:
    reseed(case.seed, "model", lane.device)
    loads, tables = LoadWatch(), ExactTables() if lane.precision == FP64 and case.rules.checkpoint else None
    with user_code(case, f"{hook}()"), loads.watching(), _modes(case, lane, ledger, defers, tables) as randomness:
        call = getattr(case, hook)()
    require_runnable(call, f"{case.name}: {hook}() returned", "Return")
    module, call = as_module(call, through_methods=case.rules.derives_state)
    if any(map(_is_lazy, module.modules())):
        device = "cpu" if hook == "reference" or "cpu" in case.devices else lane.device
        with user_code(case, "the first call of its lazy modules"), _modes(case, lane, ledger, False, tables):
            _materialise(module, call, inputs, device, case.train)
    parameters = dict(module.named_parameters())
    on_meta = any(weight.is_meta for weight in parameters.values())
    offloaded = offloaded_weights(module) if on_meta and case.rules.knows_checkpoints else set()
    if on_meta and not offloaded and case.seeds == "seeded" and case.rules.knows_checkpoints:
        give_addresses(module)
        parameters = dict(module.named_parameters())
    for name, tensor in (*parameters.items(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise CaseError(
                f"{case.name}: the lazy weight {name!r} has no shape, since these inputs never reach its module. "
                f"Call that module once in {hook}(), or give it its size."
            )
        if tensor.is_meta and on_meta and not offloaded:
            raise CaseError(
                f"{case.name}: the weight {name!r} has no values yet. "
                f"In {hook}(), build on a real device rather than on 'meta'. "
                "Parameters, but not buffers, may stay on 'meta' if the case declares weights='seeded'."
            )
    loads.conclude(module)
    packed = packed_weights_of(case, module) if any(map(is_packed, parameters.values())) else {}
    kept = dict.fromkeys(packed, Kept.PACKED) | dict.fromkeys(sorted(offloaded), Kept.OFFLOADED)
    seedable = weights.seeded_tensors(module) if case.seeds != "keep" else {}
    seedable = {name: tensor for name, tensor in seedable.items() if name not in kept}
    if case.seeds == "auto":
        decided = case.rules.kept
        held = None if decided is None else {name for name in seedable if case.seed_name(name) in decided}
        kept |= loads.kept(module, seedable, held)
    seeded = {name: tensor for name, tensor in seedable.items() if name not in kept}
    large = large_weights_of(module) if are_many(parameters.values()) and not case.loop else []
    return BuiltModel(module, call, seeded, kept, randomness.uncovered, packed, tables, large)


def _is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*own_parameters(module).values(), *own_buffers(module).values())))


def _materialise(model: nn.Module, call: Callable[..., Any], inputs: Inputs, device: str, train: bool) -> None:
    """Call the model once, so that its lazy modules make their weights, and undo all else that the call did."""
    dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)

    def copied(_: str, tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

    model.to(device)
    lazy = {module: module.training for module in model.modules() if _is_lazy(module)}
    snapshot = Snapshot([module for module in model.modules() if module not in lazy], inputs)
    model.train(train)
    for module in lazy:  # Their new running statistics must stay as they begin.
        module.training = False
    arguments = map_tensors(copied, inputs)
    with torch.no_grad(), plain_dropout_kernels(model):
        call(**arguments) if isinstance(arguments, Mapping) else call(*arguments)
    snapshot.restore()
    for module, training in lazy.items():
        module.training = training
