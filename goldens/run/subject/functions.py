"""Finds the weights of a model that is a function, a bound method or a partial."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from goldens.base.errors import CaseError


def require_runnable(call: Any, given_as: str, verb: str) -> None:
    """Raise unless it is a module or a function. The error begins with `given_as`, and its advice with `verb`."""
    if not callable(call):
        raise CaseError(f"{given_as} a {type(call).__name__}. {verb} the module or function itself, not its result.")
    if isinstance(call, type) and issubclass(call, nn.Module | torch.autograd.Function):
        remedy = f"{call.__name__}(...)" if issubclass(call, nn.Module) else f"{call.__name__}.apply"
        raise CaseError(f"{given_as} the class {call.__name__}. {verb} {remedy}.")


def as_module(call: Callable[..., Any], through_methods: bool = True) -> tuple[nn.Module, Callable[..., Any]]:
    """The module that holds a callable's weights, and what to call to run it.

    With `through_methods`, a closure that holds a bound method, such as `lm.generate`, holds its module too.
    """
    behind = _modules_behind(call, through_methods)
    if len(behind) == 1:
        (module,) = behind.values()
        return module, call
    wrapper = _Function(call, behind)
    return wrapper, wrapper


def roots_of(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that the user made, given what `as_module` returned."""
    if isinstance(module, _Function):
        return [root for closure in module.children() for root in closure.children()]
    return [module]


def parameter_names(call: Callable[..., Any]) -> list[str]:
    """The names of a model's positional parameters, given the callable that `as_module` returned."""
    call = call.function if isinstance(call, _Function) else call
    try:
        parameters = inspect.signature(getattr(call, "forward", call)).parameters.values()
    except (TypeError, ValueError):  # It is built in.
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


class _Function(nn.Module):
    """A plain function as a model. Its only weights are those of the modules that it closes over."""

    def __init__(self, function: Callable[..., Any], modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.function = function
        if modules:
            self.closure = nn.Module()
        for name, module in modules.items():
            self.closure.add_module(f"{name}_" if hasattr(self.closure, name) else name, module)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _modules_behind(call: Any, through_methods: bool) -> dict[str, nn.Module]:
    """The modules of a bound method, a partial or a closure. Unseen, their gradients would go unchecked."""
    if isinstance(call, partial):
        arguments = {str(index): value for index, value in enumerate(call.args)} | call.keywords
        return _modules_behind(call.func, through_methods) | {
            name: m for name, m in arguments.items() if isinstance(m, nn.Module)
        }
    if inspect.isfunction(call):
        cells = dict(bound_values(call))
        found = {name: value for name, value in cells.items() if isinstance(value, nn.Module)}
        for name, value in cells.items():
            if through_methods and inspect.ismethod(value) and isinstance(value.__self__, nn.Module):
                held = (module for outer in found.values() for module in outer.modules())
                found |= {} if any(module is value.__self__ for module in held) else {name: value.__self__}
        return found
    owner = call if isinstance(call, nn.Module) else getattr(call, "__self__", None)
    return {"self": owner} if isinstance(owner, nn.Module) else {}


def bound_values(call: Any) -> Iterator[tuple[str, Any]]:
    """What a function closes over, or what a partial was given, by name."""
    function = getattr(call, "function", call)
    if isinstance(function, partial):
        yield from ((f"argument {index}", value) for index, value in enumerate(function.args))
        yield from function.keywords.items()
        yield from bound_values(function.func)
    elif inspect.isfunction(function):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # A variable that was never assigned.
                yield name, cell.cell_contents
