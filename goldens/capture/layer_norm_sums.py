"""torch's CPU kernel for layer norm sums its weight's and bias's gradients in half precision, each thread by itself.

So their error grows with the number of rows, and shrinks with the number of threads. Neither is the user's doing.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from goldens.capture import weights
from goldens.capture.modes import Args, KernelMode, Kwargs, bind, name_of
from goldens.capture.probes import Probe
from goldens.capture.subject import Subject

_PER_ROOT_OF_ROWS = 0.4
"""In machine epsilons. One thread was measured at 0.16."""


class LayerNormSums(Probe):
    """Makes those sums on one thread, which is their worst case, and notes how far each parameter's may err."""

    before_modes = True

    def __init__(self) -> None:
        self.allowed: dict[str, float] = {}
        """By the parameter's name, in machine epsilons."""

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        with _OneThread() as mode:
            yield subject
        parameters = weights.parameters_of(subject.module).items()
        self.allowed = {
            name: _PER_ROOT_OF_ROWS * math.sqrt(mode.rows[id(p)]) for name, p in parameters if id(p) in mode.rows
        }


class _OneThread(KernelMode):
    def __init__(self) -> None:
        super().__init__()
        self.rows: dict[int, int] = {}

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name = name_of(func)
        if name == "native_layer_norm" and args[0].is_cpu:
            given = bind(func, args, kwargs)
            for parameter in (given["weight"], given["bias"]):
                if parameter is not None and parameter.numel():
                    self.rows[id(parameter)] = max(
                        self.rows.get(id(parameter), 0), args[0].numel() // parameter.numel()
                    )
        if name != "native_layer_norm_backward":
            return func(*args, **kwargs)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return func(*args, **kwargs)
        finally:
            torch.set_num_threads(threads)
