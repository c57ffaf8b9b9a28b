"""`goldens diff`: compares two goldens, or the work tree's with a revision's."""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

from goldens.base.errors import GoldenError
from goldens.base.wording import counted, printable
from goldens.cli.git import git, resolve_revision
from goldens.diff.difference import difference
from goldens.diff.report import describe_difference
from goldens.judge.golden import Golden
from goldens.store.files import load, parse
from goldens.store.paths import goldens_folder, project_root

_SAME = "no change beyond rounding"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "goldens diff [REV]\n       goldens diff OLD.h5 NEW.h5"
    parser.add_argument("old", nargs="?", default="HEAD", metavar="REV", help="a git revision (HEAD), or the old file")
    parser.add_argument("new", nargs="?", metavar="NEW.h5", help="the new file")


def run(options: argparse.Namespace) -> int:
    if options.new is not None:
        change = difference(load(Path(options.old)), load(Path(options.new)))
        print("\n".join(describe_difference(change)) or _SAME)
        return int(bool(change))
    if options.old.endswith(".h5"):
        raise GoldenError(f"{options.old} needs a second file to be compared with. For one file: goldens show FILE")
    return _against(project_root(Path.cwd()), options.old)


def _against(root: Path, rev: str) -> int:
    commit, folder = resolve_revision(root, rev), goldens_folder(root)
    listed = git(root, "ls-tree", "-r", "-z", "--name-only", commit, "--", folder.relative_to(root).as_posix())
    committed = {name for name in map(os.fsdecode, listed.split(b"\0")) if name.endswith(".h5")}
    present = {path.relative_to(root).as_posix() for path in folder.rglob("*.h5")}
    if not committed and not present:
        raise GoldenError(f"There are no goldens in {folder}, now or at {rev}. Record some: goldens record")
    tally: Counter[str] = Counter()
    widened = 0
    for name in sorted(committed | present):
        try:
            old = parse(_committed(root, commit, name), f"{name} at {rev}") if name in committed else None
            new = load(root / name) if name in present else None
        except GoldenError as error:
            print(f"goldens: {printable(str(error))}", file=sys.stderr)
            tally["unreadable"] += 1
            continue
        change = difference(old, new) if old and new else None
        status = "added" if old is None else "removed" if new is None else "changed" if change else "unchanged"
        tally[status] += 1
        if status != "unchanged" and (golden := new or old):
            print(printable(f"{golden.name}: {status} ({name})"))
            print("\n".join(f"  {line}" for line in (describe_difference(change) if change else [_extent(golden)])))
        widened += len(change.widened) if change else 0
    summary = ", ".join(f"{count} {status}" for status, count in sorted(tally.items()))
    print(printable(f"Against {rev}: {summary}; {counted(widened, 'tolerance')} widened"))
    return 2 if tally["unreadable"] else int(tally["unchanged"] < tally.total())


def _committed(root: Path, commit: str, name: str) -> bytes:
    data = git(root, "cat-file", "blob", f"{commit}:./{name}")
    if data.startswith(b"version https://git-lfs"):
        return git(root, "cat-file", "--filters", f"{commit}:./{name}")
    return data


def _extent(golden: Golden) -> str:
    """A golden with no counterpart has no widening to flag, so its own widen= is shown."""
    widen = "".join(f"; WIDENED {pattern} {factor:g}x" for pattern, factor in golden.options.widen.items())
    return printable(f"lanes {', '.join(golden.precisions)}{widen}")
