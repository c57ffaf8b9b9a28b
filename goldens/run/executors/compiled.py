"""Runs a subject through torch.compile."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from goldens.base.errors import CaseError, Unavailable
from goldens.base.torch_private import has_triton, inductor_backend
from goldens.run.execution import forward_and_backward
from goldens.run.executors.eager import Executor
from goldens.run.state.environment import reseed
from goldens.run.state.guard import Snapshot
from goldens.run.subject.builder import Subject
from goldens.run.subject.functions import bound_values
from goldens.run.user_code import user_code
from goldens.spec.lanes import Lane

REHEARSALS = 2
"""With CUDA graphs, the first call runs the kernels one by one, the second records them, and later ones replay."""


class Compiled(Executor):
    """Runs the model through torch.compile, in the case's mode."""

    name = "compiled"
    runs_fp64 = False

    def prepared(self, subject: Subject) -> Subject:
        """Compile the model and rehearse it, so that the run that is judged is like every call after the first few."""
        snapshot = Snapshot(subject.module.modules(), (subject.inputs, dict(bound_values(subject.call))))
        subject = compiled(subject)
        for _ in range(REHEARSALS):
            forward_and_backward(subject, self)
            snapshot.restore()
            for tensor in (*subject.module.parameters(), *subject.leaves.values()):
                tensor.grad = None
            reseed(subject.case.seed, "run", subject.lane.device)
        return subject


def _require_compiler(lane: Lane) -> None:
    compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if lane.device_type == "cpu" and not shutil.which(compiler):
        raise Unavailable(f"torch.compile needs a C++ compiler on the CPU: install {compiler}, or name one in CXX")
    if lane.device_type == "cuda" and not has_triton():
        raise Unavailable("torch.compile needs Triton on CUDA, and it is not installed or does not support this GPU")


def compiled(subject: Subject) -> Subject:
    """The same subject, compiled in the case's mode. A call in which no compiled graph ran raises."""
    case, graphs_run = subject.case, 0
    _require_compiler(subject.lane)

    def backend(graph: Any, example_inputs: Any) -> Callable[..., Any]:
        program = inductor(graph, example_inputs)

        def counted(*args: Any) -> Any:
            nonlocal graphs_run
            graphs_run += 1
            return program(*args)

        return counted

    def call(*args: Any, **kwargs: Any) -> Any:
        if subject.lane.device_type == "cuda":  # Lets CUDA graphs reuse the last call's memory, and so replay.
            torch.compiler.cudagraph_mark_step_begin()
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
        if hasattr(inductor, "reset"):  # torch.compiler.reset() frees a back end's CUDA graphs through this.
            vars(backend)["reset"] = inductor.reset
        # Earlier lanes count towards the limit on recompiling, past which torch.compile turns eager.
        torch.compiler.reset()
        function = torch.compile(subject.call, backend=backend, dynamic=False)
    return replace(subject, call=call)
