"""Reaches every tensor that crosses a module's boundary, forward and backward."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from goldens.base.torch_private import (
    base_of,
    is_zero_tensor,
    tangent_of,
    transform_layers,
    version_of,
    without_modes,
    without_python_dispatch,
    without_transforms,
)
from goldens.numerics.tensors import is_plain
from goldens.run.hooks.modules import hooked, modules_of
from goldens.run.probes import Probe
from goldens.run.subject.builder import Subject
from goldens.run.trees import leaves
from goldens.spec.events import Call, Crossing, Event

_NOTHING = nullcontext()


@dataclass
class _Listener:
    event: Event
    applies: Callable[[], bool]


class BoundaryProbe(Probe):
    """Hands each tensor to `crossed` the moment that it exists, before an in-place operation can change it."""

    last_call: int | None = None
    """A module's calls from this index on share it."""
    watches_tensors = True
    """If False, only the calls are followed, and the run keeps its own autograd graph."""

    def crossed(self, event: Event, tensor: Tensor) -> Tensor | None:
        """Called outside the run's modes. A tensor that is returned for a gradient takes that gradient's place."""
        raise NotImplementedError

    def began(self, call: Call, enclosing: list[Call]) -> None:
        """Called as a module's call begins, with the calls that it is inside."""

    def awaits(self, event: Event, tensor: Tensor) -> None:
        """Called with a tensor whose gradient will be `event`, if it gets one."""

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self._is_lazy = subject.is_lazy
        self._counts: Counter[str] = Counter()
        self._stack: list[Call | None] = []
        self._in_backward = False
        self._without_graph: dict[str, list[Call]] = defaultdict(list)
        self._deliveries: Counter[Event] = Counter()
        self._listeners: dict[tuple[Any, int], list[_Listener]] = {}
        try:
            with hooked(modules_of(subject.module), lambda _: self._after, lambda name: partial(self._before, name)):
                yield subject
        finally:
            self._listeners.clear()

    def after_forward(self, subject: Subject, roots: Mapping[str, Tensor]) -> None:
        self._in_backward = True

    def _begin_call(self, name: str) -> Call | None:
        if self._in_backward:
            # Reentrant checkpointing builds a call's graph only now. Other replays add nothing.
            waiting = self._without_graph[name]
            return waiting.pop() if len(waiting) == self._counts[name] == 1 and torch.is_grad_enabled() else None
        index = self._counts[name] if self.last_call is None else min(self._counts[name], self.last_call)
        self._counts[name] += 1
        enclosing = [outer for outer in self._stack if outer]
        call = Call(name, index, enclosing[-1].module if enclosing else "")
        self.began(call, enclosing)
        if not torch.is_grad_enabled():
            self._without_graph[name].append(call)
        return call

    def _before(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._begin_call(name)
        self._stack.append(call)
        if call is None or not self.watches_tensors:
            return None
        views: dict[int, Tensor] = {}
        args, values = _isolated(args, views), _isolated(tuple(kwargs.values()), views)
        kwargs = dict(zip(kwargs, values, strict=True))
        self._watch(call, Crossing.ENTERED, Crossing.GRAD_RETURNED, dict(enumerate(args)) | kwargs, views)
        return args, kwargs

    def _after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        call = self._stack.pop()
        if call is None or not self.watches_tensors:
            return None
        output = _isolated(output, {})
        self._watch(call, Crossing.RETURNED, Crossing.GRAD_ENTERED, output, None)
        return output

    def _watch(
        self, call: Call, phase: Crossing, grad_phase: Crossing, tree: Any, views: dict[int, Tensor] | None
    ) -> None:
        for path, tensor in leaves(tree):
            if isinstance(tensor, Tensor):
                if not self._in_backward:
                    self._hand_over(Event(call, phase, path), tensor)
                    if (tangent := tangent_of(tensor)) is not None and not is_zero_tensor(
                        transform_layers(tangent)[-1]
                    ):
                        self._hand_over(Event(call, phase, f"{path} (tangent)".lstrip()), tangent)
                # An input that could not be isolated gathers gradient from other modules too.
                if views is None or any(tensor is view for view in views.values()):
                    self._await_gradients(Event(call, grad_phase, path), tensor)

    def _hand_over(self, event: Event, tensor: Tensor) -> Tensor | None:
        tensor = transform_layers(tensor)[-1]
        kind = "cpu" if tensor.is_cpu else tensor.device.type
        no_autocast = torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else _NOTHING
        no_modes = without_python_dispatch() if is_plain(tensor) else without_modes()
        no_grad = torch.no_grad() if torch.is_grad_enabled() else _NOTHING
        with no_modes, no_grad, no_autocast, without_transforms():
            return self.crossed(event, tensor)

    def _await_gradients(self, event: Event, tensor: Tensor) -> None:
        """Under `torch.func`, a tensor is in the graph of each transform that differentiates, and in autograd's."""
        *wrappers, inner = transform_layers(tensor)
        for wrapper in filter(_in_graph, wrappers):
            self._listen(wrapper, _Listener(event, lambda: True))
        if _in_graph(inner):
            with without_transforms():
                self._await_gradient(event, inner)

    def _await_gradient(self, event: Event, tensor: Tensor) -> None:
        self._listen(tensor, _Listener(event, lambda: True))
        self.awaits(event, tensor)
        # Writing to a view drops its node from the graph. Its base's node stays, and gets the same gradient.
        base = base_of(tensor)
        same_order = base.stride() == tensor.stride() or (base.is_contiguous() and tensor.is_contiguous())
        if base is not tensor and _in_graph(base) and base.numel() == tensor.numel() and same_order:
            with without_python_dispatch() if is_plain(tensor) else _NOTHING:
                version, values = version_of(tensor), self._witness(tensor)
            self._listen(base, _Listener(event, lambda: version_of(values) != version))

    def _witness(self, tensor: Tensor) -> Tensor:
        """A tensor with the same shape and version counter. In a large model's run it does not hold the memory."""
        witness = tensor.detach()
        if self._is_lazy and is_plain(witness):
            with without_python_dispatch():
                witness.data = witness.new_zeros(()).expand(witness.shape)
        return witness

    def _listen(self, tensor: Tensor, listener: _Listener) -> None:
        node = (tensor.grad_fn, tensor.output_nr)
        if node not in self._listeners:
            self._listeners[node] = []
            tensor.register_hook(partial(self._deliver, self._listeners[node]))
        # Backward meets the events of one tensor in the reverse of forward's order.
        self._listeners[node].insert(0, listener)

    def _deliver(self, listeners: list[_Listener], gradient: Tensor | None) -> Tensor | None:
        for listener in listeners:
            if gradient is not None and listener.applies():
                gradient = self._delivered(listener.event, gradient)
        return gradient

    def _delivered(self, event: Event, gradient: Tensor) -> Tensor:
        """Hand over one gradient. A model that differentiates its own result sends several across one boundary."""
        self._deliveries[event] += 1
        if (count := self._deliveries[event]) > 1:
            if self.last_call is not None and event.call.index >= self.last_call:
                return gradient
            event = replace(event, path=f"{event.path} (pass {count})".lstrip())
        replacement, layers = self._hand_over(event, gradient), transform_layers(gradient)
        if len(layers) == 1 and not _in_graph(gradient):
            return gradient if replacement is None else replacement
        # It will be differentiated in turn, so it must stay in its graph, and its own gradient crosses the other way.
        gradient = gradient.clone()
        if replacement is not None:
            with without_modes(), without_transforms():
                transform_layers(gradient)[-1].data.copy_(replacement)
        back = Crossing.GRAD_ENTERED if event.produced else Crossing.GRAD_RETURNED
        self._await_gradients(Event(event.call, back, f"{event.path} (second order, {event.phase})".lstrip()), gradient)
        return gradient


def _in_graph(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.grad_fn is not None and tensor.layout is torch.strided


def _isolated(value: Any, views: dict[int, Tensor]) -> Any:
    """Views of the tensors, whose gradients hold only what flows through this boundary and not through a residual."""
    if type(value) is tuple:
        return tuple(_isolated(item, views) for item in value)
    if (
        type(value) is Tensor
        and any(map(_in_graph, transform_layers(value)))
        and not value.is_nested
        and not vars(value)
    ):
        if id(value) not in views:
            with without_python_dispatch() if is_plain(value) else _NOTHING:
                views[id(value)] = value[...]
        return views[id(value)]
    return value
