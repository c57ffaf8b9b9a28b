"""Follows the loop's calls of the model, and runs them under autocast in the lanes of mixed precision."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.module_tracker import ModuleTracker

from goldens.capture.trees import children_of, map_children
from goldens.capture.weights import parameters_of, plain_name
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


class CallWatch:
    """Tells `began` and `ended` of each call, apart from evaluation and the replays of activation checkpointing.

    `copy_called` is told of every call of a copy of the model, such as a teacher, whatever its mode.

    It leaves no hook on the model between calls, since loops copy and pickle their models.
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
        self._call: ExitStack | None = None
        self._saw_autocast = False
        self._tracker = ModuleTracker()
        self.loop_has_autocast = False
        """Whether the loop turned autocast on by itself."""
        self._learn(model)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with register_module_forward_pre_hook(self._before):
            try:
                yield
            finally:
                if self._call:  # KeyboardInterrupt passes the forward hooks by.
                    self._call.close()

    def follow(self, parameter: Tensor) -> None:
        """If this parameter belongs to a twin of the model, as after a resume, the twin is the model from now on."""
        for twin in self._twins:
            if any(parameter is own for own in twin.parameters()):
                self.model = twin

    def _learn(self, model: nn.Module) -> None:
        self._names.update({module: plain_name(name) for name, module in model.named_modules()})

    def _is_twin(self, module: nn.Module) -> bool:
        return type(module) is type(self.model) and parameters_of(module).keys() == parameters_of(self.model).keys()

    def _under_autocast(self) -> bool:
        device = self._lane.device_type
        return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == self._lane.dtype

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._call:  # Some trainers turn autocast on inside forward().
            self._saw_autocast = self._saw_autocast or self._under_autocast()
            return
        if module not in self._names:
            if not self._is_twin(module):
                return
            self._twins.add(module)
            self._learn(module)
        counts = not self._tracker.is_bw and (module.training or torch.is_grad_enabled())
        if counts:
            self._began()
        if module in self._twins and module is not self.model and not self._tracker.is_bw:
            self._copy_called(module)
        self._call = ExitStack()
        is_on = torch.is_autocast_enabled(self._lane.device_type)
        self.loop_has_autocast |= is_on and counts
        if casts := self._autocast and not is_on:
            self._call.enter_context(torch.autocast(self._lane.device_type, self._lane.dtype))
        self._saw_autocast = self._under_autocast()
        after = partial(self._after, counts, casts)
        self._call.enter_context(module.register_forward_hook(after, with_kwargs=True, always_call=True))

    def _after(
        self, counts: bool, casts: bool, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        assert self._call
        self._call.close()
        self._call = None
        if counts:
            call = ModelCall(self._names[module], args, kwargs, output, self._saw_autocast, torch.is_grad_enabled())
            self._ended(call)
        return _in_fp32(output) if casts else None


def _in_fp32(value: Any) -> Any:
    """The loss is computed outside our autocast, so it gets fp32 outputs."""
    if isinstance(value, Tensor):
        return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
    children = children_of(value)
    return value if children is None else map_children(lambda _, child: _in_fp32(child), value, children)
