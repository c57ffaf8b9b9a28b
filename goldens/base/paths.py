"""Paths as they are shown to the user."""

import os


def relative_path(path: str | os.PathLike[str], start: str | os.PathLike[str] = os.curdir) -> str:
    """The path as seen from `start`. On Windows, one on another drive has no such form, and stays whole."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.abspath(path)
