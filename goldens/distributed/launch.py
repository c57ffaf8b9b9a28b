"""Starts ranks on this machine, and keeps them for the next check: importing torch is most of the cost."""

import atexit
import os
import pickle
import queue
import socket
import sys
import tempfile
from functools import partial
from pathlib import Path

from goldens.base.errors import GoldenError
from goldens.checking.result import Result
from goldens.distributed.rank import Job, Stopped, serve
from goldens.distributed.world import ABORTED, require_devices
from goldens.harness.process import Inbox, Process, describe_exit


def loopback_interface() -> str:
    """The name under which gloo finds the interface that no other machine can reach."""
    if sys.platform == "win32":
        return "Loopback Pseudo-Interface 1"
    return "lo0" if any(name == "lo0" for _, name in socket.if_nameindex()) else "lo"


class _Ranks:
    def __init__(self, count: int) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="goldens-ranks-")
        self._inbox: Inbox = queue.SimpleQueue()
        loopback = loopback_interface()
        environment = (
            {"OMP_NUM_THREADS": "1"}
            | os.environ
            | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "WORLD_SIZE": str(count)}
        )
        target = partial(serve, Path(self._folder.name, "store"))
        self.processes = [
            Process(target, environment=environment | {"RANK": rank, "LOCAL_RANK": rank}, inbox=self._inbox)
            for rank in map(str, range(count))
        ]

    def ask(self, job: Job) -> Result | Exception:
        """What all ranks answered. Raises as soon as one of them cannot."""
        for process in self.processes:
            process.send(job)
        return [self._next_answer(job) for _ in self.processes][-1]

    def _next_answer(self, job: Job) -> Result | Exception:
        process, data = self._inbox.get()
        answer = pickle.loads(data) if data else None
        if answer is None or isinstance(answer, Stopped):
            raise GoldenError(f"{job.case} [{job.lane} {job.via}]: {self._cause(process, answer)}")
        return answer

    def _cause(self, first: Process, answer: Stopped | None) -> str:
        # A death breaks the others' connections, and their complaint may arrive first.
        for rank, process in enumerate(self.processes):
            status = process.exit_status(5 if process is first else 0.2)
            if status is not None and (status != ABORTED or (process is first and not answer)):
                return (
                    f"rank {rank} of {len(self.processes)} {describe_exit(status)}. "
                    "What it printed is on standard error."
                )
        return answer.message if answer else f"rank {self.processes.index(first)} closed its connection."

    def close(self) -> None:
        for process in self.processes:
            process.close(gently=False)
        self._folder.cleanup()


_running: dict[tuple[int, int], _Ranks] = {}
"""By the id of the process that started them, since a forked child inherits this, and by their number."""


def check(job: Job, ranks: int) -> Result:
    require_devices(job.lane.device_type, ranks)
    key = os.getpid(), ranks
    if key not in _running:
        _running[key] = _Ranks(ranks)
    try:
        answer = _running[key].ask(job)
    except BaseException:
        _running.pop(key).close()
        raise
    if isinstance(answer, Exception):
        raise answer
    return answer


@atexit.register
def close_all() -> None:
    for key in [key for key in _running if key[0] == os.getpid()]:
        _running.pop(key).close()
