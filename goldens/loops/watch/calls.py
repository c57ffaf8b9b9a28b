"""Follows the loop's calls of the model, and runs them under autocast in the lanes of mixed precision."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from goldens.base.torch_private import never_a_frame, uncompiled_module
from goldens.loops.watch.sketches import unobserved
from goldens.run.hooks.traceable import with_each_tensor
from goldens.run.subject.weights import parameters_of, plain_name
from goldens.spec.lanes import Lane


@dataclass
class ModelCall:
    """A call that the loop itself made, of the model or of one of its modules."""

    module: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any
    autocast: bool
    """Whether it ran under autocast in the lane's dtype."""
    with_grad: bool
    drew: bool = False
    """Whether it drew random numbers."""
    traced: bool = False
    """It was inside a compiled graph, so its arguments and its output are unknown."""


@dataclass
class _Current:
    """What is known of the outermost call. It holds only plain values, which compiled code can read and set."""

    is_open: bool = False
    saw_autocast: bool = False
    traced: bool = False
    """Whether a compiled graph has made a call that counts, which nobody has been told of yet."""
    traced_with_grad: nn.Module | None = None
    traced_autocast: bool = False


class CallWatch:
    """Tells `began` and `ended` of each call, apart from evaluation and the replays of activation checkpointing.

    `copy_called` is told of every call of a copy of the model, such as a teacher, whatever its mode.

    It wraps `Module.__call__`. Hooks on the model would be copied and pickled with it, and global hooks would break
    a compiled graph at every module.
    """

    def __init__(
        self,
        model: nn.Module,
        lane: Lane,
        autocast: bool,
        began: Callable[[], None],
        ended: Callable[[ModelCall], None],
        copy_called: Callable[[nn.Module], None],
    ) -> None:
        self._copy_called = copy_called
        self.model, self._lane, self._autocast, self._began, self._ended = model, lane, autocast, began, ended
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._twins: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._current = _Current()
        self._tracker = ModuleTracker()
        self.loop_has_autocast = False
        """Whether the loop turned autocast on by itself."""
        self._learn(model)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with mock.patch.object(nn.Module, "__call__", self._wrapped(nn.Module.__call__)):
            try:
                yield
            finally:
                self._current.is_open = True  # torch.compile(model) keeps the wrapper, which now only passes calls on.

    def catch_up(self) -> None:
        """Tell of the calls that compiled graphs have made since the last time."""
        current = self._current
        traced, module = current.traced, current.traced_with_grad
        current.traced, current.traced_with_grad = False, None
        if traced:
            self._began()
        if module is not None and self._recognised(module) is not None:
            self._ended(ModelCall(self._names[module], (), {}, None, current.traced_autocast, True, traced=True))

    def follow(self, parameter: Tensor) -> None:
        """If this parameter belongs to a twin of the model, as after a resume, the twin is the model from now on."""
        for twin in self._twins:
            if any(parameter is own for own in twin.parameters()):
                self.model = twin

    def _wrapped(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """`Module.__call__` under watch. Where torch.compile traces it, it breaks no graph."""
        current, casts, device, dtype = self._current, self._autocast, self._lane.device_type, self._lane.dtype
        kinds = tuple(set(map(type, self.model.modules())) - {nn.Module})
        begin, end = torch.compiler.disable(self._begin), torch.compiler.disable(self._end)

        @never_a_frame
        def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_on = torch.is_autocast_enabled(device)
            if current.is_open:  # Some trainers turn autocast on inside forward().
                if is_on and not current.saw_autocast and torch.get_autocast_dtype(device) == dtype:
                    current.saw_autocast = True
                return call(module, *args, **kwargs)
            is_traced = torch.compiler.is_compiling()
            began = None if is_traced else begin(module)
            if not (isinstance(module, kinds) if is_traced else began):
                return call(module, *args, **kwargs)
            current.is_open = True
            current.saw_autocast = torch.get_autocast_dtype(device) == dtype if is_on else casts
            try:
                with torch.autocast(device, dtype) if casts and not is_on else nullcontext():
                    output = call(module, *args, **kwargs)
            finally:
                current.is_open = False
            if began:
                return end(began, args, kwargs, output, casts and not is_on)
            if torch.is_grad_enabled():
                current.traced_with_grad, current.traced_autocast = module, current.saw_autocast
            if torch.is_grad_enabled() or module.training:
                current.traced = True
            return _in_fp32(output) if casts and not is_on else output

        return watched

    def _learn(self, model: nn.Module) -> None:
        self._names.update({module: plain_name(name) for name, module in model.named_modules()})

    def _is_twin(self, module: nn.Module) -> bool:
        is_alike = type(uncompiled_module(module)) is type(uncompiled_module(self.model))
        return is_alike and parameters_of(module).keys() == parameters_of(self.model).keys()

    def _recognised(self, module: nn.Module) -> nn.Module | None:
        """The module without torch.compile's wrapper, if it belongs to the model or to a twin of it."""
        if module in self._names:
            return module
        module = uncompiled_module(module)
        if module not in self._names:
            if not self._is_twin(module):
                return None
            self._twins.add(module)
            self._learn(module)
        return module

    def _begin(self, called: nn.Module) -> "_Begun | None":
        if (module := self._recognised(called)) is None:
            return None
        self.catch_up()
        counts = not self._tracker.is_bw and (module.training or torch.is_grad_enabled())
        if counts:
            self._began()
            self.loop_has_autocast |= torch.is_autocast_enabled(self._lane.device_type)
        if module in self._twins and module is not self.model and not self._tracker.is_bw:
            self._copy_called(module)
        return _Begun(self._names[module], counts, torch.get_rng_state())

    def _end(self, begun: "_Begun", args: tuple[Any, ...], kwargs: dict[str, Any], output: Any, cast: bool) -> Any:
        if begun.counts:
            with unobserved():
                drew = not torch.equal(begun.random_state, torch.get_rng_state())
            autocast = self._current.saw_autocast
            self._ended(ModelCall(begun.name, args, kwargs, output, autocast, torch.is_grad_enabled(), drew))
        return _in_fp32(output) if cast else output


@dataclass(frozen=True)
class _Begun:
    name: str
    counts: bool
    random_state: Tensor


def _in_fp32(value: Any) -> Any:
    """The loss is computed outside our autocast, so it gets fp32 outputs."""
    return with_each_tensor(lambda each: each.float() if each.dtype in (torch.float16, torch.bfloat16) else each, value)
