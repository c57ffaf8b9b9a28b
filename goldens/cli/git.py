"""Runs git for the commands that compare with a revision."""

import subprocess
from pathlib import Path

from goldens.base.errors import GoldenError


def git(root: Path, *args: str) -> bytes:
    """What git prints when run in `root`."""
    done = _run(root, *args)
    if done.returncode:
        _require_repository(root)
        raise GoldenError(f"`git {' '.join(args)}` failed in {root}: {_complaint(done)}")
    return done.stdout


def resolve_revision(root: Path, rev: str) -> str:
    """The full hash of the commit that `rev` names. Unlike `rev`, it cannot be read as an option or a path."""
    _require_repository(root)
    if not rev.startswith("-") and "\0" not in rev:
        # Two steps, because a suffix would become part of the pattern in a revision such as ":/fix".
        named = _run(root, "rev-parse", "--verify", "--quiet", rev).stdout.decode().strip()
        if named.isalnum():
            commit = _run(root, "rev-parse", "--verify", "--quiet", f"{named}^{{commit}}")
            if commit.returncode == 0:
                return commit.stdout.decode().strip()
    if rev == "HEAD":
        raise GoldenError(f"The git repository at {root} has no commit yet. Commit first.")
    raise GoldenError(
        f"{rev!r} is not a revision of the git repository at {root}. "
        "Name a branch, tag or commit; in a shallow clone, fetch it first."
    )


def _require_repository(root: Path) -> None:
    done = _run(root, "rev-parse", "--show-toplevel")
    if done.returncode:
        raise GoldenError(
            f"{root} is not in a git repository that git can use ({_complaint(done)}). "
            "Run this command in a checkout of the project."
        )


def _run(root: Path, *args: str) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["git", "-C", str(root), *args], stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise GoldenError(f"This command needs git, which did not start ({error}). Install it, or fix PATH.") from None


def _complaint(done: subprocess.CompletedProcess[bytes]) -> str:
    return " ".join(done.stderr.decode(errors="replace").split()) or f"exit status {done.returncode}"
