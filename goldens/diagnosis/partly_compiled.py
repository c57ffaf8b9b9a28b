"""Runs a model through only some stages of torch.compile, or with only some of its modules compiled."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import torch
from torch import nn

from goldens.base.torch_private import inductor_backend
from goldens.run.executors.eager import Executor, Forward
from goldens.run.subject.builder import Subject

INDUCTOR = "inductor"
BACKENDS = ("eager", "aot_eager", INDUCTOR)
"""Each adds one stage to the one before it."""


class PartlyCompiled(Executor):
    """Compiles the named modules with one of BACKENDS, and runs the rest eagerly. "" names the whole model."""

    name = "compiled"
    runs_fp64 = False

    def __init__(self, backend: str, modules: Sequence[str]) -> None:
        self.backend, self.modules = backend, modules

    def forward(self, subject: Subject) -> Forward:
        backend = inductor_backend(subject.case.compile or "default") if self.backend == INDUCTOR else self.backend
        torch.compiler.reset()
        if "" in self.modules:
            return super().forward(replace(subject, call=torch.compile(subject.call, backend=backend, dynamic=False)))
        with ExitStack() as stack:
            for module in map(subject.module.get_submodule, self.modules):
                compiled = torch.compile(module.forward, backend=backend, dynamic=False)
                stack.enter_context(mock.patch.object(module, "forward", compiled))
            return super().forward(subject)


def module_tree(subject: Subject) -> dict[str, list[str]]:
    """The children of each module. A container that has no forward pass gives way to its own children."""

    def children(name: str, module: nn.Module) -> Iterator[str]:
        for part, child in module.named_children():
            path = f"{name}.{part}" if name else part
            if type(child).forward is nn.Module.forward:
                yield from children(path, child)
            elif not isinstance(child, torch.jit.ScriptModule):
                yield path

    return {name: list(children(name, module)) for name, module in subject.module.named_modules()}
