"""Writes a file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from goldens.base.errors import GoldenError

TEMPORARY = ".goldens-*.tmp"
"""The names of the files that are being written. A process that is killed leaves one behind."""
_ELSEWHERE = "Choose another place."


@contextmanager
def replacing(path: str | Path, advice: str = _ELSEWHERE) -> Iterator[BinaryIO]:
    """Give a file that takes the place of `path` when the block ends. A link stays one, and the mode is kept."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(TEMPORARY.replace("*", secrets.token_hex(8)))
    with writing(path, advice):
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(temporary, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            os.replace(temporary, target)
        finally:
            with suppress(OSError):
                temporary.unlink()


@contextmanager
def writing(path: str | Path, advice: str = _ELSEWHERE) -> Iterator[None]:
    """Raise an OSError from inside as a GoldenError that names the file."""
    try:
        yield
    except OSError as error:
        raise GoldenError(f"{path} could not be written: {error.strerror}. {advice}") from error
