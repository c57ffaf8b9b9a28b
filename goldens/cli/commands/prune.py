"""`goldens prune`: list the goldens whose case is gone."""

import argparse
import importlib.util
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from goldens.base.errors import GoldenError
from goldens.base.whole_files import TEMPORARY
from goldens.base.wording import counted
from goldens.cli.orphans import reasons_to_keep
from goldens.cli.workers.catalogue import Catalogue, read_catalogue
from goldens.cli.workers.pool import Pool
from goldens.cli.workers.worker import Crashed
from goldens.harness.declared_verbs import short_path
from goldens.store.files import load
from goldens.store.paths import FUNCTION_SUFFIX, goldens_folder, is_root, project_root

# A younger temporary file may belong to a recorder that is still writing.
_STALE_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--delete", action="store_true", help="delete the files that are listed")


def run(options: argparse.Namespace) -> int:
    with Pool() as pool:
        catalogue = read_catalogue(pool.first, None)
    folders = _folders(catalogue)
    function_goldens = [file for folder in folders for file in folder.glob(f"*{FUNCTION_SUFFIX}")]
    try:
        owned = _owned(catalogue, function_goldens)
    except GoldenError as error:
        raise GoldenError(
            f"{error}\nNot every case is known, so no golden can be called unowned, and nothing was deleted. "
            "Run this where every test file imports."
        ) from None
    if not owned and not (function_goldens and catalogue.project.files):
        raise GoldenError(
            f"No GoldenCase was found under {catalogue.source.root}, so nothing was deleted. Run this in the project."
        )
    unowned = list(_unowned(folders, owned))
    kept = reasons_to_keep(unowned, catalogue.source.root, catalogue.project.files)
    for file, reason in kept.items():
        print(f"Keeping {short_path(file)}: {reason}. If nothing reads it, delete it yourself.")
    files = [*(file for file in unowned if file not in kept), *_left_by_recorders(folders)]
    for file in files:
        if options.delete:
            try:
                file.unlink(missing_ok=True)
            except OSError as error:
                raise GoldenError(f"{short_path(file)} could not be deleted: {error.strerror}.") from error
        print(short_path(file))
    if not files:
        print("Every other golden belongs to a case." if kept else "Every golden belongs to a case.")
    elif options.delete:
        print(f"Deleted {counted(len(files), 'file')}.")
    else:
        print(f"No case owns {counted(len(files), 'file')}. To delete: goldens prune --delete")
    return 0


def _folders(catalogue: Catalogue) -> list[Path]:
    """The project's folders of goldens. One that belongs to another project is not ours to judge."""
    root = catalogue.source.root
    beside_tests = {goldens_folder(project_root(file.parent)) for file in catalogue.project.files}
    folders = {path.parent for path in catalogue.project.owned}
    folders |= {folder for folder in beside_tests if any(folder.glob(f"*{FUNCTION_SUFFIX}"))}
    return sorted({goldens_folder(root), *(folder for folder in folders if _is_ours(folder, root))})


def _owned(catalogue: Catalogue, function_goldens: list[Path]) -> set[Path]:
    """The goldens that have an owner. Raises GoldenError if there may be more."""
    project = catalogue.project
    # pytest has to be asked about its functions, and its settings may import a file that we could not.
    retried = project.unimportable if importlib.util.find_spec("pytest") else {}
    if unknown := [*project.skipped, *(problem for problem in project.problems if problem not in retried.values())]:
        raise GoldenError("\n".join(unknown))
    if not function_goldens and not retried:
        return project.owned
    if not importlib.util.find_spec("pytest"):
        raise GoldenError(f"{short_path(function_goldens[0])} belongs to a pytest function: pip install pytest")
    with Pool() as pool:  # A new process, so that conftest.py is imported before the test files.
        try:
            return project.owned | pool.first.call(_owned_under_pytest, function_goldens, list(retried))
        except GoldenError as error:
            cause = f"pytest's process {error}" if isinstance(error, Crashed) else str(error)
            raise GoldenError("\n".join([*retried.values(), cause])) from None


def _owned_under_pytest(function_goldens: list[Path], files: list[Path]) -> set[Path]:
    from goldens.harness.pytest.names import Collected, collect

    # A golden's name starts with its test's file, from the folder that holds data/goldens.
    tests = {golden: (golden.parents[2], load(golden).name) for golden in function_goldens}
    named = {root / name.partition("::")[0] for root, name in tests.values()}
    existing = sorted(file for file in {*named, *files} if file.is_file())
    collected = collect(existing) if existing else Collected()
    return collected.goldens | {golden for golden, test in tests.items() if collected.has_test_of(*test)}


def _unowned(folders: list[Path], owned_paths: set[Path]) -> Iterator[Path]:
    # By identity: an owned golden may be a link to another file, or differ in case from its name on disk.
    owned = set(map(_identity, owned_paths)) - {None}
    for folder in folders:
        for file in sorted(folder.glob("*.h5")):
            if file.is_file() and _identity(file) not in owned:
                yield file


def _left_by_recorders(folders: list[Path]) -> Iterator[Path]:
    for folder in folders:
        for file in sorted(folder.glob(TEMPORARY)):
            with suppress(FileNotFoundError):
                if time.time() - file.stat().st_mtime > _STALE_SECONDS:
                    yield file


def _is_ours(folder: Path, root: Path) -> bool:
    """In a project with no root marker, each folder of tests has goldens of its own."""
    return folder.is_relative_to(root) and not any(map(is_root, takewhile(lambda up: up != root, folder.parents)))


def _identity(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
