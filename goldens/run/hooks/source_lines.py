"""Finds the lines of the model's own code that are running."""

import inspect
import sys
from functools import cache

from goldens.base.own_code import is_machinery
from goldens.run.execution import forward_and_backward
from goldens.spec.operations import Line

_MOST_LINES = 4


@cache
def is_model_code(module: str) -> bool:
    """Libraries such as transformers count as the model's code. torch, Triton and Python's own library do not."""
    package = module.partition(".")[0]
    return package not in ("torch", "triton", *sys.stdlib_module_names) and not is_machinery(module)


def running_lines() -> tuple[Line, ...]:
    """The innermost few lines of the model's code on the stack, innermost first, up to a `forward`."""
    lines: list[Line] = []
    frame = inspect.currentframe()
    while frame and frame.f_code is not forward_and_backward.__code__ and len(lines) < _MOST_LINES:
        file = frame.f_code.co_filename
        if is_model_code(str(frame.f_globals.get("__name__"))) and not file.startswith("<"):
            lines.append(Line(file, frame.f_lineno))
            if frame.f_code.co_name == "forward":  # The culprit already says where this was called from.
                break
        frame = frame.f_back
    return tuple(lines)
