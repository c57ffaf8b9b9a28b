"""Gives a large model's large weights their values, one at a time and only in the dtype that the run needs."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from goldens.base.progress import did_work
from goldens.base.torch_private import has_hooks, own_parameters
from goldens.numerics.tensors import is_dense
from goldens.run.lean import sizes, sources
from goldens.run.lean.lazy_weight import LazyWeight, NotLean
from goldens.run.lean.sources import WeightSource
from goldens.run.subject.layer_constraints import is_constrained
from goldens.run.subject.weights import parameters_of
from goldens.spec.lanes import DTYPES


def large_weights_of(model: nn.Module) -> list[Tensor]:
    """The weights that can do without their values while a large model is prepared."""
    # What these layers derive from a weight is computed from all of it, just after seeding.
    constrained = filter(is_constrained, model.modules())
    needed = {id(weight) for module in constrained for weight in module.parameters(recurse=False)}
    return [weight for weight in model.parameters() if id(weight) not in needed and _is_ordinary(weight)]


def _is_ordinary(weight: Tensor) -> bool:
    has_values = type(weight) is nn.Parameter and is_dense(weight) and not weight.is_meta
    return has_values and sizes.is_large(weight) and weight.dtype in DTYPES.values() and weight.is_contiguous()


class PendingWeights:
    """The weights of one subject that have a source in place of their values, until `settle` is called."""

    def __init__(self) -> None:
        self._sources: dict[Tensor, WeightSource] = {}
        self._originals: dict[Tensor, Tensor] = {}

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._sources

    def put_off(self, weight: Tensor, source: WeightSource, dtype: torch.dtype, reusable: Tensor | None = None) -> None:
        """Take a weight's memory away. `reusable` holds the source's very values, and the run may write to it."""
        self._sources[weight] = source
        if reusable is not None:
            self._originals[weight] = reusable
        weight.data = torch.full((), torch.nan, dtype=dtype, device=weight.device).expand(weight.shape)

    def hand_on(self, weight: Tensor, heir: Tensor) -> None:
        """Make another weight wait for the same values."""
        self.put_off(heir, self._sources[weight], weight.dtype)

    def values_of(self, weight: Tensor, dtype: torch.dtype | None = None, device: str | None = None) -> Tensor:
        values = torch.empty(weight.shape, dtype=dtype or weight.dtype, device=device or weight.device)
        sources.by_way_of(weight.dtype, self._sources[weight])(values.view(-1), 0)
        did_work(values.numel())
        return values

    def settle(self, model: nn.Module, dtype_of: Callable[[str, Tensor], torch.dtype], device: str | None) -> None:
        """Give each pending weight its values, as a plain tensor. With no `device`, each stays on its own."""
        for name, weight in parameters_of(model).items():
            if weight in self:
                dtype, original = dtype_of(name, weight), self._originals.pop(weight, None)
                if original is not None and original.dtype is dtype:
                    weight.data = original.to(device)
                else:
                    weight.data = self.values_of(weight, dtype, device)
                del self._sources[weight]

    def settle_lazily(
        self, model: nn.Module, dtype_of: Callable[[str, Tensor], torch.dtype], device: str | None, undo: ExitStack
    ) -> None:
        """Put a lazy weight in the place of each pending one that has no hooks."""
        lazy = {}
        for name, weight in parameters_of(model).items():
            if weight in self and not has_hooks(weight):
                dtype, source = dtype_of(name, weight), sources.by_way_of(weight.dtype, self._sources.pop(weight))
                lazy[weight] = LazyWeight.of(
                    sources.by_way_of(dtype, source), weight.shape, dtype, device or weight.device
                )
        replace_parameters(model, lazy)
        for weight in lazy:
            undo.callback(setattr, weight, "__class__", nn.Parameter)
            weight.__class__ = _Replaced


def replace_parameters(model: nn.Module, replacements: Mapping[Tensor, Tensor]) -> None:
    """Put other tensors in the place of some of a model's parameters. Tied ones stay tied."""
    parameters = {id(old): nn.Parameter(new, old.requires_grad) for old, new in replacements.items()}
    for old in replacements:
        if type(old) is nn.Parameter or isinstance(old, LazyWeight):  # Models keep flags on their weights.
            vars(parameters[id(old)]).update(vars(old) | vars(parameters[id(old)]))
    for module in model.modules():
        table = own_parameters(module)
        for name, weight in list(table.items()):
            if id(weight) in parameters:
                table[name] = parameters[id(weight)]


class _Replaced(nn.Parameter):
    """A parameter whose place a lazy weight has taken. It has no values, and the model may still hold it elsewhere."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise NotLean("it holds a weight outside its modules' parameters too")
