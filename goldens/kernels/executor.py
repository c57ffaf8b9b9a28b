"""One call of a kernel, forward and backward, that notices what it touches besides its results."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from goldens.base.devices import as_fp64
from goldens.base.torch_private import without_modes
from goldens.kernels.scratch import OUTPUT, UPSTREAM, Write, arguments_by_tensor
from goldens.numerics.equality import differ
from goldens.run.dispatch.disturbance import Disturbance
from goldens.run.executors.eager import Executor, Forward, upstream_gradient
from goldens.run.state.layouts import storage_of, with_strides
from goldens.run.subject.builder import Subject
from goldens.run.subject.weights import origins_of
from goldens.run.trees import tensors_of
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane


class KernelCall(Executor):
    """Notices writes to inputs, outputs and upstream gradients, and weights that are used without being held.

    Its results are copies, so nothing that runs later can change them.
    """

    flags_writes = False  # `results` looks for them, after the backward pass.

    def __init__(
        self,
        lane: Lane,
        drawn: dict[object, Tensor],
        strided_upstream: bool = False,
        disturbance: Disturbance | None = None,
        before_call: Callable[[Mapping[str, Tensor]], None] | None = None,
    ) -> None:
        """`drawn` keeps the upstream gradients from one call to the next. `before_call` may change the inputs."""
        self.lane, self.strided_upstream, self._disturbance = lane, strided_upstream, disturbance
        self._drawn, self._before_call = drawn, before_call
        self.given_upstream: dict[str, Tensor] = {}
        """The gradient that each differentiable output started the backward pass with."""
        self.writes: list[Write] = []
        self.captured: dict[int, Tensor] = {}
        """The leaves that take a gradient and are neither inputs nor the module's parameters, by their id."""
        self.inputs: dict[str, Tensor] = {}
        self.returned: dict[str, Tensor] = {}
        """The outputs themselves, but for those that lie in an input's memory. `release` drops them and the inputs."""
        self._given_inputs: Mapping[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._handed: dict[str, Tensor] = {}
        self._earlier_gradients: list[tuple[Tensor, Tensor | None]] = []

    def prepared(self, subject: Subject) -> Subject:
        self._given_inputs = tensors_of(subject.inputs)

        def call(*args: Any, **kwargs: Any) -> Any:
            self.inputs = tensors_of(kwargs or args)
            if self._before_call:
                with without_modes():
                    self._before_call(self.inputs)
            return subject.call(*args, **kwargs)

        return replace(subject, lane=self.lane, call=call)

    def forward(self, subject: Subject) -> Forward:
        forward = super().forward(subject)
        held = set(map(id, [*subject.module.parameters(), *subject.leaves.values()]))
        self.captured = {id(leaf): leaf for leaf in origins_of(forward.roots.values()) if id(leaf) not in held}
        for leaf in self.captured.values():
            self._earlier_gradients.append((leaf, leaf.grad))
            leaf.grad = None
        of_inputs = set(map(storage_of, self.inputs.values()))
        with without_modes():
            outputs = {name: tensor.detach() for name, tensor in forward.outputs.items() if tensor is not None}
            self._outputs = {name: tensor.clone() for name, tensor in outputs.items()}
        self.returned = {name: tensor for name, tensor in outputs.items() if storage_of(tensor) not in of_inputs}
        return forward

    def upstream(self, subject: Subject, roots: Mapping[str, Tensor]) -> list[Tensor]:
        with without_modes():
            for name, root in roots.items():
                form = (name, root.shape, root.is_complex())
                if form not in self._drawn:
                    self._drawn[form] = upstream_gradient(name, root, subject.case.seed)
                drawn = self._drawn[form]
                values = drawn.to(root.device).to(root.dtype).contiguous()
                if self._disturbance and not root.is_complex():
                    moved = self._disturbance.applied(as_fp64(values), f"upstream {name}")
                    values = moved.to(root.dtype).to(root.device)
                self.given_upstream[name] = values
                self._handed[name] = with_strides(values, drawn if self.strided_upstream else values)
        return list(self._handed.values())

    def results(self, subject: Subject, outputs: Mapping[str, Tensor | None]) -> dict[Key, Tensor | None]:
        """The usual results, and the new values of the inputs that were written to."""
        results = {
            key: tensor if tensor is None or key.kind == Kind.OUTPUT else tensor.clone()
            for key, tensor in super().results(subject, {**outputs, **self._outputs}).items()
        }
        for name, now in self.inputs.items():
            if differ(self._given_inputs[name], now):
                key = Key(Kind.INPUT, name)
                results[key] = now.detach().clone()
                self.writes.append(Write(f"writes to {key}", arguments_by_tensor(subject.inputs)[name]))
        for name, now in self._handed.items():
            if differ(self.given_upstream[name], now):
                what = f"writes to the upstream gradient of {Key(Kind.OUTPUT, name)}"
                self.writes.append(Write(what, frozenset([UPSTREAM])))
        for name, now in self.returned.items() if self._handed else ():
            if differ(self._outputs[name], now):
                what = f"overwrites {Key(Kind.OUTPUT, name)} in its backward pass"
                self.writes.append(Write(what, frozenset([OUTPUT])))
        return results

    def release(self) -> None:
        """Let go of the call's memory, and give the captured tensors their own gradients back."""
        self.inputs, self.returned, self._handed, self._given_inputs = {}, {}, {}, {}
        for leaf, gradient in self._earlier_gradients:
            leaf.grad = None
            if gradient is not None:
                # The leaf may still hold promoted values, and a gradient must have its dtype when it is assigned.
                values, leaf.data = leaf.data, gradient
                leaf.grad, leaf.data = gradient, values
        self._earlier_gradients = []
