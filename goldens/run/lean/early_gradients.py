"""Spares a run the memory of its large weights' gradients, and the time that getting such memory takes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from goldens.base.memory import Churn
from goldens.base.torch_private import without_modes
from goldens.run.lean import sizes
from goldens.run.lean.lazy_weight import LazyWeight
from goldens.run.probes import Probe
from goldens.run.subject.builder import Subject
from goldens.run.subject.reference import ReferenceLink
from goldens.run.subject.weights import parameters_of
from goldens.spec.keys import Key, Kind


class EarlyGradients(Probe):
    """Hands each large gradient to `take` the moment that backward has made it, and then frees it.

    With `sparse`, an embedding's comes as a sparse tensor of rows.
    A model may not bear this, so `took_all` says if it did.
    """

    def __init__(self, take: Callable[[Key, Tensor], object], sparse: bool = True, least: int = 0) -> None:
        """A gradient of no more than `least` elements is left alone."""
        self.take, self.sparse, self.least = take, sparse, least
        self.watched: set[Key] = set()

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self._taken: list[Key] = []
        self._churn = Churn()
        self._freed: list[LazyWeight] = []
        large = {key: w for key, w in _weights_by_key(subject).items() if _is_large(w) and w.numel() > self.least}
        self.watched = set(large)
        with ExitStack() as stack:
            for key, weight in large.items():
                stack.enter_context(weight.register_post_accumulate_grad_hook(partial(self._accumulated, key)))
            for module in filter(_could_be_sparse, subject.module.modules() if large and self.sparse else ()):
                stack.callback(setattr, module, "sparse", module.sparse)
                vars(module)["sparse"] = True
            yield subject

    def _accumulated(self, key: Key, weight: Tensor) -> None:
        if weight.grad is not None:
            self._taken.append(key)
            with without_modes(), torch.no_grad():
                self.take(key, weight.grad)
            weight.grad = None
            if isinstance(weight, LazyWeight):
                weight.gradient_is_freed = True
                self._freed.append(weight)
                self._churn.freed(weight.nbytes)

    def after_backward(self) -> None:
        while self._freed:
            self._freed.pop().gradient_is_freed = False

    def took_all(self, results: Mapping[Key, Tensor | None]) -> bool:
        """False if more was added to a gradient after it was taken, as reentrant checkpointing may do."""
        return len(set(self._taken)) == len(self._taken) and all(results.get(key) is None for key in self.watched)


def _weights_by_key(subject: Subject) -> dict[Key, Tensor]:
    """The weights whose gradients are results as they stand. Under a link, a result may be made from several."""
    weights, link = parameters_of(subject.module), subject.link
    if link is None:
        return {Key(Kind.GRAD, name): weight for name, weight in weights.items()}
    heirs = link.sole_heirs() if subject.is_lazy and isinstance(link, ReferenceLink) else {}
    return {Key(Kind.GRAD, theirs): weights[own] for own, theirs in heirs.items() if own in weights}


def _is_large(weight: Tensor) -> bool:
    return type(weight) in (nn.Parameter, LazyWeight) and weight.requires_grad and sizes.is_large(weight)


def _could_be_sparse(module: nn.Module) -> bool:
    """On a GPU, making a sparse gradient would wait for the device."""
    if type(module) is not nn.Embedding or module.scale_grad_by_freq:
        return False
    return _is_large(module.weight) and module.weight.is_cpu
