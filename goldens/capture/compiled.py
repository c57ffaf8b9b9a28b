"""Runs a subject through torch.compile."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from goldens.base.errors import CaseError, Unavailable
from goldens.base.torch_private import inductor_backend
from goldens.capture.executors import Executor
from goldens.capture.subject import Subject
from goldens.capture.user_code import user_code


class Compiled(Executor):
    """Runs the model through torch.compile, in the case's mode."""

    name = "compiled"
    runs_fp64 = False

    def prepared(self, subject: Subject) -> Subject:
        return compiled(subject)


def compiled(subject: Subject) -> Subject:
    """The same subject, compiled in the case's mode. A call in which no compiled graph ran raises."""
    case, graphs_run = subject.case, 0
    compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if subject.lane.device_type == "cpu" and not shutil.which(compiler):
        raise Unavailable(f"torch.compile needs a C++ compiler on the CPU: install {compiler}, or name one in CXX")

    def backend(graph: Any, example_inputs: Any) -> Callable[..., Any]:
        program = inductor(graph, example_inputs)

        def counted(*args: Any) -> Any:
            nonlocal graphs_run
            graphs_run += 1
            return program(*args)

        return counted

    def call(*args: Any, **kwargs: Any) -> Any:
        before = graphs_run
        output = function(*args, **kwargs)
        if graphs_run == before:
            raise CaseError(
                f"{case.name}: torch.compile ran no compiled graph, so this would test eager code. "
                "Check that compilation is not disabled (TORCH_COMPILE_DISABLE, torch.compiler.disable)."
            )
        return output

    with user_code(case, f"torch.compile(mode={case.compile!r})"):
        inductor = inductor_backend(case.compile or "default")
        # Earlier lanes count towards the limit on recompiling, past which torch.compile turns eager.
        torch.compiler.reset()
        function = torch.compile(subject.call, backend=backend, dynamic=False)
    return replace(subject, call=call)
