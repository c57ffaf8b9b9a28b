"""Decides where the fp64 runs that serve another lane are made."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from goldens.base.devices import has_fp64
from goldens.run.user_code import OutOfMemory

T = TypeVar("T")


def where_fp64_fits(device: str, run: Callable[[str], T], is_made: Callable[[T], bool] = lambda found: True) -> T:
    """Call `run(device)`. Call `run("cpu")` instead if the device has no fp64 or no room, or gives no run."""
    if device != "cpu" and has_fp64(device):
        with suppress(OutOfMemory):
            if is_made(found := run(device)):
                return found
    return run("cpu")
