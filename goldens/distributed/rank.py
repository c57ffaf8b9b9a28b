"""A rank that `launch` started: it reads jobs from standard input and answers on standard output."""

import importlib
import importlib.util
import os
import pickle
import queue
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NoReturn
from unittest import SkipTest

import torch.distributed as dist

from goldens.base.errors import CaseError, GoldenError
from goldens.capture.user_code import describe_exception
from goldens.distributed import world
from goldens.distributed.launch import Job, Stopped
from goldens.harness.declared import Declared
from goldens.harness.discovery import Found
from goldens.harness.fixtures import with_fixtures
from goldens.harness.golden_case import declared_by


def _module(job: Job) -> ModuleType:
    if job.module != "__main__" and (job.module in sys.modules or _importable(job.module)):
        return importlib.import_module(job.module)
    # A script, or a file that the test runner loaded by its path.
    name = f"goldens_case_{abs(hash(job.file))}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, job.file)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _importable(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


def _outcome(job: Job) -> object:
    """The check's result or error. The class's fixtures run here too, since its hooks may need them."""

    def run(declared: Declared) -> object:
        check = next(check for check in declared.checks if (check.lane, check.via) == (job.lane, job.via))
        try:
            return check.run(job.golden)
        except (GoldenError, SkipTest) as error:
            return error

    sys.path[:] = job.search_path
    os.chdir(job.folder)
    owner: Any = _module(job)
    for name in job.owner.split("."):
        owner = getattr(owner, name, None)
    for declared in declared_by(owner) if owner else []:
        if declared.case.name == job.case:
            return with_fixtures(Found(declared, owner, Path(job.file)), run)
    raise CaseError(f"{job.case}: the ranks import the case, but importing {job.file} does not declare it.")


def _listen(pipe: IO[bytes], jobs: "queue.SimpleQueue[Job]", store: Path) -> None:
    """Ends this rank when its parent is gone, even in the middle of a collective operation."""
    try:
        while True:
            jobs.put(pickle.load(pipe))
    finally:
        with suppress(OSError):
            store.unlink(missing_ok=True)
            store.parent.rmdir()
        os._exit(1)


def main(store: Path) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and ends the ranks.
    questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # The model's own prints and breakpoints must not touch these pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(questions, jobs, store), daemon=True).start()

    def answer(value: object) -> None:
        sys.stdout.flush()
        answers.write(pickle.dumps(value))
        answers.flush()

    def abort(message: str) -> NoReturn:
        answer(Stopped(message))
        os._exit(world.ABORTED)

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    world.start(store=dist.FileStore(str(store), size), rank=rank, world_size=size)
    ranks = world.join(abort=abort)
    while True:
        job = jobs.get()
        try:
            with ranks.in_step(job.case):
                outcome = _outcome(job)
            answer(outcome)
        except (GoldenError, SkipTest) as error:
            answer(error)
        except Exception as error:
            answer(CaseError(f"{job.case}: on the ranks, it raised {describe_exception(error)}"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
