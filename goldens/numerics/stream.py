"""The random stream: SplitMix64 over a counter. It is part of the file format, so it never changes.

Values come from integer arithmetic and correctly rounded IEEE operations only, which every machine does alike.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from statistics import NormalDist

import numpy as np
import torch

BLOCK = 65_536
NORMAL_CELLS = 65_536
KNOT_GRID = 2.0**20

INCREMENT = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
"""SplitMix64's shifts and multipliers."""
LAST_SHIFT = 31
_AWAY_FROM_ZERO = np.array([(top if top >= 128 else -128 - top) / 256 for top in range(256)], np.float32)

Values = Callable[[int, int], np.ndarray | torch.Tensor]
"""Gives `count` values from position `start` on."""


def key_of(*parts: object) -> int:
    text = "\0".join(map(str, parts)).encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little")


def words(key: int, start: int, count: int) -> np.ndarray:
    first = np.uint64((key + start * INCREMENT) % 2**64)
    state = (_increments(BLOCK)[:count] if count <= BLOCK else _increments.__wrapped__(count)) + first
    shifted = np.empty_like(state)
    for shift, multiplier in ROUNDS:
        state ^= np.right_shift(state, np.uint64(shift), out=shifted)
        state *= np.uint64(multiplier)
    state ^= np.right_shift(state, np.uint64(LAST_SHIFT), out=shifted)
    return state


@cache
def _increments(count: int) -> np.ndarray:
    return np.arange(1, count + 1, dtype=np.uint64) * np.uint64(INCREMENT)


def half_words(key: int, start: int, count: int) -> np.ndarray:
    """Each word's low 32 bits, then its high 32 bits."""
    skip = start % 2
    halves = words(key, start // 2, (skip + count + 1) // 2).astype("<u8", copy=False).view("<u4")
    return halves[skip : skip + count]


def bits(key: int, start: int, count: int) -> np.ndarray:
    """Zeros and ones: each word's bits, lowest first."""
    skip = start % 64
    drawn = words(key, start // 64, (skip + count + 63) // 64).astype("<u8", copy=False)
    return np.unpackbits(drawn.view(np.uint8), bitorder="little")[skip : skip + count]


def uniform(key: int, start: int, count: int) -> np.ndarray:
    """float32 multiples of 2**-24 in [0, 1)."""
    return (half_words(key, start, count) >> np.uint32(8)).view(np.int32).astype(np.float32) * np.float32(2.0**-24)


def signed(key: int, start: int, count: int) -> np.ndarray:
    """float32 multiples of 2**-23 in [-1, 1)."""
    halves = half_words(key, start, count).view("<i4")
    halves >>= 8
    values = halves.astype(np.float32)
    values *= np.float32(2.0**-23)
    return values


def open_uniform(key: int, start: int, count: int) -> np.ndarray:
    """float64 values strictly between 0 and 1."""
    return (half_words(key, start, count) + 0.5) * 2.0**-32


def away_from_zero(key: int, start: int, count: int) -> np.ndarray:
    """float32 multiples of 2**-8 with a size in [0.5, 1), which are exact in every lane's dtype."""
    return _AWAY_FROM_ZERO.take(half_words(key, start, count) >> np.uint32(24))


def integers(key: int, start: int, count: int, low: int, high: int) -> np.ndarray:
    drawn = words(key, start, count)
    if high - low < 2**64:
        drawn %= np.uint64(high - low)
    return (drawn + np.uint64(low % 2**64)).view(np.int64)


def exact_normal_knots() -> np.ndarray:
    quantile = NormalDist().inv_cdf
    return np.array([quantile((index + 0.5) / (NORMAL_CELLS + 1)) for index in range(NORMAL_CELLS + 1)])


@cache
def normal_table() -> tuple[np.ndarray, np.ndarray]:
    """The quantile at each cell's lower end, and how much it rises over the cell."""
    # Rounding hides the last bits of log(), which differ between C libraries.
    knots = np.round(exact_normal_knots() * KNOT_GRID) / KNOT_GRID
    return knots, np.diff(knots, append=knots[-1])


def normal_quantile(probability: np.ndarray) -> np.ndarray:
    """The standard normal's inverse distribution function, from a table that ends at 4.3 sigma."""
    knots, slopes = normal_table()
    position = probability * NORMAL_CELLS
    cell = position.astype(np.int64)
    return knots[cell] + slopes[cell] * (position - cell)


def fill(tensor: torch.Tensor, values: Values, block: int = BLOCK) -> torch.Tensor:
    """Overwrite a tensor in logical element order, whatever its strides and device."""
    target = tensor.detach()
    dense = target if target.is_contiguous() else torch.empty_like(target, memory_format=torch.contiguous_format)
    flat = (torch.view_as_real(dense) if dense.is_complex() else dense).view(-1)
    for start in range(0, flat.numel(), block):
        count = min(block, flat.numel() - start)
        drawn = values(start, count)
        flat[start : start + count].copy_(torch.from_numpy(drawn) if isinstance(drawn, np.ndarray) else drawn)
    if dense is not target:
        target.copy_(dense)
    return tensor
