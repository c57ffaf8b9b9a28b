"""Says where in a failing tensor the errors lie. That is known only of a tensor that is stored whole."""

from dataclasses import dataclass

import numpy as np

from goldens.numerics.summary import Summary
from goldens.spec.keys import Key


@dataclass(frozen=True)
class WrongElements:
    key: Key
    index: tuple[int, ...]
    """That of the worst element."""
    expected: float | complex
    found: float | complex
    confined: dict[int, list[int]]
    """For each dimension in which only some indices hold errors, those indices."""


def wrong_elements(key: Key, truth: Summary, found: Summary, allowed: float) -> WrongElements | None:
    """`allowed` is the tensor's tolerance as an L2 distance, or for integers as a count."""
    if truth.values is None or found.values is None or truth.buckets or truth.values.shape != found.values.shape:
        return None
    expected, actual = _elements(truth), _elements(found)
    differs = (expected != actual) & ((expected == expected) | (actual == actual))  # NaN equals NaN here.
    if expected.shape != actual.shape or not differs.any():
        return None
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(actual - expected), nan=np.inf, posinf=np.inf) if truth.inexact else 1.0
        errors = np.where(differs, errors, 0.0)
        index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        confined = confined_slices(np.square(errors), allowed**2 if truth.inexact else allowed)
    return WrongElements(key, index, expected[index].item(), actual[index].item(), confined)


def _elements(summary: Summary) -> np.ndarray:
    values = np.asarray(summary.values)
    if summary.dtype.startswith("complex"):
        return np.asarray(values[..., 0] + 1j * values[..., 1])
    return values.reshape(summary.shape or ())


def confined_slices(squares: np.ndarray, allowed: float) -> dict[int, list[int]]:
    """Along each dimension, the slices that fail on their own, if the tensor would pass without them."""
    confined = {}
    for dim in range(squares.ndim):
        sums = squares.sum(tuple(other for other in range(squares.ndim) if other != dim))
        wrong = sums > allowed
        # The gap keeps an error that is spread evenly, and only just too large, from looking confined.
        if wrong.any() and not wrong.all() and sums[~wrong].sum() <= min(allowed, sums[wrong].min() / 100):
            confined[dim] = np.flatnonzero(wrong).tolist()
    return confined
