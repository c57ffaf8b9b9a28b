"""Runs a model so that its forward pass has the slopes that torch's own backward passes take it to have.

In two places they differ, though the model has no bug. An embedding's padding row takes no gradient, so it is held
still. And adding the dtype's least value swallows a score, which autograd does not know. That shows in a row that is
masked entirely, as left padding gives, so such masks are made softer.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from goldens.numerics.masks import MASKED_BY_HAND
from goldens.numerics.tensors import is_plain
from goldens.run.dispatch.modes import Args, Kwargs, name_of
from goldens.run.probes import KernelProbe, Probe
from goldens.run.runner import Observation, Runner
from goldens.run.subject.weights import Jitter
from goldens.spec.lanes import Lane

_SOFT = -1e3
"""Its exponential is still zero in fp64."""


@dataclass(frozen=True)
class SlopeRunner(Runner):
    padding_rows: dict[object, dict[int, Tensor]] = field(default_factory=dict)
    """For each point that is measured at, what each lookup gave for padding in the first run near it."""

    def __call__(self, lane: Lane, *probes: Probe, jitter: Jitter | None = None) -> Observation:
        rows = self.padding_rows.setdefault(jitter and (jitter.size, jitter.pattern), {})
        return super().__call__(lane, _TrueSlopes(rows), *probes, jitter=jitter)


class _TrueSlopes(KernelProbe):
    def __init__(self, padding_rows: dict[int, Tensor]) -> None:
        self._rows = padding_rows

    def begin(self) -> None:
        self._lookups = 0

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name = name_of(func)
        if name in ("add", "baddbmm"):
            args = tuple(map(_softened, args))
        elif name == "add_":
            args = (args[0], *map(_softened, args[1:]))
        result = self.mode.call(func, args, kwargs)
        if name == "embedding" and len(args) > 2 and is_plain(result):
            self._lookups += 1
            if (is_padding := args[1] == args[2]).any():
                result[is_padding] = self._rows.setdefault(self._lookups, result[is_padding][0].clone())
        return result


def _softened(value: Any) -> Any:
    if not (isinstance(value, Tensor) and is_plain(value) and value.is_floating_point()):
        return value
    swallows = (value < -(MASKED_BY_HAND**2)) & value.isfinite()
    return value.masked_fill(swallows, _SOFT) if swallows.any() else value
