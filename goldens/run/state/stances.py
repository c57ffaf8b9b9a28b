"""Sets torch.compile's stance without importing the compiler, which takes about as long as importing torch."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

from goldens.base.torch_private import COMPILER, compiling_everything, without_modes

_waiting: list[Callable[[], object]] = []
"""What begins each open block, outermost first, while the compiler has not been imported."""

_SWITCHES = 3
"""A stance is set when it is made, entered and left."""


def eager_stance() -> AbstractContextManager[None]:
    """Code that first meets torch.compile under a mode stays uncompiled afterwards, unless told to run eagerly."""
    return stance("force_eager")


def compiling_stance(draws: bool) -> AbstractContextManager[None]:
    """Code that the model compiles runs compiled, and never falls back on eager code."""
    return _with_compiler(partial(compiling_everything, draws))


def stance(name: str) -> AbstractContextManager[None]:
    """As `torch.compiler.set_stance`."""
    return _with_compiler(partial(_set_stance, name))


def _set_stance(name: str) -> AbstractContextManager[None]:
    if sys.version_info < (3, 12):
        # torch 2.6 drops a reference to None at each switch, and Python aborts once the last is gone.
        for _ in range(_SWITCHES):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(None))
    return torch.compiler.set_stance(name)


@contextmanager
def _with_compiler(context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Enter a context that needs the compiler. Until something imports that, nothing can be compiled, so it waits."""
    with ExitStack() as stack:

        def begin() -> None:
            stack.enter_context(context())

        if COMPILER in sys.modules:
            begin()
        else:
            if not _waiting:
                sys.meta_path.insert(0, _CompilerWatch)
                stack.callback(_stop_watching)
            _waiting.append(begin)
            stack.callback(_waiting.pop)
        yield


def _stop_watching() -> None:
    with suppress(ValueError):
        sys.meta_path.remove(_CompilerWatch)


class _CompilerWatch:
    """An import hook that sets the waiting stances as soon as the compiler has been imported."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != COMPILER or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_begin(module: ModuleType) -> None:
            with without_modes():
                execute(module)
            for begin in _waiting:
                begin()

        loader.exec_module = execute_and_begin
        return spec
