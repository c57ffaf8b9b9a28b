"""A process that runs users' code, so that the command outlives a crash."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar
from unittest import SkipTest

import torch

from goldens.base.errors import GoldenError
from goldens.capture.user_code import describe_exception

T = TypeVar("T")
Emit = Callable[[Any], Any]

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3.0
_EVENT, _RETURNED, _RAISED = range(3)
_starting = threading.Lock()


class Crashed(GoldenError):
    """The worker died. Its text completes "its process ...". The next call starts another."""


class Worker:
    def __init__(self, path: list[str] | None = None, prepare: Callable[[], None] | None = None) -> None:
        """`path` is the process's sys.path from its very start, in place of ours. `prepare` runs there first."""
        self._path, self._prepare = path, prepare
        self._process: Any = None
        self._busy = False
        self.cancelled = False
        """Set from another thread, to make a running call raise KeyboardInterrupt."""

    def call(self, function: Callable[..., T], *arguments: Any, on_event: Emit = lambda event: None) -> T:
        """Run `function(emit, *arguments)` there. What it emits reaches `on_event`, even if it then crashes."""
        conversation = self.converse(function, *arguments)
        try:
            while True:
                on_event(next(conversation))
        except StopIteration as end:
            return end.value

    def converse(self, function: Callable[..., T], *arguments: Any) -> Generator[Any, Any, T]:
        """Yield each event of `function(emit, *arguments)`. There, `emit` waits, and returns what is sent back."""
        self.start()
        self._busy = True
        message = (function, arguments)
        while True:
            with suppress(OSError):  # A dead worker shows on receiving.
                self._connection.send(message)
            kind, value, usable = self._receive()
            if kind != _EVENT:
                break
            message = yield value
        self._busy = False
        if not usable:
            self.close()
        if kind == _RAISED:
            raise value
        return value

    def start(self) -> None:
        if self._process is not None:
            return
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        # Not a daemon: those may not have children, as data loaders and ranks are.
        process = context.Process(target=_serve, args=(theirs, self._prepare), daemon=False)
        with _starting, theirs:
            ours = sys.path
            sys.path = ours if self._path is None else self._path
            try:
                process.start()
            finally:
                sys.path = ours
        self._process = process

    def ask_to_stop(self) -> None:
        """Lets several workers wind down at once, before each is closed."""
        if self._process is not None and not self._connection.closed:
            self._connection.close()
            if self._busy and self._process.is_alive() and os.name == "posix":
                os.kill(self._process.pid, signal.SIGINT)

    def close(self) -> int | None:
        """End the process and all that it started, and return its exit code."""
        process = self._process
        if process is None:
            return None
        try:
            self.ask_to_stop()
            deadline = time.monotonic() + _GRACE_SECONDS
            while process.is_alive() and time.monotonic() < deadline:
                time.sleep(0.01)
        finally:
            _kill_group(process.pid)
            process.kill()
            process.join()
            self._process = None
        return process.exitcode

    def _receive(self) -> tuple[int, Any, bool]:
        with suppress(EOFError, OSError):
            while not self.cancelled:
                # A forked child of the case keeps the pipe open, so silence may mean death.
                alive = self._process.is_alive()
                if self._connection.poll(_POLL_SECONDS):
                    return self._connection.recv()
                if not alive:
                    break
        if self.cancelled:
            raise KeyboardInterrupt
        self._busy = False
        raise Crashed(_cause(self.close() or 0))


def _cause(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name}" + (", perhaps for want of memory" if name == "SIGKILL" else "")


def _kill_group(leader: int) -> None:
    if os.name == "posix":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def _die_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(5 * _POLL_SECONDS)
    _kill_group(os.getpid())


def _serve(connection: Connection, prepare: Callable[[], None] | None) -> None:
    if os.name == "posix":
        os.setsid()  # Its own group, so that the cases' children can be ended with it.
        parent = multiprocessing.parent_process()
        threading.Thread(target=_die_with_parent, args=(parent and parent.pid,), daemon=True).start()
    os.dup2(2, 1)  # The command's stdout is its report alone, whatever a model prints.
    sys.stdout = sys.stderr
    faulthandler.enable(all_threads=False)
    if prepare:
        prepare()

    def emit(event: Any) -> Any:
        try:
            connection.send((_EVENT, event, True))
            return connection.recv()
        except (EOFError, OSError):  # The command has left. Only this exception passes through unittest.
            raise KeyboardInterrupt from None

    with suppress(EOFError, OSError, KeyboardInterrupt):
        while True:
            function, arguments = connection.recv()
            ending = _ending(function, emit, *arguments)
            connection.send((*ending, _is_usable()))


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
