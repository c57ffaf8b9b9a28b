"""`goldens prune`: list the goldens that no case owns."""

import argparse
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from goldens.base.errors import GoldenError
from goldens.base.wording import counted
from goldens.cli.catalogue import Catalogue, read_catalogue
from goldens.cli.pool import Pool
from goldens.harness.running import short_path
from goldens.store.paths import goldens_folder, is_root, project_root

# A younger temporary file may belong to a recorder that is still writing.
_STALE_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--delete", action="store_true", help="delete the files that are listed")


def run(options: argparse.Namespace) -> int:
    with Pool() as pool:
        catalogue = read_catalogue(pool.first, project_root(Path.cwd()), None)
    catalogue.print_problems()
    if catalogue.problems or catalogue.skipped:
        raise GoldenError(
            "Not every case is known, so no golden can be called unowned, and nothing was deleted. "
            "Run this where every test file imports."
        )
    if not catalogue.entries:
        raise GoldenError(
            f"No GoldenCase was found under {catalogue.source.root}, so nothing was deleted. Run this in the project."
        )
    files = list(_unowned(catalogue))
    for file in files:
        if options.delete:
            try:
                file.unlink(missing_ok=True)
            except OSError as error:
                raise GoldenError(f"{short_path(file)} could not be deleted: {error.strerror}.") from error
        print(short_path(file))
    if not files:
        print("Every golden belongs to a case.")
    elif options.delete:
        print(f"Deleted {counted(len(files), 'file')}.")
    else:
        print(f"No case owns {counted(len(files), 'file')}. To delete: goldens prune --delete")
    return 0


def _unowned(catalogue: Catalogue) -> Iterator[Path]:
    root = catalogue.source.root
    # By identity: an owned golden may be a link to another file, or differ in case from its name on disk.
    owned = {_identity(entry.path) for entry in catalogue.entries} - {None}
    # A case that is imported from another project does not make that project's folder ours to judge.
    folders = {entry.path.parent for entry in catalogue.entries if _is_ours(entry.path.parent, root)}
    for folder in sorted({goldens_folder(root), *folders}):
        for file in sorted(folder.glob("*.h5")):
            if file.is_file() and _identity(file) not in owned:
                yield file
        for file in sorted(folder.glob(".goldens-*.tmp")):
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
