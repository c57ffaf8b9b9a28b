"""The files that reports are written to. An old report never outlives a new run, and none is left half written."""

import os
from pathlib import Path

from goldens.base.errors import GoldenError
from goldens.base.whole_files import replacing, writing


def discard_report(file: str) -> None:
    """Remove the report of an earlier run, so that nobody takes it for this run's."""
    if Path(file).is_dir():
        raise GoldenError(f"{file} is a folder. Give the report a file's name.")
    if not _is_stream(file):
        with writing(file):
            Path(os.path.realpath(file)).unlink(missing_ok=True)


def write_report(file: str, text: str) -> None:
    """Write the whole report or none of it."""
    with writing(file), open(file, "wb") if _is_stream(file) else replacing(file) as report:
        report.write(text.encode("utf-8", "backslashreplace"))


def _is_stream(file: str) -> bool:
    """A pipe, a device or a file descriptor, which can be written to but must not be replaced."""
    is_descriptor = os.path.abspath(file).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (os.path.exists(file) and not os.path.isfile(file))
