"""`goldens show`: prints a golden, for people and for `git diff`."""

import argparse
import hashlib
import os
from pathlib import Path

from goldens.base.errors import DamagedGolden, MissingGolden
from goldens.base.wording import printable, record_command
from goldens.cli.workers.catalogue import read_catalogue
from goldens.cli.workers.pool import Pool
from goldens.diff.listing import describe_golden
from goldens.judge.golden import Golden
from goldens.store.files import load
from goldens.store.paths import file_stem, function_golden_name, goldens_folder, project_root


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="FILE-or-CASE", help="a golden's path, or a case's name (may hold *)")
    parser.add_argument(
        "--textconv", action="store_true", help="for git: describe a damaged file and exit 0, so that the diff goes on"
    )


def run(options: argparse.Namespace) -> int:
    if options.textconv:
        print(_for_git(Path(options.target)))
    else:
        print("\n\n".join(_listing(golden, path) for golden, path in _named(options.target)))
    return 0


def _named(target: str) -> list[tuple[Golden, Path]]:
    if os.path.isfile(target):
        return [(load(Path(target)), Path(target))]
    # Looking by name first saves importing the tests, and finds a golden whose case is gone.
    root = project_root(Path.cwd())
    for name in (f"{file_stem(target)}.h5", function_golden_name(target)):
        if (usual := goldens_folder(root) / name).exists():
            return [(load(usual), usual)]
    if target.endswith(".h5"):
        return [(load(Path(target)), Path(target))]
    with Pool() as pool:
        entries = read_catalogue(pool.first, [target]).entries
    if missing := [entry.recorded_as for entry in entries if not entry.path.exists()]:
        raise MissingGolden(printable(f"{missing[0]} has no golden yet. Record it: {record_command(missing[0])}"))
    return [(load(path, name), path) for path, name in {entry.path: entry.recorded_as for entry in entries}.items()]


def _for_git(path: Path) -> str:
    try:
        return _listing(load(path), path)
    except DamagedGolden as error:
        # git hands over a temporary copy, whose name would differ on every run.
        return f"This file{printable(str(error).removeprefix(str(path)))}\n{_checksum(path)}"


def _listing(golden: Golden, path: Path) -> str:
    return f"{describe_golden(golden)}\n{_checksum(path)}"


def _checksum(path: Path) -> str:
    """Shows a change that is too small for the printed digits."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return f"file digest: {digest.hexdigest()[:16]}"
