"""Stops a command on Ctrl-C, SIGTERM or SIGHUP. It imports nothing heavy, so that it is in place before torch."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from types import FrameType

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class OnSignal(Enum):
    EXIT = auto()
    """Exit at once. For the imports at the start, which can swallow an exception and leave nothing to clean up."""
    RAISE = auto()
    """Raise KeyboardInterrupt."""
    WIND_DOWN = auto()
    """Only note the signal. The cases stop, and the command reports what it has. A second Ctrl-C raises."""


_received: list[signal.Signals] = []
_responses = [OnSignal.EXIT]


def received() -> signal.Signals | None:
    """The signal that asked this command to stop, if one did."""
    return _received[0] if _received else None


def farewell() -> tuple[str, int]:
    """The last line and the exit status of a command that was stopped."""
    cause = received() or signal.SIGINT
    return f"goldens: {'interrupted' if cause == signal.SIGINT else f'stopped by {cause.name}'}", 128 + cause


@contextmanager
def handling_signals(restore: bool) -> Iterator[None]:
    """Handle the signals inside the block. Unless `restore` is set, one that comes later ends the process silently."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    # A signal that is ignored stays so, as under nohup.
    ours = [number for number in _SIGNALS if in_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, _handle) for number in ours}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler if restore else signal.SIG_DFL)
        _received.clear()


@contextmanager
def responding(response: OnSignal) -> Iterator[None]:
    _responses.append(response)
    try:
        yield
    finally:
        _responses.pop()


def say_where(doing: str) -> None:
    """Name what was running. Whoever pressed Ctrl-C knows, but a CI log does not."""
    if received() not in (None, signal.SIGINT):
        print(f"goldens: it was {doing}", file=sys.stderr)


def _handle(number: int, frame: FrameType | None) -> None:
    _received.append(signal.Signals(number))
    if _responses[-1] is OnSignal.EXIT:
        line, status = farewell()
        os.write(2, f"{line}\n".encode())
        os._exit(status)
    # `timeout` signals both the command and its group, so only a second Ctrl-C means impatience.
    if _responses[-1] is OnSignal.RAISE or _received.count(signal.SIGINT) > 1:
        raise KeyboardInterrupt
