"""Attaches hooks to a model's modules for the time of a run. No other file registers one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from goldens.run.subject.weights import plain_name

HookMaker = Callable[[str], Callable[..., Any]]
"""Given a module's name, makes its hook. It is made once, so torch.compile can trace a plain function."""


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """By the names that culprits have. A wrapper shares its name with the module inside, which comes later and wins."""
    return {plain_name(name): module for name, module in model.named_modules()}


@contextmanager
def hooked(modules: Mapping[str, nn.Module], after: HookMaker, before: HookMaker | None = None) -> Iterator[None]:
    """Hook each module that can be: a scripted one cannot.

    `after` gets the module, its arguments and its output. `before` gets the module, its arguments and its keywords,
    ahead of the model's own hooks. With it, `after` is also called if the module raises.
    """
    with ExitStack() as stack:
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                if before:
                    stack.enter_context(module.register_forward_pre_hook(before(name), with_kwargs=True, prepend=True))
                stack.enter_context(module.register_forward_hook(after(name), always_call=before is not None))
        yield
