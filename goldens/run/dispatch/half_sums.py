"""Allows for two of torch's CPU kernels that sum in half precision: the weight gradients of layer norm and embedding.

Their error grows with the number of rows that are summed, which is not the user's doing. Layer norm's also shrinks with
the number of threads, since each thread has a sum of its own.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from goldens.run.dispatch.modes import Args, Kwargs, bind, name_of
from goldens.run.probes import KernelProbe
from goldens.run.subject import weights
from goldens.run.subject.builder import Subject
from goldens.tolerance.constants import HALF_SUM_ERROR


class HalfSums(KernelProbe):
    """Makes layer norm's sums on one thread, which is their worst case, and notes how far each gradient may err."""

    def __init__(self) -> None:
        self.allowed: dict[str, float] = {}
        """By the parameter's name, in machine epsilons."""

    def begin(self) -> None:
        self.rows: dict[int, int] = {}

    def after_forward(self, subject: Subject, roots: Mapping[str, torch.Tensor]) -> None:
        parameters = weights.parameters_of(subject.module).items()
        self.allowed = {
            name: HALF_SUM_ERROR * math.sqrt(self.rows[id(p)]) for name, p in parameters if id(p) in self.rows
        }

    def _note(self, parameter: torch.Tensor, rows: int) -> None:
        self.rows[id(parameter)] = max(self.rows.get(id(parameter), 0), rows)

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name = name_of(func)
        if name == "native_layer_norm" and args[0].is_cpu:
            given = bind(func, args, kwargs)
            for parameter in (given["weight"], given["bias"]):
                if parameter is not None and parameter.numel():
                    self._note(parameter, args[0].numel() // parameter.numel())
        elif name == "embedding" and args[0].is_cpu and type(args[1]) is torch.Tensor and args[1].numel():
            self._note(args[0], int(args[1].unique(return_counts=True)[1].max()))
        if name != "native_layer_norm_backward":
            return func(*args, **kwargs)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return func(*args, **kwargs)
        finally:
            torch.set_num_threads(threads)
