"""Calls functions in another process, so that the command outlives a crash in a user's code."""

import math
import queue
import signal
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from unittest import SkipTest

import torch

from goldens.base.errors import GoldenError
from goldens.cli.workers import signals
from goldens.cli.workers.head_start import take_spare
from goldens.harness.process import Channel, Process, describe_exit
from goldens.run.user_code import describe_exception

T = TypeVar("T")

_EVENT, _RETURNED, _RAISED = range(3)
_channel: Channel
"""In a worker, its connection to the command."""


class Crashed(GoldenError):
    """The worker died or was ended. The text completes "its process ...". The next call starts another."""


class Worker:
    def __init__(self, path: list[str] | None = None, prepare: Callable[[], None] | None = None) -> None:
        """`path` is the process's sys.path from its very start, in place of ours. `prepare` runs there first."""
        self._path, self._prepare = path, prepare
        self._process: Process | None = None
        self._busy = False
        self.cancelled = False
        """Set from another thread, to make a running call raise KeyboardInterrupt."""

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        on_event: Callable[[Any], object] = lambda event: None,
        timeout: float = math.inf,
    ) -> T:
        """Run `function(*arguments)` there. What it emits reaches `on_event`, even if it then crashes."""
        conversation = self.converse(function, *arguments, timeout=timeout)
        try:
            while True:
                on_event(next(conversation))
        except StopIteration as end:
            return end.value

    def converse(
        self, function: Callable[..., T], *arguments: Any, timeout: float = math.inf
    ) -> Generator[Any, Any, T]:
        """Yield each event of `function(*arguments)`. There, `emit` waits, and returns what is sent back."""
        if cause := signals.received():
            raise Crashed(f"was stopped by {cause.name}")
        process, started = self.start(), time.monotonic()
        self._busy = True
        message = (function, arguments)
        while True:
            process.send(message)
            kind, value, usable = self._receive(process, started, timeout)
            if kind != _EVENT:
                break
            message = yield value
        self._busy = False
        if not usable:
            self.close()
        if kind == _RAISED:
            raise value
        return value

    def start(self) -> Process:
        if self._process is None:
            serve = partial(_serve, self._prepare)
            if self._path is None and (spare := take_spare()):
                spare.send(serve)
                self._process = spare
            else:
                self._process = Process(serve, self._path)
        return self._process

    def ask_to_stop(self) -> None:
        """Lets several idle workers wind down at once, before each is closed."""
        if self._process and not self._busy:
            self._process.ask_to_stop()

    def close(self) -> int:
        """End the process and all that it started, and return its exit status."""
        process, busy = self._process, self._busy
        self._process, self._busy = None, False
        # A busy process is killed: a library might swallow a milder request, and the golden would still be written.
        return process.close(gently=not busy) if process else 0

    def _receive(self, process: Process, started: float, timeout: float) -> tuple[int, Any, bool]:
        while not (self.cancelled or signals.received() or time.monotonic() - started > timeout):
            try:
                return process.receive()
            except queue.Empty:
                continue
            except EOFError:
                self._busy = False
                raise Crashed(describe_exit(self.close())) from None
        cause = signals.received()
        if not self.cancelled and cause != signal.SIGINT:
            process.print_stack()
        self.close()
        if self.cancelled:
            raise KeyboardInterrupt
        raise Crashed(f"was stopped by {cause.name}" if cause else f"ran past --timeout {timeout:g}")


def emit(event: Any) -> Any:
    """In a worker: send an event to the command, and return its answer."""
    _channel.send((_EVENT, event, True))
    try:
        return _channel.receive()
    except EOFError:  # The command has left. Only this exception passes through unittest.
        raise KeyboardInterrupt from None


def _serve(prepare: Callable[[], None] | None, channel: Channel) -> None:
    global _channel
    _channel = channel
    if prepare:
        prepare()
    with suppress(KeyboardInterrupt):
        while True:
            function, arguments = channel.receive()
            channel.send((*_ending(function, *arguments), _is_usable()))


def _ending(function: Callable[..., Any], *arguments: Any) -> tuple[int, Any]:
    """Exceptions travel as text, since a user's own may not unpickle."""
    try:
        return _RETURNED, function(*arguments)
    except SkipTest as error:
        return _RAISED, SkipTest(str(error))
    except GoldenError as error:
        return _RAISED, GoldenError(str(error))
    except Exception as error:
        return _RAISED, GoldenError(describe_exception(error))


def _is_usable() -> bool:
    """After an illegal access or a device-side assertion, every later CUDA call in the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
