"""Finds out what recording must know about a model that it has not seen before."""

import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from goldens.run.dispatch.modes import ROUNDINGS, Args, Intercept, Kwargs, is_choice, name_of, tensors_in
from goldens.run.probes import Probe
from goldens.run.subject import weights
from goldens.run.subject.builder import Subject


class FirstLook(Probe):
    """After a run, tells whether the model acts on ranks, and whether it uses weights that it does not hold."""

    watches_draws = True
    chose = False
    """Whether the model quantises values, or acts on their rank as expert routing does. Rounding can flip both."""
    strays = 0
    """How many parameters the outputs depend on that the model does not hold."""

    def during_forward(self) -> AbstractContextManager[Any]:
        self.chose = False
        self._indices: list[weakref.ref[Tensor]] = []
        return Intercept(self._handle)

    def after_forward(self, subject: Subject, roots: Mapping[str, Tensor]) -> None:
        held = set(map(id, subject.module.parameters()))
        leaves = weights.origins_of(roots.values())
        self.strays = sum(isinstance(leaf, nn.Parameter) and id(leaf) not in held for leaf in leaves)

    def _handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name = name_of(func)
        if not self.chose and self._indices and name != "detach":
            self.chose = any(index() is tensor for tensor in tensors_in(args) for index in self._indices)
        result = func(*args, **kwargs)
        if is_choice(func, args):
            self.chose |= name in ROUNDINGS
            self._indices += [weakref.ref(t) for t in tensors_in(result) if not t.is_floating_point()]
        return result
