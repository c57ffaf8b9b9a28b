"""Turns an exception in the user's code into one short message."""

import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from unittest import SkipTest

import torch

from goldens.base.errors import GoldenError, ModelError
from goldens.base.own_code import is_machinery
from goldens.spec.case import Case

T = TypeVar("T")

_LIBRARIES = (str(Path(__file__).parents[1]), *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED|bad_alloc", re.I)
_STATES_A_CAUSE = re.compile(r"^\w*(Error|Exception)[:(]|: (fatal )?error: ")


class OutOfMemory(GoldenError):
    """The machine ran out of memory. It is not a ModelError, since it says nothing of what the model can run in."""


def describe_exception(error: BaseException) -> str:
    """The type, the gist of the message, and the innermost place in the user's own files."""
    frames = _frames_of(error)
    while isinstance(inner := _wrapped_by(error), BaseException):
        error = inner
        frames += _frames_of(error)
    frames = [frame for frame in frames if not _is_tritons(frame.filename)] or frames
    own = [frame for frame in frames if not frame.filename.startswith((*_LIBRARIES, "<frozen"))]
    # A dataclass's generated code is in "<string>".
    own = [frame for frame in own if frame.filename != "<string>"] or own or frames
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    # A golden may store this text, and an address would make equal recordings differ.
    message = re.sub(r" at 0x[0-9a-fA-F]+", "", _gist(str(error)))[:300]
    return f"{type(error).__name__}: {message}{place}"


def _frames_of(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.walk_tb(error.__traceback__)
    return traceback.StackSummary.extract(
        each for each in frames if not is_machinery(each[0].f_globals.get("__name__"))
    )


def _wrapped_by(error: BaseException) -> object:
    """torch.compile and Triton's interpreter wrap an exception in one that only says that it was raised."""
    if type(error).__name__ == "InterpreterError" and type(error).__module__.startswith("triton."):
        return error.__cause__
    return getattr(error, "inner_exception", None)


def _is_tritons(file: str) -> bool:
    """Whether it is a file of Triton itself, and not of a kernel that is written in it."""
    start = getattr(sys.modules.get("triton"), "__file__", None)
    return start is not None and Path(start).parent in Path(file).parents


def without_place(text: str) -> str:
    """Remove from a text the file and the line that `describe_exception` gave."""
    return re.sub(r" \((?:[^()]|\([^()]*\))+?, line \d+\)", "", text)


def _gist(message: str) -> str:
    """The first line, and the later one that holds the cause, as in a compiler's log."""
    first, *rest = [line.strip() for line in message.splitlines() if line.strip()] or [""]
    causes = [line for line in rest if _STATES_A_CAUSE.search(line)] or (rest if first.endswith(":") else [])
    # A compiler starts its line with the path of a generated file.
    return f"{first.rstrip(':.')}: {re.sub(r'^/[^ ]*: ', '', causes[0])}" if causes else first


def refuse_out_of_memory(case: Case, what: str, error: BaseException) -> None:
    """Raise OutOfMemory if that is what `error` reports, or what it was raised from."""
    cause: BaseException | None = error
    while cause is not None:
        says_so = isinstance(cause, RuntimeError) and _OUT_OF_MEMORY.search(str(cause))
        if says_so or isinstance(cause, MemoryError | torch.OutOfMemoryError):
            traceback.clear_frames(error.__traceback__)  # They hold the activations, and other tests follow.
            raise OutOfMemory(
                f"{case.name}: {what} ran out of memory: {describe_exception(cause)}. "
                "Use smaller inputs, run fewer jobs at once, or leave this lane out of the case."
            ) from error
        cause = cause.__cause__


@contextmanager
def user_code(case: Case, what: str) -> Iterator[None]:
    """Raise any exception from inside as a ModelError, which says that `what` raised it, or else as OutOfMemory."""
    try:
        yield
    except (GoldenError, SkipTest):
        raise
    except Exception as error:
        refuse_out_of_memory(case, what, error)
        raise ModelError(f"{case.name}: {what} raised {describe_exception(error)}") from error


@dataclass(frozen=True)
class CannotRun:
    """Why there is no run. Usually the user's code raised."""

    reason: str
    """The error's message, without the case's name in front."""
    error: ModelError

    @classmethod
    def because(cls, case: Case, reason: str) -> "CannotRun":
        """For a run that is of no use, though nothing raised."""
        return cls(reason, ModelError(f"{case.name}: {reason}"))


def attempt(case: Case, run: Callable[[], T]) -> T | CannotRun:
    """Find out whether a model can run in some way. Only running it can tell, so its exception becomes a value here."""
    try:
        return run()
    except ModelError as error:
        # The frames hold the model and its activations, and the caller may be about to build another.
        for raised in filter(None, (error, error.__cause__)):
            traceback.clear_frames(raised.__traceback__)
        return CannotRun(str(error).removeprefix(f"{case.name}: "), error)
