"""Turns an exception in the user's code into one short message."""

import re
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from unittest import SkipTest

from goldens.base.errors import GoldenError, ModelError
from goldens.spec.case import Case

T = TypeVar("T")

_LIBRARIES = (str(Path(__file__).parents[1]), *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))


def describe_exception(error: BaseException) -> str:
    """The type, the first line of the message, and the innermost place in the user's own files."""
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if Path(frame.filename).parent != Path(__file__).parent]
    own = [frame for frame in frames if not frame.filename.startswith((*_LIBRARIES, "<frozen"))]
    # A dataclass's generated code is in "<string>".
    own = [frame for frame in own if frame.filename != "<string>"] or own or frames
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    # A golden may store this text, and an address would make equal recordings differ.
    message = re.sub(r" at 0x[0-9a-fA-F]+", "", str(error).strip().partition("\n")[0])[:300]
    return f"{type(error).__name__}: {message}{place}"


@contextmanager
def user_code(case: Case, what: str) -> Iterator[None]:
    """Raise any exception from inside as a ModelError, which says that `what` raised it."""
    try:
        yield
    except (GoldenError, SkipTest):
        raise
    except Exception as error:
        raise ModelError(f"{case.name}: {what} raised {describe_exception(error)}") from error


@dataclass(frozen=True)
class CannotRun:
    """The answer of `attempt` when the user's code raised."""

    reason: str
    """The error's message, without the case's name in front."""
    error: ModelError


def attempt(case: Case, run: Callable[[], T]) -> T | CannotRun:
    """Find out whether a model can run in some way. Only running it can tell, so its exception becomes a value here."""
    try:
        return run()
    except ModelError as error:
        # The frames hold the model and its activations, and the caller may be about to build another.
        for raised in filter(None, (error, error.__cause__)):
            traceback.clear_frames(raised.__traceback__)
        return CannotRun(str(error).removeprefix(f"{case.name}: "), error)
