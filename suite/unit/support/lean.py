"""Sends small models along the path of large ones."""

from contextlib import contextmanager
from unittest import mock


@contextmanager
def all_large():
    """Every model is large, as is every weight of 64 elements. A block holds a few rows, and ends inside one."""
    with (
        mock.patch("goldens.run.lean.sizes.LARGE_MODEL", 1),
        mock.patch("goldens.run.lean.sizes.LARGE_WEIGHT", 64),
        mock.patch("goldens.run.lean.sources._CPU_BLOCK", 100),
    ):
        yield
