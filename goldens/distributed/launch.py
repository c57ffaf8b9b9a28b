"""Starts ranks on this machine, and keeps them for the next check: importing torch is most of the cost."""

import atexit
import os
import pickle
import queue
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from goldens.base.errors import CaseError, GoldenError
from goldens.distributed.world import ABORTED, require_devices
from goldens.judge.golden import Golden
from goldens.spec.lanes import Lane
from goldens.workflows.checking import Result


@dataclass(frozen=True)
class Job:
    """One check, by name: a case holds functions, which do not travel between processes."""

    module: str
    file: str
    owner: str
    case: str
    lane: Lane
    via: str
    golden: Golden
    search_path: list[str]
    folder: str

    @classmethod
    def of(cls, owner: type, case: str, lane: Lane, via: str, golden: Golden) -> "Job":
        file = getattr(sys.modules.get(owner.__module__), "__file__", None)
        if "<locals>" in owner.__qualname__ or file is None:
            raise CaseError(f"{case}: the ranks import the case, so define its class at the top level of a file.")
        return cls(owner.__module__, file, owner.__qualname__, case, lane, via, golden, sys.path, os.getcwd())


@dataclass(frozen=True)
class Stopped:
    """A rank's last word."""

    message: str


class _Ranks:
    def __init__(self, count: int) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="goldens-ranks-")
        self._answers: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self.processes: list[subprocess.Popen[bytes]] = []
        loopback = "lo0" if any(name == "lo0" for _, name in socket.if_nameindex()) else "lo"
        environment = (
            {"OMP_NUM_THREADS": "1"}
            | os.environ
            | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "WORLD_SIZE": str(count)}
            | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        )
        command = [sys.executable, "-m", "goldens.distributed.rank", str(Path(self._folder.name, "store"))]
        for rank in range(count):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment | place)
            self.processes.append(process)
            threading.Thread(target=self._listen, args=(rank, process.stdout), daemon=True).start()

    def _listen(self, rank: int, pipe: IO[bytes]) -> None:
        with pipe, suppress(Exception):
            while True:
                self._answers.put((rank, pickle.load(pipe)))
        self._answers.put((rank, None))

    def ask(self, job: Job) -> Result | Exception:
        """What all ranks answered. Raises as soon as one of them cannot."""
        for process in self.processes:
            assert process.stdin
            with suppress(OSError):  # Its listener reports a dead rank.
                pickle.dump(job, process.stdin)
                process.stdin.flush()
        for _ in self.processes:
            rank, answer = self._answers.get()
            if answer is None or isinstance(answer, Stopped):
                raise GoldenError(f"{job.case} [{job.lane} {job.via}]: {self._cause(rank, answer)}")
        return answer

    def _cause(self, rank: int, answer: Stopped | None) -> str:
        # A death breaks the others' connections, and their complaint may arrive first.
        for index, process in enumerate(self.processes):
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=5 if index == rank else 0.2)
            status = process.returncode
            if status is not None and (status != ABORTED or (index == rank and not answer)):
                how = f"signal {-status}" if status < 0 else f"exit status {status}"
                return f"rank {index} of {len(self.processes)} died with {how}. What it printed is on standard error."
        return answer.message if answer else f"rank {rank} gave an answer that cannot be read."

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()
            assert process.stdin
            with suppress(OSError):
                process.stdin.close()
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
