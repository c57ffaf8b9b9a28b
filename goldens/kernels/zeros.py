"""Results that are small because large terms cancel. They are only as accurate as those terms."""

import statistics
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from goldens.kernels.expectation import Expectation
from goldens.kernels.pair import Trial
from goldens.numerics.tensors import as_real, root_mean_square
from goldens.run.trees import tensors_of
from goldens.spec.keys import GRADIENTS, Key, Kind
from goldens.spec.lanes import FP64, Lane
from goldens.tolerance.constants import LEAST_ZERO_NOISE, ZERO, ZERO_NOISE

_HUGE = 2**8
"""An input's element that is this much larger than ordinary ones is a mask's entry or a leftover."""


class Zeros:
    """Finds the results of a run that have no scale of their own, and lends them one."""

    def __init__(
        self, expectations: Mapping[Key, Expectation], upstream: Mapping[str, Tensor], trial: Trial, lane: Lane
    ) -> None:
        self._expectations, self._upstream, self._trial, self._lane = expectations, upstream, trial, lane

    def is_zero(self, key: Key) -> bool:
        """Whether a result is mathematically zero, as a key bias's gradient is. It is all rounding."""
        expectation = self._expectations[key]
        size = root_mean_square(expectation.truth)
        if size > ZERO * self._typical_size(key):
            return False
        # A result that is merely small comes out the same in the lane.
        is_noise = root_mean_square(expectation.usual.double() - expectation.truth) >= size / 2
        return (
            is_noise or self._lane.precision == FP64 or (key.kind in GRADIENTS and size <= ZERO * self._upstream_size)
        )

    def allow_absolute_errors(self, failing: list[Key]) -> None:
        """Lend a scale to every result that needs one, since a later run may fail in another."""
        eps = torch.finfo(self._lane.dtype).eps
        for key, expectation in self._expectations.items():
            if self.is_zero(key):
                least = LEAST_ZERO_NOISE if key.kind in GRADIENTS else 0.0
                expectation.allow_absolute(max(ZERO_NOISE * eps, least) * self._typical_size(key))
            for name, gradient in self._upstream.items() if key.kind == Kind.INPUT_GRAD else ():
                # The backward passes of tanh, sigmoid and softmax subtract from 1 an output that has been rounded.
                output = self._expectations.get(Key(Kind.OUTPUT, name))
                alike = output is not None and output.truth.shape == gradient.shape == expectation.truth.shape
                if output and alike and output.truth.abs().max() <= 1:
                    expectation.allow_absolute(
                        eps / 2 * root_mean_square(gradient.to(output.truth.device) * output.truth)
                    )

    def _typical_size(self, key: Key) -> float:
        return self._typical_gradient if key.kind in GRADIENTS else self._ordinary_input

    @cached_property
    def _upstream_size(self) -> float:
        return max(map(root_mean_square, self._upstream.values()), default=0.0)

    @cached_property
    def _typical_gradient(self) -> float:
        gradients = (each for key, each in self._expectations.items() if key.kind in GRADIENTS)
        sizes = [root_mean_square(each.tolerances[-1].truth) for each in gradients]
        return statistics.median([size for size in sizes if size > ZERO * self._upstream_size] or [self._upstream_size])

    @cached_property
    def _ordinary_input(self) -> float:
        """The size of the largest input, without masks' entries and leftovers."""
        scales = self._trial.scales
        inputs = {
            name: as_real(tensor.detach()).double().abs() / scales.get(name, 1.0)
            for name, tensor in tensors_of(self._trial.inputs).items()
            if tensor.is_floating_point() and tensor.numel()
        }
        medians = [float(sizes[sizes > 0].median()) for sizes in inputs.values() if (sizes > 0).any()]
        limit = _HUGE * max(min(medians, default=1.0), 1.0)
        return max(
            (root_mean_square(sizes, limit) * scales.get(name, 1.0) for name, sizes in inputs.items()), default=0
        )
