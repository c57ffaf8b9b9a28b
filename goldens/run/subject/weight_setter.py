"""Gives a built model its weights: seeded, kept or its reference's, and jittered if the run is."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from goldens.base.memory import release_freed_memory
from goldens.base.progress import expect_work
from goldens.run.lean import sizes, sources
from goldens.run.lean.large_weights import PendingWeights, replace_parameters
from goldens.run.lean.lazy_weight import LazyWeight, guarding_data
from goldens.run.subject import weights
from goldens.run.subject.lane_dtypes import lane_dtype, precise_dtype
from goldens.run.subject.layer_constraints import padding_rows, restore_constraints
from goldens.run.subject.loose_tensors import loose_tensors
from goldens.run.subject.origins import Origin, origin_of
from goldens.run.subject.packed_weights import Unpacker
from goldens.run.subject.placement import is_placed
from goldens.run.subject.reference import ReferenceLink, StaysItsOwn, copy_values
from goldens.run.subject.user_objects import BuiltModel
from goldens.run.subject.weights import Jitter
from goldens.run.user_code import user_code
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64, Lane


class WeightSetter:
    """Serves one subject. Its models must be guarded, and `stack` undoes what the guard would not."""

    def __init__(self, case: Case, lane: Lane, jitter: Jitter | None, stack: ExitStack) -> None:
        self.case, self.lane, self.jitter, self.stack = case, lane, jitter, stack
        self.pending, self.unpacker = PendingWeights(), Unpacker(case)

    def set_weights(self, built: BuiltModel) -> dict[Key, Tensor | None]:
        case, module, seeded, large = self.case, built.module, built.seeded, set(built.large)
        _widen_tables(built)
        small = {name: tensor for name, tensor in seeded.items() if not large or tensor not in large}
        for name, tensor in small.items():
            tensor.data = torch.empty_like(tensor, dtype=precise_dtype(self.lane, tensor))
            weights.seed_tensor(tensor, case.seed_name(name), case.seed)
        if seeded and case.rules.derives_state:
            restore_constraints(module, small.values(), case.seed, case.rules.fills_padding)
        setup: dict[Key, Tensor | None] = {}
        # Running statistics are loaded with the weights; other buffers are the model's own arithmetic.
        kept = {name: tensor for name, tensor in weights.seeded_tensors(module).items() if name not in seeded}
        for name, tensor in (weights.parameters_of(module) | kept).items():
            if name in built.packed:
                values = self.unpacker.source(name, tensor)
                setup[Key(Kind.WEIGHT, name)] = LazyWeight.of(values, tensor.shape, torch.float64, "cpu")
                continue
            dtype = precise_dtype(self.lane, tensor)
            shape_only = torch.empty(tensor.shape, dtype=dtype, device="meta") if name in seeded else None
            setup[Key(Kind.WEIGHT, name)] = tensor.data if shape_only is None else shape_only
            if large and tensor in large:
                self._put_off(built, name, tensor)
            else:
                tensor.data = self.jittered(tensor.data, name, owned=name in seeded)
        return setup

    def _put_off(self, built: BuiltModel, name: str, weight: Tensor) -> None:
        """Give a large weight the source of the values that `set_weights` gives a small one."""
        case, jitter, dtype, reusable = self.case, self.jitter, precise_dtype(self.lane, weight), None
        if name in built.seeded:
            has_padding = case.rules.derives_state and not case.rules.fills_padding
            rows = [row for table, row in padding_rows(built.module) if table is weight and has_padding]
            source = sources.seeded(case.seed_name(name), weight.shape, case.seed, rows)
        else:
            source, reusable = sources.stored(weight.data), None if jitter else built.expendable(weight)
        if jitter:
            source = sources.by_way_of(dtype, source, partial(jitter.applied_to_part, name=name, shape=weight.shape))
        self.pending.put_off(weight, source, dtype, reusable)

    def link(self, source: BuiltModel, built: BuiltModel, own: StaysItsOwn | None) -> ReferenceLink:
        """Give a model its reference's weights."""
        pending, large = self.pending, set(built.large)
        if self.case.weight_map:  # It may compute anything from them.
            pending.settle(source.module, lambda name, weight: weight.dtype, "cpu")

        given: set[Tensor] = set()
        packed, own_packed = {weight: name for name, weight in source.packed.items()}, set(built.packed.values())

        def give(tensor: Tensor, theirs: Tensor) -> None:
            given.add(tensor)
            if tensor in own_packed:
                return
            if theirs in packed:
                copy_values(tensor, self.unpacker.values(packed[theirs], theirs))
            elif theirs not in pending:
                copy_values(tensor, theirs)
            elif tensor in large:
                pending.hand_on(theirs, tensor)
            else:
                tensor.data = pending.values_of(theirs)

        link = ReferenceLink(self.case, source.module, built.module, own, give)
        _widen_tables(built)
        for weight in large - given:
            pending.put_off(weight, sources.stored(weight.data), weight.dtype, built.expendable(weight))
        return link

    def settle(self, built: BuiltModel, setup: dict[Key, Tensor | None], lazy: bool) -> bool:
        """Give large and packed weights the lane's dtype and their values. Gives whether the subject is lazy."""
        case, lane, module = self.case, self.lane, built.module
        if not (built.large or built.packed):
            return False
        self._replace_packed(built)
        is_large, device = sizes.is_large_model(module), None if is_placed(module) else lane.device
        if is_large:
            release_freed_memory()  # That of earlier runs, whose tensors had other sizes.
            expect_work(sizes.values_held(case, module) if lazy else sizes.parameter_count(module))
        if lazy and is_large:
            self.pending.settle_lazily(module, self._dtype_of, device, self.stack)
            self.stack.enter_context(guarding_data())
        elif device == "cpu" and (no_room := sizes.why_no_room(sizes.values_held(case, module), lane.weight_dtype)):
            raise sizes.NoRoom(f"{case.name}: {no_room}. Use a narrower dtype or a larger machine")
        if self.jitter:  # Nothing reads them, and they would keep each weight's old memory alive.
            setup.update((key, None) for key in setup if key.kind == Kind.WEIGHT)
        self.pending.settle(module, self._dtype_of, device)
        return lazy and is_large

    def _replace_packed(self, built: BuiltModel) -> None:
        """Put a copy in the place of each packed weight, or for fp64 a plain weight that waits for its values."""
        module, packed = built.module, built.packed
        if self.lane.precision != FP64:
            with user_code(self.case, f"casting its packed weights to {self.lane.weight_dtype}"), torch.no_grad():
                replace_parameters(module, {w: w.clone().to(self._dtype_of(name, w)) for name, w in packed.items()})
            return
        replace_parameters(module, {w: torch.zeros((), device=w.device).expand(w.shape) for w in packed.values()})
        for name, weight in weights.parameters_of(module).items():
            if name in packed:
                self.pending.put_off(weight, self.unpacker.source(name, packed[name]), torch.float64)

    def _dtype_of(self, name: str, weight: Tensor) -> torch.dtype:
        return lane_dtype(self.case, self.lane, Key(Kind.WEIGHT, name), weight)

    def jittered(self, tensor: Tensor, name: str, owned: bool = False) -> Tensor:
        """`owned` says that nobody else holds the tensor, so it may be changed in place."""
        precise = tensor.to(precise_dtype(self.lane, tensor))
        if self.jitter is None or precise.element_size() <= 2:
            return precise
        return self.jitter.applied(precise, name, in_place=owned or precise is not tensor)


def _widen_tables(built: BuiltModel) -> None:
    """Leave a model that was built in its own dtypes as a build in fp64 would have, but for its weights."""
    if built.tables:
        computed = (weight for weight in built.module.parameters() if origin_of(weight) == Origin.COMPUTED)
        loose = (tensor for tensor, _ in loose_tensors(built.module, built.call).values())
        built.tables.widen([*built.module.buffers(), *computed, *loose])
