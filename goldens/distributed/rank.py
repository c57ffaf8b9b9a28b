"""What a rank that `launch` started does: it answers one job after another."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, NoReturn
from unittest import SkipTest

import torch.distributed as dist

from goldens.base.errors import CaseError, GoldenError
from goldens.base.wording import Advice, advising, current_advice
from goldens.distributed import world
from goldens.harness.cases.classes import declared_by, info_of, places_of
from goldens.harness.cases.declared import Declared
from goldens.harness.discovery.files import import_file
from goldens.harness.discovery.project import Found
from goldens.harness.fixtures import with_fixtures
from goldens.harness.process import Channel
from goldens.judge.golden import Golden
from goldens.run.user_code import describe_exception
from goldens.spec.lanes import Lane


@dataclass(frozen=True)
class Job:
    """One check. It gives the case by name, because a case holds functions, which cannot be sent to a process."""

    module: str
    file: Path
    owner: str
    case: str
    lane: Lane
    via: str
    golden: Golden
    search_path: list[str]
    folder: str
    advice: Advice | None

    @classmethod
    def of(cls, owner: type, case: str, lane: Lane, via: str, golden: Golden) -> "Job":
        info = info_of(owner)
        assert info
        # A class that a function made is known by the variable that holds it.
        name = next((name for file, name in places_of(owner) if file == info.file), owner.__qualname__)
        if _variable(sys.modules.get(info.module), name) is not owner or not info.file.is_file():
            raise CaseError(f"{case}: the ranks import the case, so define its class at the top level of a file.")
        return cls(info.module, info.file, name, case, lane, via, golden, sys.path, os.getcwd(), current_advice())


@dataclass(frozen=True)
class Stopped:
    """The message of a rank that is about to exit."""

    message: str


def serve(store: Path, channel: Channel) -> NoReturn:
    """Join the other ranks through the file `store`, and answer jobs until the parent leaves."""

    def leave() -> NoReturn:
        """Exit even in the middle of a collective operation."""
        with suppress(OSError):
            store.unlink(missing_ok=True)
            store.parent.rmdir()
        os._exit(1)

    def abort(message: str) -> NoReturn:
        channel.send(Stopped(message))
        os._exit(world.ABORTED)

    channel.on_abandon = leave
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    world.start(store=dist.FileStore(str(store), size), rank=rank, world_size=size)
    ranks = world.join(abort=abort)
    while True:
        try:
            job = channel.receive()
        except EOFError:
            leave()
        try:
            with ranks.in_step(job.case), advising(job.advice):
                outcome = _outcome(job)
            channel.send(outcome)
        except (GoldenError, SkipTest) as error:
            channel.send(error)
        except Exception as error:
            channel.send(CaseError(f"{job.case}: on the ranks, it raised {describe_exception(error)}"))


def _variable(module: object, dotted_name: str) -> Any:
    return reduce(lambda holder, name: getattr(holder, name, None), dotted_name.split("."), module)


def _outcome(job: Job) -> object:
    """The check's result or error. The class's fixtures run here too, since its functions may need them."""

    def run(declared: Declared) -> object:
        check = next(check for check in declared.checks if (check.lane, check.via) == (job.lane, job.via))
        try:
            return check.run(job.golden)
        except (GoldenError, SkipTest) as error:
            return error

    sys.path[:] = job.search_path
    os.chdir(job.folder)
    owner = _variable(import_file(job.file, job.module), job.owner)
    for declared in declared_by(owner):
        if declared.case.name == job.case:
            return with_fixtures(Found(declared, owner), run)
    raise CaseError(f"{job.case}: the ranks import the case, but importing {job.file} does not declare it.")
