"""Executors: the ways in which a model is run. This file holds the base class, which runs it eagerly."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from goldens.base.errors import CaseError
from goldens.base.torch_private import without_modes
from goldens.numerics import stream
from goldens.numerics.draws import draw_into
from goldens.numerics.equality import any_changed
from goldens.run.state import layouts
from goldens.run.subject import weights
from goldens.run.subject.builder import Subject
from goldens.run.subject.packed_weights import is_packed, unpacked
from goldens.run.trees import flatten, map_tensors, tensors_of
from goldens.run.user_code import user_code
from goldens.spec import keys
from goldens.spec.keys import Key, Kind

LOSS = "loss"


@dataclass(frozen=True)
class Forward:
    """What a forward pass gave."""

    outputs: dict[str, Tensor | None]
    roots: dict[str, Tensor]
    """The outputs that the backward pass starts from."""
    opaque: dict[str, str] = field(default_factory=dict)
    """The type of each output that could not be opened."""
    written: dict[str, Tensor] = field(default_factory=dict)
    """For each input, whether the model wrote to it."""


class Executor:
    """Runs a model eagerly, in this process. Another way of running one overrides the methods that differ.

    `run.execute` calls them in the order in which they stand here.
    """

    name = ""
    """Follows the lane in a result's label. It is empty for eager runs only."""
    kinds: tuple[Kind, ...] = keys.RESULTS
    """The results that a run is meant to give."""
    runs_fp64 = True
    """Whether it can run under the mode that promotes every operation to fp64. If not, eager code stands in."""
    flags_writes = True
    """Whether `forward` tells which inputs were written to."""
    keeps_gradients = False
    """Whether `results` needs every gradient, so that a large model's fp64 run may free none early."""

    @property
    def eager(self) -> bool:
        """Whether the model's own code runs in this process, where hooks and portable randomness reach it."""
        return not self.name

    def prepared(self, subject: Subject) -> Subject:
        """The subject to run in place of the one that was built."""
        return subject

    def forward(self, subject: Subject) -> Forward:
        case, lane = subject.case, subject.lane
        as_written = case.rules.as_written
        originals = tensors_of(subject.inputs, private=as_written)
        copies = layouts.copied(originals, keep_memory=as_written)  # Models write to their inputs.
        inputs = map_tensors(lambda name, _: copies[name], subject.inputs, private=as_written)
        before = flatten(subject.inputs)[0] if as_written and self.flags_writes else {}
        autocast = torch.autocast(lane.device_type, lane.dtype) if lane.autocast else nullcontext()
        with torch.set_grad_enabled(case.gradients != "none"), autocast:
            outputs, opaque = call_subject(subject, inputs)
        names = [name for name in outputs if name == LOSS or not case.loss]
        roots = {name: tensor for name in names if (tensor := outputs[name]) is not None and tensor.requires_grad}
        return Forward(outputs, roots, opaque, _written(before, flatten(inputs)[0]) if before else {})

    def upstream(self, subject: Subject, roots: Mapping[str, Tensor]) -> list[Tensor]:
        """The gradient that each root starts the backward pass with."""
        if subject.case.loss:
            return [torch.ones_like(root) for root in roots.values()]
        return [upstream_gradient(name, root, subject.case.seed) for name, root in roots.items()]

    def results(self, subject: Subject, outputs: Mapping[str, Tensor | None]) -> dict[Key, Tensor | None]:
        """The outputs, gradients and buffers of a finished run."""
        case, link = subject.case, subject.link
        groups: dict[Kind, Mapping[str, Tensor | None]] = {Kind.OUTPUT: outputs}
        if case.gradients != "none":
            gradients = {name: tensor.grad for name, tensor in weights.parameters_of(subject.module).items()}
            gradients |= {
                name: unpacked(g) for name in subject.packed if (g := gradients[name]) is not None and is_packed(g)
            }
            groups[Kind.GRAD] = link.gradients(gradients) if link else gradients
            groups[Kind.INPUT_GRAD] = {name: leaf.grad for name, leaf in subject.leaves.items()}
        if case.train:
            buffers = weights.buffers_of(subject.module)
            groups[Kind.BUFFER] = link.buffers(buffers) if link else buffers
        return {
            Key(kind, name): None if tensor is None else tensor.detach()
            for kind, group in groups.items()
            for name, tensor in group.items()
            if kind in self.kinds
        }


EAGER = Executor()


class ForwardOnly(Executor):
    """An eager run that builds its graph as ever, and has no backward pass."""

    kinds = (Kind.OUTPUT,)

    def forward(self, subject: Subject) -> Forward:
        return replace(super().forward(subject), roots={})


def _written(before: Mapping[str, Tensor | None], after: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """For each input, whether it has other values after the call."""
    flags = {}
    with without_modes(), torch.no_grad():
        for name, was in before.items():
            now = after.get(name)
            if was is None or now is None or layouts.storage_of(was) is None or was.is_quantized or was.is_meta:
                continue
            is_alike = (was.dtype, was.device) == (now.dtype, now.device)
            flags[name] = any_changed(was, now) if is_alike else torch.tensor(True)
    return flags


def call_subject(subject: Subject, inputs: Any) -> tuple[dict[str, Tensor | None], dict[str, str]]:
    """Call the model, and give its outputs by name, with the type of each that could not be opened."""
    case = subject.case
    with user_code(case, f"the forward pass in {subject.lane}"):
        output = subject.call(**inputs) if isinstance(inputs, Mapping) else subject.call(*inputs)
    with user_code(case, "outputs()"):
        found, opaque = flatten(case.outputs(output, inputs) if case.outputs else output, case.rules.as_written)
    if case.loss:
        with user_code(case, "loss()"):
            loss = case.loss(output, inputs)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            raise CaseError(f"{case.name}: loss() must return a floating tensor with one element.")
        if LOSS in found:
            found[f"{LOSS}.model"] = found[LOSS]
        found[LOSS] = loss
    return subject.name_outputs(found), opaque


def upstream_gradient(name: str, output: Tensor, seed: int) -> Tensor:
    """The seeded gradient that an output starts the backward pass with.

    It is exact in every dtype, never near zero, and not contiguous. All ones, as from `.sum()`, would hide many bugs.
    """
    key = stream.key_of("upstream", seed, name)
    gradient = torch.empty(output.shape, dtype=output.dtype, device=output.device)
    with without_modes():
        draw_into(gradient, key, lambda draws: draws.away_from_zero())
    if output.dim() > 1:
        transposed = gradient.mT.contiguous().mT
        if not transposed.is_contiguous():
            return transposed
    return torch.stack([gradient, gradient], -1)[..., 0]


class KeepingResults(Executor):
    """An eager run whose results stay at hand as tensors."""

    keeps_gradients = True
    kept: dict[Key, Tensor | None]

    def results(self, subject: Subject, outputs: Mapping[str, Tensor | None]) -> dict[Key, Tensor | None]:
        self.kept = super().results(subject, outputs)
        return self.kept


class KeepingOutputs(ForwardOnly, KeepingResults):
    """A forward pass whose outputs stay at hand."""
