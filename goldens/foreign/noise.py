"""Plays a port's rounding in an fp64 run, to learn how far an honest port may be from it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from goldens.foreign.sites import Site
from goldens.run.dispatch.disturbance import Disturbance
from goldens.run.dispatch.modes import Args
from goldens.tolerance.constants import FAST_CONVOLUTION_ERROR, PORT_ROUNDING, SUM_ERROR

_LEFT_FACTOR = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
_REDUCTIONS = frozenset({"sum", "mean", "var", "var_mean", "linalg_vector_norm", "_adaptive_avg_pool2d"})
_ALONG_ROWS = frozenset({"_softmax", "_safe_softmax", "_log_softmax", "native_layer_norm", "cumsum"})


@dataclass(frozen=True)
class Noise:
    """Disturbs the result of every operation by as much as a port in `dtype` may round it."""

    dtype: torch.dtype
    pattern: int
    factor: float = 1

    @property
    def rounding(self) -> Disturbance:
        return self._of(self.dtype)

    def after(self, site: Site, args: Args, result: Tensor) -> Tensor:
        """An operation's result, disturbed. Ports add up, and compute tables of positions, in fp32 at least."""
        wide = torch.promote_types(self.dtype, torch.float32)
        of_sum = _error_of_sum(site.operation, args, result) * torch.finfo(wide).eps * self.factor
        size = math.hypot(self._of(self.dtype if site.active else wide).size, of_sum)
        return Disturbance(size, self.pattern).applied(result, site.name)

    def as_saved(self, site: Site, values: Tensor) -> Tensor:
        """A port's tensor, disturbed. A fused kernel goes on with more digits than it saves."""
        return self.rounding.applied(values, f"{site.name} as saved")

    def _of(self, dtype: torch.dtype) -> Disturbance:
        return Disturbance(PORT_ROUNDING[dtype.itemsize] * torch.finfo(dtype).eps * self.factor, self.pattern)


def _error_of_sum(name: str, args: Args, result: Tensor) -> float:
    """What an operation may lose by adding its terms in a row, in epsilons of its accumulator."""
    terms = 0.0
    if name in _LEFT_FACTOR:
        terms = args[_LEFT_FACTOR[name]].shape[-1]
    elif name == "convolution":
        if args[1].shape[2:] == (3, 3):
            return max(FAST_CONVOLUTION_ERROR / 2, SUM_ERROR * math.sqrt(args[1][0].numel()))
        terms = args[1][0].numel()
    elif name in _REDUCTIONS:
        terms = args[0].numel() / result.numel()
    elif name in _ALONG_ROWS and args[0].dim():
        terms = args[0].shape[-1]
    return SUM_ERROR * math.sqrt(terms)
