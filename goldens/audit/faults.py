"""The faults that an audit plants in a live model. Each is removed when its run ends."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from goldens.base.torch_private import without_modes
from goldens.numerics.tensors import is_inexact
from goldens.run.hooks.modules import hooked, modules_of
from goldens.run.probes import Probe
from goldens.run.subject.builder import Subject
from goldens.run.trees import map_tensors

Planted = Callable[[Tensor], Tensor]
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, nn.Sequential)


@dataclass(frozen=True)
class Traits:
    """What decides which faults a module can take."""

    weighted: bool
    scripted: bool
    inert: bool
    """Leaving it uncalled is usual: a placeholder, or a dropout whose rate goes to a fused kernel."""
    experts: int
    """How many experts its own weights stack along their first dimension."""


def scaled(size: float, tensor: Tensor) -> Tensor:
    """A size of 1 zeroes the tensor, which shows even through a normalisation."""
    return tensor * (1 - size) if is_inexact(tensor) else tensor


def scaled_gradient(size: float, tensor: Tensor) -> Tensor:
    """A size of 1 drops the gradient."""
    if not tensor.requires_grad:
        return tensor
    copy = tensor.clone()
    copy.register_hook(lambda gradient: None if gradient is None else gradient * (1 - size))
    return copy


def rounded(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    with without_modes(), torch.no_grad():  # The fp64 lane's mode would undo the cast.
        error = (tensor.to(dtype).to(tensor.dtype) - tensor).nan_to_num(0.0, 0.0, 0.0)
    return tensor + error


def garbled(tensor: Tensor) -> Tensor:
    """Changes what no scale can: zeros, masks and indices."""
    if not is_inexact(tensor):
        return (tensor == 0).to(tensor.dtype)  # 0 and 1 are the indices most likely to be in range.
    # An uneven pattern, since a softmax or a normalisation would remove a constant.
    pattern = torch.arange(tensor.numel(), device=tensor.device).reshape(tensor.shape) * 37 % 101 / 101 + 0.5
    return tensor + pattern.to(tensor.dtype)


def garbled_expert(index: int, tensor: Tensor) -> Tensor:
    if tensor.dim() != 3 or index >= len(tensor):
        return tensor
    copy = tensor.clone()
    copy[index] = garbled(tensor[index])
    return copy


def traits_of(model: nn.Module) -> dict[str, Traits]:
    def traits(name: str, module: nn.Module) -> Traits:
        weights = _weights_of(module)
        is_experts = "expert" in f"{name.rpartition('.')[2]} {type(module).__name__}".lower()
        stacked = is_experts and not hasattr(module, "kernel_size")
        return Traits(
            weighted=bool(weights),
            scripted=isinstance(module, torch.jit.ScriptModule),
            inert=type(module) in (nn.Dropout, nn.Identity) or (isinstance(module, _CONTAINERS) and not len(module)),
            experts=min((len(weight) for weight in weights if stacked and weight.dim() == 3), default=0),
        )

    return {name: traits(name, module) for name, module in modules_of(model).items()}


def _weights_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


class Inventory(Probe):
    """Lists a model's modules, with their traits."""

    modules: dict[str, Traits]

    def attached(self, subject: Subject) -> AbstractContextManager[Subject]:
        self.modules = traits_of(subject.module)
        return nullcontext(subject)


@dataclass
class OutputFaults(Probe):
    """Applies a fault to every tensor that each named module returns."""

    faults: Mapping[str, Planted]
    tensorless: set[str] = field(default_factory=set)
    """Gains the modules that returned no tensor."""
    before_modes = True

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        def hook(name: str, module: nn.Module, args: Any, output: Any) -> Any:
            return self._spoilt(name, output)

        def call(*args: Any, **kwargs: Any) -> Any:  # The top may be a method or a function, which no hook sees.
            return self._spoilt("", subject.call(*args, **kwargs))

        named = modules_of(subject.module).items()
        modules = {name: module for name, module in named if name in self.faults and (name or subject.case.loop)}
        with hooked(modules, lambda name: partial(hook, name)):
            yield replace(subject, call=call) if "" in self.faults and not subject.case.loop else subject

    def _spoilt(self, name: str, output: Any) -> Any:
        found = []

        def convert(path: str, tensor: Tensor) -> Tensor:
            found.append(path)
            return self.faults[name](tensor) if tensor.numel() else tensor

        spoilt = map_tensors(convert, output)
        if not found:
            self.tensorless.add(name)
        return spoilt


@dataclass
class WeightFault(Probe):
    """Applies a fault to one module's own parameters and buffers."""

    module: str
    fault: Planted
    before_modes = True

    def attached(self, subject: Subject) -> AbstractContextManager[Subject]:
        for tensor in _weights_of(modules_of(subject.module)[self.module]):
            tensor.data = self.fault(tensor.data)  # The run's guard puts the user's own back.
        return nullcontext(subject)
