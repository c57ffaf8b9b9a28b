"""The files that reports are written to. An old report never outlives a new run, and none is left half written."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from goldens.base.errors import GoldenError


def discard_report(file: str) -> None:
    """Remove the report of an earlier run, so that nobody takes it for this run's."""
    if Path(file).is_dir():
        raise GoldenError(f"{file} is a folder. Give the report a file's name.")
    try:
        if not _is_stream(file):
            Path(os.path.realpath(file)).unlink(missing_ok=True)
    except OSError as error:
        raise GoldenError(f"{file} could not be written: {error.strerror}. Choose another place.") from error


def write_report(file: str, text: str) -> None:
    """Write the whole report or none of it."""
    target = Path(os.path.realpath(file))
    temporary = target.with_name(f".goldens-{secrets.token_hex(8)}.tmp")
    try:
        if _is_stream(file):
            Path(file).write_text(text, encoding="utf-8", errors="backslashreplace")
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")
        os.replace(temporary, target)
    except OSError as error:
        raise GoldenError(f"{file} could not be written: {error.strerror}. Choose another place.") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def _is_stream(file: str) -> bool:
    """A pipe, a device or a file descriptor, which can be written to but must not be replaced."""
    is_descriptor = os.path.abspath(file).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (os.path.exists(file) and not os.path.isfile(file))
