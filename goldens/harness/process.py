"""Starts a Python process that runs users' code, and exchanges objects with it. Commands and ranks both use it."""

import faulthandler
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, NoReturn, TypeAlias

POLL_SECONDS = 0.1
_GRACE_SECONDS = 3.0
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {__name__} import _main; _main()"

Inbox: TypeAlias = "queue.SimpleQueue[tuple[Process, bytes | None]]"
"""Holds the pickled messages of one or more processes. None means that a process closed its pipe."""


class Process:
    """A new interpreter that calls `target(channel)`. It ends when this process does, and so do its children.

    `search_path` is its sys.path, by default ours. `environment` replaces ours. Several processes may share an `inbox`.
    """

    def __init__(
        self,
        target: "Callable[[Channel], object]",
        search_path: Sequence[str] | None = None,
        environment: Mapping[str, str] | None = None,
        inbox: "Inbox | None" = None,
    ) -> None:
        folders = map(os.path.abspath, sys.path if search_path is None else search_path)
        # In a session of its own, Ctrl-C does not reach it, and its children can be ended with it.
        self._process = subprocess.Popen(
            [sys.executable, *["-B"] * sys.dont_write_bytecode, "-c", _BOOTSTRAP, *folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )
        self.inbox: Inbox = inbox or queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True).start()
        self.send(target)

    def send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # A dead process is noticed on receiving.
            _write(self._process.stdin, message)

    def receive(self) -> Any:
        """Return the next message. Raises queue.Empty after a short wait, and EOFError if the process has died."""
        ended = self.exit_status() is not None
        try:
            _, data = self.inbox.get(timeout=POLL_SECONDS)
        except queue.Empty:
            if not ended:
                raise
            data = None  # A child that it forked keeps the pipe open.
        if data is None:
            raise EOFError
        return pickle.loads(data)

    def exit_status(self, wait_seconds: float = 0) -> int | None:
        """None while it runs, and minus the signal's number if a signal killed it."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(wait_seconds)
        return self._process.returncode

    def print_stack(self) -> None:
        """Make the process print, on standard error, where it is."""
        if os.name == "posix":
            self._process.send_signal(signal.SIGUSR1)
            time.sleep(2 * POLL_SECONDS)

    def ask_to_stop(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def close(self, gently: bool = True) -> int:
        """End the process and all that it started, and return its exit status. If `gently`, it may clean up first."""
        try:
            if gently:
                self.ask_to_stop()
                self.exit_status(_GRACE_SECONDS)
        finally:
            _kill_group(self._process.pid)
            self._process.kill()
            self.ask_to_stop()
        return self._process.wait()

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self.inbox.put((self, pickle.load(pipe)))
        self.inbox.put((self, None))


class Channel:
    """The started process's end of the connection."""

    def __init__(self) -> None:
        incoming, self._outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        # A model's own prints and breakpoints must not touch these pipes, nor the command's standard output.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        self.on_abandon: Callable[[], object] = lambda: None
        """Called from another thread when the parent has left."""
        self._messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(incoming,), daemon=True).start()

    def send(self, message: object) -> None:
        try:
            _write(self._outgoing, message)
        except OSError:
            _die()

    def receive(self) -> Any:
        """Wait for the next message. Raises EOFError once the parent has left."""
        if (data := self._messages.get()) is None:
            self._messages.put(None)
            raise EOFError
        return pickle.loads(data)

    def _listen(self, pipe: IO[bytes]) -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._messages.put(pickle.load(pipe))
        self._messages.put(None)
        self.on_abandon()
        time.sleep(_GRACE_SECONDS)  # An idle process exits by itself meanwhile.
        _die()


def describe_exit(status: int) -> str:
    """Completes "its process ..."."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}" + (", perhaps for want of memory" if name == "SIGKILL" else "")


def _write(pipe: IO[bytes], message: object) -> None:
    # Pickled twice, so that the listening thread gets plain bytes and never imports a module.
    pipe.write(pickle.dumps(pickle.dumps(message)))
    pipe.flush()


def _kill_group(leader: int) -> None:
    if os.name == "posix":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def _die() -> NoReturn:
    _kill_group(os.getpid())
    os._exit(1)


def _main() -> None:
    channel = Channel()
    faulthandler.enable(all_threads=False)
    if os.name == "posix":
        faulthandler.register(signal.SIGUSR1)
    with suppress(EOFError):
        channel.receive()(channel)
