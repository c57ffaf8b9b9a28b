"""Multiplies half-precision matrices in fp32 and rounds the result, as tensor cores do.

Many CPUs take 27 times longer in half precision itself.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from goldens.base.torch_private import tree_map_only
from goldens.numerics.tensors import is_half
from goldens.run.dispatch.modes import Args, Intercept, Kwargs, name_of
from goldens.run.probes import KernelProbe, Probe
from goldens.run.subject.builder import Subject

_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "mv", "addmv"})
_CONVOLUTIONS = frozenset({"convolution", "convolution_backward"})


def in_fp32(func: Any, args: Args, kwargs: Kwargs, names: frozenset[str] = _PRODUCTS | _CONVOLUTIONS) -> Any:
    """Run an operation, in fp32 if it is one of these and its operands are in half precision."""
    if name_of(func) not in names or "out" in kwargs or not is_half(args[0]):
        return func(*args, **kwargs)
    result = func(*(value.float() if isinstance(value, Tensor) else value for value in args), **kwargs)
    if isinstance(result, Tensor):
        return result.to(args[0].dtype)
    return tree_map_only(Tensor, lambda tensor: tensor.to(args[0].dtype), result)


class FastHalf(KernelProbe):
    """Computes a run's matrix products and convolutions in that way."""

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return in_fp32(func, args, kwargs)


class FastHalfBackward(Probe):
    """As FastHalf, but for the backward pass's matrix products alone, which take a CPU nearly all of a run's time.

    The CPU's own kernel also sums in fp32 and rounds once, so the run is as accurate as ever.
    """

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        with ExitStack() as self._stack:
            yield subject

    def after_forward(self, subject: Subject, roots: Mapping[str, Tensor]) -> None:
        self._stack.enter_context(Intercept(partial(in_fp32, names=_PRODUCTS)))

    def after_backward(self) -> None:
        self._stack.close()
