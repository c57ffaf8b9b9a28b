"""Finds the tensors that a model holds outside its parameters and buffers. `.to(device)` does not move them."""

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from goldens.base.errors import ModelError
from goldens.base.wording import some_of
from goldens.run.subject.functions import bound_values
from goldens.run.subject.weights import plain_name

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_MIXED_DEVICES = re.compile(
    r"two devices|same device|different devices|different from other tensors|cpu tensor\?"
    r"|(?=.*cuda).*type .* should be the same|must be (a|on) CUDA",
    re.IGNORECASE,
)
_MOST_NAMED = 3


def loose_tensors(model: nn.Module, call: Callable[..., Any]) -> dict[str, tuple[Tensor, object]]:
    """Each tensor in a plain attribute or a closure, by name, with the module that holds it or else None."""
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    places: list[tuple[str, Any, object]] = [
        (plain_name(f"{prefix}.{name}" if prefix else name), value, module)
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _MODULE_INTERNALS
    ]
    places += [(name, tensor, None) for name, tensor in closure_tensors(call).items()]
    return {
        path: (tensor, holder)
        for name, value, holder in places
        for path, tensor in _tensors_in(name, value)
        if id(tensor) not in registered
    }


def closure_tensors(call: Callable[..., Any]) -> dict[str, Tensor]:
    """The tensors that a function closes over, or that a partial was given."""
    return {path: tensor for name, value in bound_values(call) for path, tensor in _tensors_in(name, value)}


def _tensors_in(name: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif depth and isinstance(value, list | tuple | dict):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, Tensor | list | tuple | dict):
                yield from _tensors_in(f"{name}[{key!r}]", child, depth - 1)


@contextmanager
def naming_unmoved_tensors(model: nn.Module, call: Callable[..., Any], device_type: str) -> Iterator[None]:
    """Add the likely cause and its fix to torch's error about tensors on two devices."""
    try:
        yield
    except ModelError as error:
        cause = error.__cause__
        if device_type == "cpu" or cause is None or not _MIXED_DEVICES.search(str(cause)):
            raise
        raise ModelError(f"{error}. {_advice(model, call, cause)}") from cause


def _advice(model: nn.Module, call: Callable[..., Any], cause: BaseException) -> str:
    # A scalar on the CPU mixes with any device.
    unmoved = {name: holder for name, (t, holder) in loose_tensors(model, call).items() if t.is_cpu and t.dim()}
    if not unmoved:
        return "Make new tensors with device=x.device, and register those that the model keeps as buffers"
    running = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(cause.__traceback__)]
    innermost = next((module for module in reversed(running) if isinstance(module, nn.Module)), None)
    names = [name for name, holder in unmoved.items() if holder is innermost] or list(unmoved)
    listed = some_of(names, _MOST_NAMED)
    if unmoved[names[0]] is None:
        return f"A tensor in a closure stays on the CPU: {listed}. Pass it as an input, or make it a module's buffer"
    attribute = names[0].partition("[")[0].rpartition(".")[2]
    return (
        f"A tensor in a plain attribute stays on the CPU: {listed}. "
        f"Register it: self.register_buffer({attribute!r}, ..., persistent=False)"
    )
