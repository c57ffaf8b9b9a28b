"""Turns an exception in the user's code into one short message."""

import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import SkipTest

from goldens.base.errors import CaseError, GoldenError
from goldens.spec.case import Case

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
    try:
        yield
    except (GoldenError, SkipTest):
        raise
    except Exception as error:
        raise CaseError(f"{case.name}: {what} raised {describe_exception(error)}") from error
