"""Holds another model's seeded weights without being that model, so that a `same_as` check need not build it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from goldens.numerics.summary import Summary
from goldens.numerics.tensors import holds_whole_numbers, is_inexact
from goldens.run.subject import weights
from goldens.run.subject.builder import Subject
from goldens.run.subject.layer_constraints import is_constrained, padding_rows
from goldens.spec.blueprint import Blueprint
from goldens.spec.keys import Key, Kind


def blueprint_of(subject: Subject) -> Blueprint | None:
    """Describe a model that has not run yet. Gives None if only the model itself can make its weights."""
    model, case = subject.module, subject.case
    parameters, seeded = weights.parameters_of(model), weights.seeded_tensors(model)
    constrained = any(map(is_constrained, model.modules()))
    if case.seeds == "keep" or subject.kept or constrained or parameters.keys() - seeded.keys():
        return None
    buffers = {}
    for name, buffer in weights.buffers_of(model).items():
        if name in seeded or (case.train and not buffer.any()):
            buffers[name] = list(buffer.shape)
        elif case.train or not _is_table(buffer):
            return None
    rows = {id(table): row for table, row in padding_rows(model)}
    return Blueprint(buffers, {name: rows[id(weight)] for name, weight in parameters.items() if id(weight) in rows})


def _is_table(buffer: Tensor) -> bool:
    """Whether it holds whole numbers, as a mask or a list of positions does. Another model makes its own."""
    return not is_inexact(buffer) or (buffer.is_floating_point() and holds_whole_numbers(buffer))


@dataclass(frozen=True)
class WeightHolder:
    """Builds a module with the weights and buffers that a golden lists, and no forward pass."""

    tensors: Mapping[Key, Summary]
    ties: Sequence[Sequence[str]]
    blueprint: Blueprint

    def __call__(self) -> nn.Module:
        top = _Holder()
        aliases = {group[0]: group for group in self.ties}
        for key, summary in self.tensors.items():
            if key.kind == Kind.WEIGHT:
                gradient = self.tensors.get(Key(Kind.GRAD, key.name))
                dtype = torch.complex64 if summary.dtype.startswith("complex") else None
                weight = nn.Parameter(
                    torch.empty(summary.shape or (), dtype=dtype), gradient is None or gradient.shape is not None
                )
                for name in aliases.get(key.name, [key.name]):
                    _owner(top, name).register_parameter(name.rpartition(".")[2], weight)
                    if key.name in self.blueprint.padding and name.rpartition(".")[2] == "weight":
                        _owner(top, name).padding_idx = self.blueprint.padding[key.name]
        for name, shape in self.blueprint.buffers.items():
            known = self.tensors.get(Key(Kind.BUFFER, name))
            dtype = None if known is None or known.inexact else torch.int64
            _owner(top, name).register_buffer(name.rpartition(".")[2], torch.zeros(shape, dtype=dtype))
        return top


def _owner(top: nn.Module, name: str) -> Any:
    """The module that holds a weight. It is made if need be, along with those around it."""
    module = top
    for part in name.split(".")[:-1]:
        if not isinstance(getattr(module, part, None), nn.Module):
            module.add_module(part, _Holder())
        module = module.get_submodule(part)
    return module


class _Holder(nn.Embedding):
    """Any module of a stand-in. It is an embedding only so that seeding zeroes its padding row, if it is given one."""

    def __init__(self) -> None:
        nn.Module.__init__(self)
        self.padding_idx = None

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("the model that the golden was recorded from is not built")
