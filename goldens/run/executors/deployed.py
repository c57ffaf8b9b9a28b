"""Runs a subject's forward pass through another runtime."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from goldens.base.errors import CaseError
from goldens.run.executors.eager import EAGER, Executor, Forward, call_subject
from goldens.run.subject.builder import Subject
from goldens.run.trees import map_tensors, tensors_of
from goldens.run.user_code import user_code
from goldens.spec.keys import Kind


class Backend(Protocol):
    """A runtime that a model is deployed to."""

    name: str

    def run(self, model: nn.Module, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Export `model`, run the result on `inputs`, and return its outputs. Raise `Unavailable` if not installed."""


class FlatModel(nn.Module):
    """A subject as a module from positional tensors to a tuple of tensors, which is all that exporters agree on."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.model = subject.module
        self._subject = replace(subject, case=replace(subject.case, gradients="none"))
        given = tensors_of(subject.inputs)
        self._input_names = list(given)
        self.example_inputs = tuple(
            tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in given.values()
        )
        self.eager_outputs = EAGER.forward(self._subject).outputs
        self.output_names = [name for name, tensor in self.eager_outputs.items() if tensor is not None]
        self.training = False

    def forward(self, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        given = dict(zip(self._input_names, inputs, strict=True))
        outputs, _ = call_subject(self._subject, map_tensors(lambda name, _: given[name], self._subject.inputs))
        return tuple(outputs[name] for name in self.output_names)


class Deployed(Executor):
    """Runs the forward pass through a back end. There is no backward pass."""

    kinds = (Kind.OUTPUT,)
    runs_fp64 = False

    def __init__(self, backend: Backend) -> None:
        self.backend, self.name = backend, backend.name

    def forward(self, subject: Subject) -> Forward:
        model = FlatModel(subject)
        with user_code(subject.case, f"the {self.name} back end"), torch.no_grad():
            results = list(self.backend.run(model, model.example_inputs))
        if len(results) != len(model.output_names) or not all(isinstance(result, Tensor) for result in results):
            raise CaseError(
                f"{subject.case.name}: the {self.name} back end must return {len(model.output_names)} tensors."
            )
        return Forward(model.eager_outputs | dict(zip(model.output_names, results, strict=True)), roots={})
