"""Runs a command's work on the one case that it names, in a worker."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar
from unittest import SkipTest

from goldens.base.errors import GoldenError
from goldens.cli.workers.catalogue import read_catalogue
from goldens.cli.workers.pool import Job, Pool
from goldens.harness.cases.declared import Declared
from goldens.harness.fixtures import with_fixtures

T = TypeVar("T")


def for_one_case(options: argparse.Namespace, work: Callable[[argparse.Namespace, Declared], T], done: str) -> T:
    """Give what `work` returns for `options.case`. `done` says what it does to the case, such as "exported"."""
    with Pool() as pool:
        catalogue = read_catalogue(pool.first, [options.case])
        catalogue.print_problems()
        names = [entry.name for entry in catalogue.entries]
        if len(names) > 1:
            raise GoldenError(f"{options.case!r} matches {', '.join(names)}. Name one of them.")
        job: Job[T] = Job(names[0], with_fixtures, partial(work, options))
        pool.run(catalogue.source, [job])
    if isinstance(job.ending, SkipTest):
        raise GoldenError(f"{job.name} is skipped, so it was not {done}: {job.ending}")
    if isinstance(job.ending, GoldenError):
        raise job.ending
    return job.ending


def absolute_path(text: str) -> Path:
    """An argument's path. It is absolute, since a case's fixtures may change the working directory."""
    return Path(text).resolve()
