"""Tells by its values which weight a tensor on its own is an average of, since it has no name or place to tell by."""

from collections.abc import Sequence

import numpy as np

FEWEST_ELEMENTS = 4
"""A smaller tensor may lie among a weight's values by chance."""


def is_average_of(values: np.ndarray, history: Sequence[np.ndarray], slack: float) -> bool:
    """Whether each number of a sketch lies between the least and the greatest that the weight's sketch has had.

    An average that started from zeros does so once it is multiplied by some factor above 1.
    """
    low, high = np.min(history, axis=0), np.max(history, axis=0)
    if ((low - slack <= values) & (values <= high + slack)).all():
        return True
    clear = np.abs(values) > slack
    if clear.sum() < FEWEST_ELEMENTS:
        return False
    factors = np.array([bound[clear] / (values[clear] + error) for bound in (low, high) for error in (-slack, slack)])
    return bool(max(1.0, factors.min(0).max()) <= factors.max(0).min())
