"""The operations that turn a tiny change of their argument into a jump: those that rank values, or round them.

A half-precision run may break a near-tie the other way than the fp64 run that follows it. So that run takes the
lane's choice wherever the two chose among nearly the same values. What still differs is no near-tie's doing.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from goldens.base.torch_private import without_modes
from goldens.run.build.subject import Subject
from goldens.run.dispatch.modes import Args, KernelMode, Kwargs, bind, is_choice, name_of, tensors_in
from goldens.run.probes import Probe
from goldens.run.state.layouts import storage_of

Place = tuple[str, torch.Size, int]
"""An operation, the shape of its argument, and how many such calls came before."""


class ChoiceLog(Probe):
    """After a run, `choices` holds each choice's argument, and its indices or its rounded values."""

    before_modes = True

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self.choices: dict[Place, tuple[Tensor, Tensor]] = {}
        with _Choices(self._keep):
            yield subject

    def _keep(self, place: Place, among: Tensor, results: list[Tensor], given: Kwargs) -> None:
        self.choices[place] = among, results[-1].detach().clone()


class ChoiceGuide(Probe):
    """Makes a run choose as a logged one did, wherever `are_close(own argument, the other's)`.

    Its first run decides where that is. Later ones, whose values may be disturbed, follow at the same places.
    """

    before_modes = True

    def __init__(self, log: ChoiceLog, are_close: Callable[[Tensor, Tensor], bool]) -> None:
        self._choices, self._are_close = log.choices, are_close
        self._follows: dict[Place, bool] = {}

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        with _Choices(self._follow):
            yield subject

    def _follow(self, place: Place, among: Tensor, results: list[Tensor], given: Kwargs) -> None:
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


class _Choices(KernelMode):
    def __init__(self, chose: Callable[[Place, Tensor, list[Tensor], Kwargs], None]) -> None:
        super().__init__()
        self._chose = chose
        self._counts: Counter[tuple[str, torch.Size]] = Counter()

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if not is_choice(func, args) or storage_of(args[0]) is None:
            return self.call(func, args, kwargs)
        with without_modes():
            among = args[0].detach().clone()
        result = func(*args, **kwargs)
        kind = name_of(func).rstrip("_"), among.shape
        with without_modes(), torch.no_grad():
            self._chose((*kind, self._counts[kind]), among, tensors_in(result), bind(func, args, kwargs))
        self._counts[kind] += 1
        return result
