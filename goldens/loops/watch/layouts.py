"""Pairs the tensors in a module, a dict, a list or one long vector with the model's, by their names or shapes."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from goldens.base.torch_private import is_persistent, own_buffers, own_parameters
from goldens.loops.watch import sketches
from goldens.numerics.tensors import is_inexact
from goldens.run.subject import weights

Shapes = tuple[tuple[int, ...], ...]


class Candidate(NamedTuple):
    """What may be a copy of the model, or of a part of it."""

    choices: list[dict[str, Tensor]]
    """The ways to give its tensors the names of the model's, as for a copy of one of several equal blocks."""
    is_loose: bool = False
    """Whether it is one tensor, of which only the shape is known to fit."""


class Layouts:
    """The orders in which a module, a dict or a list may hold the model's tensors."""

    def __init__(self, model: nn.Module, named: Mapping[str, Tensor], optimised: list[Tensor], loose: bool) -> None:
        self._loose = loose
        self._named, self._names = named, {id(tensor): name for name, tensor in named.items()}
        self._modules = {id(module): module for module in model.modules()}
        self._by_own_name = {name: self._names[id(t)] for name, t in _tensors_of(model).items() if id(t) in self._names}
        self._flat = [self._known(model.parameters()), self._known(p for p in model.parameters() if p.requires_grad)]
        if loose:
            self._flat += [self._known(_tensors_of(model).values()), self._known(optimised)]
        orders = [self._known(_tensors_of(module).values()) for module in model.modules()]
        orders += [self._known(module.parameters()) for module in model.modules()]
        self._by_shapes: dict[Shapes, dict[tuple[str, ...], None]] = defaultdict(dict)
        for order in filter(None, [*orders, *self._flat, self._known(optimised)]):
            self._by_shapes[_shapes(order)][tuple(self._names[id(tensor)] for tensor in order)] = None

    def is_for(self, named: Mapping[str, Tensor]) -> bool:
        """Whether these are still the model's tensors."""
        return {id(tensor): name for name, tensor in named.items()} == self._names

    def copies_in(self, holders: Iterable[Any]) -> Iterator[Candidate]:
        """Each holder that has the layout of a copy, and then each tensor that is left and has a weight's shape."""
        gradients = [tensor.grad for tensor in self._named.values() if tensor.is_leaf and tensor.grad is not None]
        taken = set(map(_address, [*self._named.values(), *gradients]))
        # The list keeps converted arrays alive, so that no address is used twice.
        holders = list(map(_in_torch, holders) if self._loose else holders)
        for holder in holders:
            choices = [] if id(holder) in self._modules else self._choices(holder)
            addresses = set(map(_address, choices[0].values())) if choices else set()
            if addresses - taken:  # Otherwise it is a view of the model, or a part of a copy that has been found.
                taken |= addresses
                yield Candidate(choices)
        for tensor in filter(_is_plain, holders) if self._loose else ():
            if (choices := self._weights_like(tensor)) and _address(tensor) not in taken:
                taken.add(_address(tensor))
                yield Candidate(choices, is_loose=True)

    def _weights_like(self, tensor: Tensor) -> list[dict[str, Tensor]]:
        """The tensor under the name of each weight that has its shape, as it is or flattened."""
        with sketches.unobserved():
            return [
                {name: tensor.reshape(weight.shape)}
                for name, weight in self._named.items()
                if tensor.shape in (weight.shape, (weight.numel(),))
            ]

    def _known(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [tensor for tensor in tensors if id(tensor) in self._names]

    def _choices(self, holder: Any) -> list[dict[str, Tensor]]:
        if isinstance(holder, Tensor):
            return self._split(holder)
        entries = _tensors_of(holder) if isinstance(holder, nn.Module) else holder
        pairs = entries.items() if isinstance(entries, dict) else enumerate(entries)
        held = {key: value for key, value in pairs if _is_plain(value)}
        named = {name: tensor for key, tensor in held.items() if (name := self._name_of(key, tensor))}
        if held and len(named) == len(held):
            return [named]
        return [
            dict(zip(names, held.values(), strict=True)) for names in self._by_shapes.get(_shapes(held.values()), ())
        ]

    def _name_of(self, key: object, tensor: Tensor) -> str | None:
        """The model's tensor that a dict's key stands for: by its name, by itself, or by its id."""
        if isinstance(key, str):
            name = self._by_own_name.get(weights.plain_name(key).removeprefix("module."), self._by_own_name.get(key))
        else:
            name = self._names.get(key if isinstance(key, int) else id(key))
        return name if name is not None and self._named[name].shape == tensor.shape else None

    def _split(self, vector: Tensor) -> list[dict[str, Tensor]]:
        """The parts of a vector that holds all the weights, one after another."""
        for order in self._flat if _is_plain(vector) and vector.dim() == 1 else ():
            if len(vector) == sum(sizes := [weight.numel() for weight in order]):
                with sketches.unobserved():
                    parts = zip(order, vector.split(sizes), strict=True)
                    return [{self._names[id(weight)]: part.view(weight.shape) for weight, part in parts}]
        return []


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """A module's weights and persistent buffers, in the order of its state_dict, whose hooks must not run."""
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, part in module.named_modules():
        buffers = {name: buffer for name, buffer in own_buffers(part).items() if is_persistent(part, name)}
        for name, tensor in (*own_parameters(part).items(), *buffers.items()):
            if tensor is not None:
                found.setdefault(id(tensor), (weights.plain_name(f"{prefix}.{name}".lstrip(".")), tensor))
    return dict(found.values())


def _in_torch(holder: Any) -> Any:
    """A holder whose NumPy arrays are tensors."""
    if issubclass(type(holder), dict):
        return {key: _as_tensor(value) for key, value in dict.items(holder)}
    return list(map(_as_tensor, holder)) if issubclass(type(holder), list | tuple) else _as_tensor(holder)


def _as_tensor(value: Any) -> Any:
    """A floating array as a tensor in the same memory, by which a view of the model is known."""
    if not issubclass(type(value), np.ndarray) or value.dtype.char not in "efdFD" or not value.dtype.isnative:
        return value
    is_shareable = all(stride >= 0 and stride % value.itemsize == 0 for stride in value.strides)
    with sketches.unobserved(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of a read-only array, but nothing writes to it here.
        return torch.from_numpy(np.asarray(value) if is_shareable else np.array(value))


def _is_plain(value: Any) -> bool:
    """Whether it may be a copy of a weight. What autograd has computed belongs to one step."""
    if not issubclass(type(value), Tensor) or nn.parameter.is_lazy(value) or value.is_meta or value.is_nested:
        return False
    return is_inexact(value) and value.layout is torch.strided and value.grad_fn is None


def _shapes(tensors: Iterable[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def _address(tensor: Any) -> int:
    if hasattr(tensor, "to_local"):
        with sketches.unobserved():
            tensor = tensor.to_local()
    return tensor.data_ptr() if tensor.layout is torch.strided else id(tensor)
