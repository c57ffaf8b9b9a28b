"""An eager run that notices what a function touches besides its results."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from goldens.base.torch_private import without_modes
from goldens.capture.executors import Executor, Forward, upstream_gradient
from goldens.capture.layouts import with_strides
from goldens.capture.stepping import Disturbance
from goldens.capture.subject import Subject
from goldens.capture.tensor_memo import is_plain
from goldens.capture.trees import map_tensors
from goldens.capture.weights import origins_of
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane


def tensors_by_name(tree: Any) -> dict[str, Tensor]:
    """The tensors in some inputs, without the numbers and texts among them."""
    found: dict[str, Tensor] = {}
    map_tensors(found.setdefault, tree)
    return found


def unexpanded(tensor: Tensor, like: Tensor) -> Tensor:
    """The first slice of a tensor along each dimension that `like` is broadcast over."""
    for dim, stride in enumerate(like.stride() if is_plain(like) else ()):
        tensor = tensor if stride else tensor.narrow(dim, 0, 1)
    return tensor


class Watching(Executor):
    """Notices writes to inputs and to upstream gradients, and weights that are used without being held.

    It is an executor and not a probe, since a probe would turn a compiled function into an eager one.
    """

    def __init__(
        self, lane: Lane, drawn: dict[object, Tensor], strided_upstream: bool, disturbance: Disturbance | None
    ) -> None:
        """`drawn` keeps the upstream gradients from one run to the next."""
        self.lane, self.strided_upstream, self.disturbance, self._drawn = lane, strided_upstream, disturbance, drawn
        self.given_upstream: dict[str, Tensor] = {}
        """The gradient that each differentiable output started the backward pass with."""
        self.written_upstream: list[str] = []
        self.captured: dict[int, Tensor] = {}
        """The leaves that take a gradient and are neither inputs nor the module's parameters, by their id."""
        self._inputs: dict[str, tuple[Tensor, Tensor]] = {}
        self._handed: dict[str, Tensor] = {}
        self._earlier_gradients: list[tuple[Tensor, Tensor | None]] = []

    def prepared(self, subject: Subject) -> Subject:
        originals = tensors_by_name(subject.inputs)

        def watched(name: str, copy: Tensor) -> Tensor:
            original = originals[name]
            # A copy has no broadcast dimensions, and a kernel's test may pass some on purpose.
            if (once := unexpanded(copy, original)) is not copy:
                copy = once.expand_as(original)
            self._inputs[name] = (original, copy)
            return copy

        def call(*args: Any, **kwargs: Any) -> Any:
            return subject.call(**map_tensors(watched, kwargs)) if kwargs else subject.call(*map_tensors(watched, args))

        return replace(subject, lane=self.lane, call=call)

    def forward(self, subject: Subject) -> Forward:
        forward = super().forward(subject)
        held = set(map(id, [*subject.module.parameters(), *subject.leaves.values()]))
        self.captured = {id(leaf): leaf for leaf in origins_of(forward.roots.values()) if id(leaf) not in held}
        for leaf in self.captured.values():
            self._earlier_gradients.append((leaf, leaf.grad))
            leaf.grad = None
        return forward

    def upstream(self, subject: Subject, roots: Mapping[str, Tensor]) -> list[Tensor]:
        with without_modes():
            for name, root in roots.items():
                form = (name, root.shape, root.is_complex())
                if form not in self._drawn:
                    self._drawn[form] = upstream_gradient(name, root, subject.case.seed)
                drawn = self._drawn[form]
                values = drawn.to(root.device, root.dtype, memory_format=torch.contiguous_format).contiguous()
                if self.disturbance and not root.is_complex():
                    values = self.disturbance.applied(values.double(), f"upstream {name}").to(root.dtype)
                self.given_upstream[name] = values
                self._handed[name] = with_strides(values, drawn if self.strided_upstream else values)
        return list(self._handed.values())

    def finish(self) -> dict[Key, Tensor | None]:
        """Note the upstream gradients that were written to, and give the inputs that were, with their new values."""
        self.written_upstream = [name for name, now in self._handed.items() if _differ(self.given_upstream[name], now)]
        written = {name: now.detach() for name, (before, now) in self._inputs.items() if _differ(before, now)}
        self._inputs, self._handed = {}, {}
        return {Key(Kind.INPUT, name): tensor for name, tensor in written.items()}

    def restore_captured(self) -> None:
        for leaf, gradient in self._earlier_gradients:
            leaf.grad = None
            if gradient is not None:
                # The leaf may still hold promoted values, and a gradient must have its dtype when it is assigned.
                values, leaf.data = leaf.data, gradient
                leaf.grad, leaf.data = gradient, values


def _differ(before: Tensor, now: Tensor) -> bool:
    """Compare values and not version counters, since a kernel that writes through a pointer leaves those alone."""
    if before.layout is not torch.strided or before.is_nested or torch.equal(before, now):
        return False
    return before.shape != now.shape or bool(((before != now) & ~(before.isnan() & now.isnan())).any())
