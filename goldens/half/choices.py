"""The operations that turn a tiny change of their argument into a jump: those that rank values, or round them.

A half-precision run may break a near-tie the other way than the fp64 run that follows it. So that run takes the
lane's choice wherever the two chose among nearly the same values. What still differs is no near-tie's doing.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from goldens.base.torch_private import without_modes
from goldens.run.dispatch.modes import Args, Kwargs, bind, is_choice, name_of, tensors_in
from goldens.run.probes import KernelProbe
from goldens.run.state.layouts import storage_of

Place = tuple[str, torch.Size, int]
"""An operation, the shape of its argument, and how many such calls came before."""


class _ChoiceProbe(KernelProbe):
    def chose(self, place: Place, among: Tensor, results: list[Tensor], given: Kwargs) -> None:
        raise NotImplementedError

    def begin(self) -> None:
        self._counts: Counter[tuple[str, torch.Size]] = Counter()

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if not is_choice(func, args) or storage_of(args[0]) is None:
            return self.mode.call(func, args, kwargs)
        with without_modes():
            among = args[0].detach().clone()
        result = func(*args, **kwargs)
        kind = name_of(func).rstrip("_"), among.shape
        with without_modes(), torch.no_grad():
            self.chose((*kind, self._counts[kind]), among, tensors_in(result), bind(func, args, kwargs))
        self._counts[kind] += 1
        return result


class ChoiceLog(_ChoiceProbe):
    """After a run, `choices` holds each choice's argument, and its indices or its rounded values."""

    def begin(self) -> None:
        super().begin()
        self.choices: dict[Place, tuple[Tensor, Tensor]] = {}

    def chose(self, place: Place, among: Tensor, results: list[Tensor], given: Kwargs) -> None:
        self.choices[place] = among, results[-1].detach().clone()


class ChoiceGuide(_ChoiceProbe):
    """Makes a run choose as a logged one did, wherever `are_close(own argument, the other's)`.

    Its first run decides where that is. Later ones, whose values may be disturbed, follow at the same places.
    """

    def __init__(self, log: ChoiceLog, are_close: Callable[[Tensor, Tensor], bool]) -> None:
        self._choices, self._are_close = log.choices, are_close
        self._follows: dict[Place, bool] = {}

    def chose(self, place: Place, among: Tensor, results: list[Tensor], given: Kwargs) -> None:
        if place not in self._choices:
            return
        theirs, chosen = (tensor.to(among.device) for tensor in self._choices[place])
        if place not in self._follows:
            self._follows[place] = self._are_close(among, theirs)
        if self._follows[place] and chosen.shape == results[-1].shape:
            results[-1].data.copy_(chosen)
            if len(results) == 2:  # The values at those indices.
                indices = chosen if chosen.dim() == among.dim() else chosen.unsqueeze(given["dim"])
                results[0].data.copy_(among.gather(given["dim"], indices).view(chosen.shape))
