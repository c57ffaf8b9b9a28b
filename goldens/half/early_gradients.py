"""Spares a run the memory of its large weights' gradients, and the time that getting such memory takes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from goldens.base.torch_private import without_modes
from goldens.run.probes import Probe
from goldens.run.subject.builder import Subject
from goldens.run.subject.weights import parameters_of
from goldens.spec.keys import Key, Kind

_LARGE = 2**16


class EarlyGradients(Probe):
    """Hands each large gradient to `take` the moment that backward has made it, and then frees it.

    An embedding's comes as a sparse tensor of rows. A model may not bear this, so `took_all` says if it did.
    """

    def __init__(self, take: Callable[[Key, Tensor], object]) -> None:
        self.take = take
        self.watched: set[Key] = set()

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self._taken: list[Key] = []
        # Under a link, each result is made from several of the model's gradients at once.
        weights = {} if subject.link else parameters_of(subject.module)
        large = {Key(Kind.GRAD, name): weight for name, weight in weights.items() if _is_large(weight)}
        self.watched = set(large)
        with ExitStack() as stack:
            for key, weight in large.items():
                stack.enter_context(weight.register_post_accumulate_grad_hook(partial(self._accumulated, key)))
            for module in filter(_could_be_sparse, subject.module.modules() if large else ()):
                stack.callback(setattr, module, "sparse", module.sparse)
                vars(module)["sparse"] = True
            yield subject

    def _accumulated(self, key: Key, weight: Tensor) -> None:
        if weight.grad is not None:
            self._taken.append(key)
            with without_modes(), torch.no_grad():
                self.take(key, weight.grad)
            weight.grad = None

    def took_all(self, results: Mapping[Key, Tensor | None]) -> bool:
        """False if more was added to a gradient after it was taken, as reentrant checkpointing may do."""
        return len(set(self._taken)) == len(self._taken) and all(results.get(key) is None for key in self.watched)


def _is_large(weight: object) -> bool:
    return type(weight) is nn.Parameter and weight.requires_grad and weight.numel() >= _LARGE


def _could_be_sparse(module: nn.Module) -> bool:
    """On a GPU, making a sparse gradient would wait for the device."""
    if type(module) is not nn.Embedding or module.scale_grad_by_freq:
        return False
    return _is_large(module.weight) and module.weight.is_cpu
