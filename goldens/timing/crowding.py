"""Measure how long this process's threads stood waiting for a core.

Threads that share a kernel wait for each other. When other work takes one of their cores, each such wait lasts a whole
time slice, so the workload with more parallel regions looks several times slower. More samples do not average that out.
"""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Linux alone has this folder.
_THREADS = Path("/proc/self/task")
# Threads also wait a moment whenever they wake on an idle machine, which would add up over many cores.
_HARMLESS_SHARE = 0.05
_LONGEST_SPIN_SECONDS = 0.05


class ThreadTimes(NamedTuple):
    """The seconds that a thread has spent on a core, and in the queue for one."""

    running: float
    waiting: float


def thread_times() -> dict[str, ThreadTimes]:
    """Return each thread's times so far, or nothing where the system does not tell them."""
    times = {}
    for thread, content in _read_for_each_thread("schedstat").items():
        running, waiting, _ = content.split()
        times[thread] = ThreadTimes(int(running) / 1e9, int(waiting) / 1e9)
    return times


def seconds_lost(before: Mapping[str, ThreadTimes], after: Mapping[str, ThreadTimes], seconds: float) -> float:
    """Return the most that waiting for cores can have added to a sample of `seconds`, taken between two readings."""
    new = ThreadTimes(0, 0)
    waits = [now.waiting - then.waiting for name, now in after.items() if now != (then := before.get(name, new))]
    if len(waits) < 2:  # A lone thread is interrupted alike in both workloads, and the median copes with that.
        return 0.0
    return min(seconds, sum(wait for wait in waits if wait > _HARMLESS_SHARE * seconds))


def wait_for_idle_threads() -> None:
    """Wait until torch's threads stop spinning after their last kernel, and leave the cores to another process."""
    deadline = time.monotonic() + _LONGEST_SPIN_SECONDS
    while _another_thread_runs() and time.monotonic() < deadline:
        time.sleep(0.001)


def _another_thread_runs() -> bool:
    own = str(threading.get_native_id())
    return any(thread != own and b"\nState:\tR" in status for thread, status in _read_for_each_thread("status").items())


def _read_for_each_thread(file_name: str) -> dict[str, bytes]:
    contents = {}
    for folder in _THREADS.glob("*"):
        with suppress(OSError):  # The thread has just ended, or the kernel keeps no such file.
            contents[folder.name] = (folder / file_name).read_bytes()
    return contents
