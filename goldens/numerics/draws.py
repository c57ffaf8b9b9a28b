"""Fills a tensor from the random stream, on the tensor's own device.

The CPU computes the stream with NumPy, and a GPU with torch's int64. The two agree bit for bit, because each torch
call below is one integer operation or one correctly rounded multiply or add, which no compiler can fuse with the next.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from goldens.base.devices import computes_in_place
from goldens.numerics import stream

DEVICE_BLOCK = 2**24
"""How many values a GPU draws at once. Each block costs about twenty launches."""


@dataclass(frozen=True)
class HostDraws:
    """`count` values of the stream `key` from position `start` on, as NumPy arrays. stream.py defines each kind."""

    key: int
    start: int
    count: int

    def uniform(self) -> Any:
        return stream.uniform(self.key, self.start, self.count)

    def signed(self) -> Any:
        return stream.signed(self.key, self.start, self.count)

    def open_uniform(self) -> Any:
        return stream.open_uniform(self.key, self.start, self.count)

    def integers(self, low: int, high: int) -> Any:
        return stream.integers(self.key, self.start, self.count, low, high)

    def away_from_zero(self) -> Any:
        return stream.away_from_zero(self.key, self.start, self.count)

    def normal_quantile(self, probability: Any) -> Any:
        return stream.normal_quantile(probability)

    def float32(self, values: Any) -> Any:
        return values.astype(np.float32)


@dataclass(frozen=True)
class DeviceDraws(HostDraws):
    """The same values, as tensors that `device` computes."""

    device: torch.device

    def _half_words(self) -> Tensor:
        """Each word's low 32 bits and then its high 32 bits, as signed integers."""
        skip = self.start % 2
        words = words_on_device(self.key, self.start // 2, (skip + self.count + 1) // 2, self.device)
        return words.view(torch.int32)[skip : skip + self.count]

    def uniform(self) -> Tensor:
        return _shifted(self._half_words(), 8).to(torch.float32).mul_(2.0**-24)

    def signed(self) -> Tensor:
        return (self._half_words() >> 8).to(torch.float32).mul_(2.0**-23)

    def open_uniform(self) -> Tensor:
        return self._half_words().to(torch.int64).bitwise_and_(2**32 - 1).to(torch.float64).add_(0.5).mul_(2.0**-32)

    def integers(self, low: int, high: int) -> Tensor:
        span = high - low
        if span >= 2**63:  # int64 cannot hold the divisor.
            return torch.from_numpy(super().integers(low, high)).to(self.device)
        words = words_on_device(self.key, self.start, self.count, self.device)
        # A word whose top bit is set reads as 2**64 less than it is.
        correction = (words >> 63).bitwise_and_(2**64 % span - span)
        return words.remainder_(span).add_(correction).remainder_(span).add_(_as_int64(low))

    def away_from_zero(self) -> Tensor:
        bits = _shifted(self._half_words(), 24).to(torch.float32)
        return torch.where(bits < 128, -128 - bits, bits).mul_(2.0**-8)

    def normal_quantile(self, probability: Tensor) -> Tensor:
        knots, slopes = _normal_table(self.device)
        position = probability * stream.NORMAL_CELLS
        cell = position.to(torch.int64)
        return knots[cell] + slopes[cell] * (position - cell)

    def float32(self, values: Tensor) -> Tensor:
        return values.to(torch.float32)


Recipe = Callable[[HostDraws], Any]
"""Turns draws into values, with operators that arrays and tensors share. It multiplies, and never divides: CUDA
divides by a number by multiplying with its rounded inverse."""


def draw_into(tensor: Tensor, key: int, recipe: Recipe, first: int = 0) -> Tensor:
    """Overwrite a tensor in logical element order, with the draws from position `first` on.

    No mode that changes dtypes may be active. For example, `draw_into(x, key, lambda draws: draws.uniform() * 2 - 1)`.
    """
    if not computes_in_place(tensor):
        return stream.fill(tensor, lambda at, count: recipe(HostDraws(key, first + at, count)))
    device = tensor.device
    return stream.fill(tensor, lambda at, count: recipe(DeviceDraws(key, first + at, count, device)), DEVICE_BLOCK)


def float32(number: float) -> float:
    """The nearest float32. NumPy and torch both combine it with float32 values in float32."""
    return float(np.float32(number))


def words_on_device(key: int, start: int, count: int, device: torch.device) -> Tensor:
    """The bits of `stream.words`, as int64."""
    state = torch.arange(start + 1, start + count + 1, dtype=torch.int64, device=device)
    state.mul_(_as_int64(stream.INCREMENT)).add_(_as_int64(key))
    for bits, multiplier in stream.ROUNDS:
        state.bitwise_xor_(_shifted(state, bits)).mul_(_as_int64(multiplier))
    return state.bitwise_xor_(_shifted(state, stream.LAST_SHIFT))


def _as_int64(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def _shifted(words: Tensor, bits: int) -> Tensor:
    """Shift right and fill with zeros, where torch would copy the sign."""
    return (words >> bits).bitwise_and_(2 ** (8 * words.element_size() - bits) - 1)


@cache
def _normal_table(device: torch.device) -> tuple[Tensor, ...]:
    return tuple(torch.from_numpy(column).to(device) for column in stream.normal_table())
