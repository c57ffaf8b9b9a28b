"""Runs a subject forward and backward."""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from goldens.base.errors import CaseError
from goldens.capture import weights
from goldens.capture.environment import plain_dropout_kernels
from goldens.capture.precision import ChoiceWatch, FastHalfProducts, true_fp64
from goldens.capture.randomness import portable_randomness
from goldens.capture.strides import with_strides
from goldens.capture.subject import Subject, eager_stance
from goldens.capture.trace import Tracer
from goldens.capture.trees import flatten, map_tensors
from goldens.capture.user_code import user_code
from goldens.numerics import stream
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64

LOSS = "loss"


@dataclass
class Seen:
    """What the modes noticed during a run."""

    drew: bool = False
    chose: bool = False
    narrow: str | None = None
    """The first operation that kept an fp64 run from being one."""
    uncovered: set[str] = field(default_factory=set)
    opaque: dict[Key, str] = field(default_factory=dict)
    strays: int = 0
    """How many parameters a survey found in use outside the model."""
    users: dict[str, list[str]] = field(default_factory=dict)
    """The model's weights that each of the reference's goes into."""


@dataclass
class Capture:
    tensors: dict[Key, Tensor | None]
    ties: list[list[str]]
    seen: Seen


def forward(subject: Subject) -> tuple[dict[str, Tensor | None], dict[str, str]]:
    """The outputs by name, and the objects among them that could not be opened."""
    case, lane = subject.case, subject.lane
    copies: dict[int, Tensor] = {}

    def copied(_: str, tensor: Tensor) -> Tensor:  # Models write to their inputs.
        if id(tensor) not in copies:
            copies[id(tensor)] = with_strides(tensor, tensor)
        return copies[id(tensor)]

    autocast = torch.autocast(lane.device_type, lane.dtype) if lane.autocast else nullcontext()
    with torch.set_grad_enabled(case.gradients != "none"), autocast:
        return call_subject(subject, map_tensors(copied, subject.inputs))


def call_subject(subject: Subject, inputs: Any) -> tuple[dict[str, Tensor | None], dict[str, str]]:
    case = subject.case
    with user_code(case, f"the forward pass in {subject.lane}"):
        output = subject.call(**inputs) if isinstance(inputs, Mapping) else subject.call(*inputs)
    with user_code(case, "outputs()"):
        found, opaque = flatten(case.outputs(output, inputs) if case.outputs else output)
    if case.loss:
        with user_code(case, "loss()"):
            loss = case.loss(output, inputs)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            raise CaseError(f"{case.name}: loss() must return a floating tensor with one element.")
        if LOSS in found:
            found[f"{LOSS}.model"] = found[LOSS]
        found[LOSS] = loss
    return found, opaque


def upstream_gradient(name: str, output: Tensor, seed: int) -> Tensor:
    """Random, exact in every dtype, never near zero, and not contiguous: `.sum()` would hide many backward bugs."""
    key = stream.key_of("upstream", seed, name)

    def values(start: int, count: int) -> np.ndarray:
        bits = (stream.half_words(key, start, count) >> np.uint32(24)).astype(np.float32)
        return np.where(bits < 128, -128 - bits, bits) / np.float32(256)

    gradient = stream.fill(torch.empty(output.shape, dtype=output.dtype, device=output.device), values)
    if output.dim() > 1:
        transposed = gradient.mT.contiguous().mT
        if not transposed.is_contiguous():
            return transposed
    return torch.stack([gradient, gradient], -1)[..., 0]


def backward_roots(subject: Subject, outputs: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """The outputs that the backward pass starts from."""
    names = [LOSS] if subject.case.loss else outputs
    return {name: tensor for name in names if (tensor := outputs[name]) is not None and tensor.requires_grad}


def upstream_gradients(subject: Subject, roots: Mapping[str, Tensor]) -> list[Tensor]:
    if subject.case.loss:
        return [torch.ones_like(root) for root in roots.values()]
    return [upstream_gradient(name, root, subject.case.seed) for name, root in roots.items()]


def backward(subject: Subject, roots: Mapping[str, Tensor], upstream: list[Tensor]) -> None:
    if roots:
        with user_code(subject.case, f"the backward pass in {subject.lane}"):
            torch.autograd.backward(list(roots.values()), upstream)


def collect(subject: Subject, outputs: Mapping[str, Tensor | None]) -> dict[Key, Tensor | None]:
    """The results of a finished run, by key."""
    case, link = subject.case, subject.link
    groups: dict[Kind, Mapping[str, Tensor | None]] = {Kind.OUTPUT: outputs}
    if case.gradients != "none":
        gradients = {name: tensor.grad for name, tensor in weights.parameters_of(subject.module).items()}
        groups[Kind.GRAD] = link.gradients(gradients) if link else gradients
        groups[Kind.INPUT_GRAD] = {name: leaf.grad for name, leaf in subject.leaves.items()}
    if case.train:
        buffers = weights.buffers_of(subject.module)
        groups[Kind.BUFFER] = link.buffers(buffers) if link else buffers
    return {
        Key(kind, name): None if tensor is None else tensor.detach()
        for kind, group in groups.items()
        for name, tensor in group.items()
    }


def execute(
    subject: Subject, *, draws: bool, survey: bool = False, fast_half: bool = False, tracer: Tracer | None = None
) -> Capture:
    """One run. `draws` says that the model draws random numbers; `survey` finds that out, and more.

    A run below fp64 that needs neither has no dispatch mode, so torch.compile inside the model works as usual.
    """
    wide = subject.lane.precision == FP64
    randomness = widening = None
    choices = ChoiceWatch()
    with ExitStack() as stack:
        if wide or draws or survey or fast_half or tracer:
            stack.enter_context(eager_stance())
        if draws:
            stack.enter_context(plain_dropout_kernels(subject.module))
        if fast_half:
            stack.enter_context(FastHalfProducts())
        if wide or draws or survey:
            randomness = stack.enter_context(portable_randomness())
        if wide:
            widening = stack.enter_context(true_fp64())
        if tracer:
            stack.enter_context(tracer.attached(subject.module))
        try:
            with choices if survey else nullcontext():
                outputs, opaque = forward(subject)
            if tracer:
                tracer.end_forward()
            roots = backward_roots(subject, outputs)
            strays = weights.count_strays(subject.module, roots.values()) if survey else 0
            backward(subject, roots, upstream_gradients(subject, roots))
            if tracer:
                tracer.end_backward()
        except CaseError as error:
            if widening and widening.narrow:
                raise CaseError(f"{error}, after {widening.narrow[0]}") from error.__cause__
            raise
    seen = Seen(
        drew=bool(randomness and randomness.drew),
        chose=choices.chose,
        narrow=widening.narrow[0] if widening and widening.narrow else None,
        uncovered=subject.uncovered | (randomness.uncovered if randomness else set()),
        opaque=subject.opaque | {Key(Kind.OUTPUT, name): kind for name, kind in opaque.items()},
        strays=strays,
        users=subject.link.users() if subject.link else {},
    )
    return Capture(collect(subject, outputs), subject.ties, seen)
