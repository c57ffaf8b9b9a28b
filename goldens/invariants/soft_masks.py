"""Runs a model with attention masks that leave its scores their slope.

Adding the dtype's least value swallows a score, and autograd does not know it. In a row that is masked entirely, as
left padding gives, the backward pass then claims a slope that the forward pass has lost, though the model has no bug.
"""

from typing import Any

from torch import Tensor

from goldens.numerics.masks import MASKED_BY_HAND
from goldens.run.dispatch.modes import Args, Kwargs, name_of
from goldens.run.probes import KernelProbe, Probe
from goldens.run.runner import Observation, Runner
from goldens.run.subject.weights import Jitter
from goldens.run.tensor_memo import is_plain
from goldens.spec.lanes import Lane

_SOFT = -1e3
"""Its exponential is still zero in fp64."""


class SoftlyMasked(Runner):
    def __call__(self, lane: Lane, *probes: Probe, jitter: Jitter | None = None) -> Observation:
        return super().__call__(lane, _SoftMasks(), *probes, jitter=jitter)


class _SoftMasks(KernelProbe):
    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if name_of(func) in ("add", "baddbmm"):
            args = tuple(map(_softened, args))
        elif name_of(func) == "add_":
            args = (args[0], *map(_softened, args[1:]))
        return self.mode.call(func, args, kwargs)


def _softened(value: Any) -> Any:
    if not (isinstance(value, Tensor) and is_plain(value) and value.is_floating_point()):
        return value
    swallows = (value < -(MASKED_BY_HAND**2)) & value.isfinite()
    return value.masked_fill(swallows, _SOFT) if swallows.any() else value
