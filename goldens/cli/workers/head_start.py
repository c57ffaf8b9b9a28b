"""Shortens a command's start, most of which is importing torch in the command and again in its first worker."""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from goldens.harness.process import Channel, Process

_spares: list[Process] = []


@contextmanager
def spare_process(module: str) -> Iterator[None]:
    """Start a process that imports `module` while this one does. It is ended afterwards, unless someone took it."""
    _spares.append(Process(partial(_import_and_wait, module)))
    try:
        yield
    finally:
        if spare := take_spare():
            spare.close(gently=False)


def take_spare() -> Process | None:
    """The spare process, if there is one. It waits to be sent its target."""
    with suppress(IndexError):
        return _spares.pop()
    return None


def import_for_good(module: str) -> None:
    """Import a module, and keep the garbage collector from ever searching all that now exists, at exit too."""
    gc.disable()
    try:
        importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _import_and_wait(module: str, channel: Channel) -> None:
    idle, channel.on_abandon = channel.on_abandon, partial(os._exit, 1)  # There is nothing to clean up yet.
    with suppress(Exception):  # The command meets the same error, and reports it.
        import_for_good(module)
    channel.on_abandon = idle
    channel.receive()(channel)
