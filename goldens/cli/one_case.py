"""Runs a command's work on the one case that it names, in a worker."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from unittest import SkipTest

from goldens.base.errors import GoldenError
from goldens.cli.workers.catalogue import read_catalogue
from goldens.cli.workers.pool import Pool
from goldens.cli.workers.worker import Emit
from goldens.harness.discovery.project import Found
from goldens.store.paths import project_root

T = TypeVar("T")


def for_one_case(options: argparse.Namespace, work: Callable[[Emit, Found, argparse.Namespace], T], done: str) -> T:
    """Give what `work` returns for `options.case`. `done` says what it does to the case, such as "exported"."""
    with Pool() as pool:
        catalogue = read_catalogue(pool.first, project_root(Path.cwd()), [options.case])
        catalogue.print_problems()
        names = [entry.name for entry in catalogue.entries]
        if len(names) > 1:
            raise GoldenError(f"{options.case!r} matches {', '.join(names)}. Name one of them.")
        (ending,) = pool.attempt_each(catalogue.source, work, {names[0]: options}).values()
    if isinstance(ending, SkipTest):
        raise GoldenError(f"{names[0]} is skipped, so it was not {done}: {ending}")
    if isinstance(ending, GoldenError):
        raise ending
    return ending


def absolute_path(text: str) -> Path:
    """An argument's path. It is absolute, since a case's fixtures may change the working directory."""
    return Path(text).resolve()
