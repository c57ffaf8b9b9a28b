"""Tells whether two streams hold the same samples in the same order, each with noise of its own."""

from collections.abc import Sequence

import numpy as np

from goldens.pipelines.samples import Glimpse

_FEWEST = 8
"""Fewer samples may line up by chance."""
_SHARE = 0.9


def line_up(first: Sequence[Glimpse], second: Sequence[Glimpse]) -> bool:
    """Whether each sample of one stream is the other's sample of the same place, apart from noise.

    Either every field that varies says so, or one field is exactly the same and has no pattern, as labels have none.
    """
    count = min(len(first), len(second))
    samples = [*first[:count], *second[:count]]
    if count < _FEWEST:
        return False
    verdicts = []
    for path in samples[0]:
        if len({len(sample.get(path, ())) for sample in samples}) > 1:
            return False
        ours, theirs = np.split(np.nan_to_num(np.array([sample[path] for sample in samples]), posinf=0, neginf=0), 2)
        is_equal = np.array_equal(ours, theirs)
        if is_equal and _has_no_pattern(ours):
            return True
        if (ours != ours[0]).any() or not is_equal:
            verdicts.append(_are_nearest(ours, theirs))
    return bool(verdicts) and all(verdicts)


def _are_nearest(ours: np.ndarray, theirs: np.ndarray) -> bool:
    distances = np.linalg.norm(ours[:, None] - theirs[None], axis=-1)
    own = distances.diagonal().copy()
    np.fill_diagonal(distances, np.inf)
    return bool((own < distances.min(1)).mean() >= _SHARE)


def _has_no_pattern(rows: np.ndarray) -> bool:
    """Right shards may share a counter, a cycle of classes or a run of one class, but not a random sequence."""
    steps = np.diff(rows, axis=0)
    is_cyclic = any(np.array_equal(rows[period:], rows[:-period]) for period in range(1, len(rows) - 2))
    rises, falls = ((sign * steps > 0).any(1).sum() for sign in (1, -1))
    return not is_cyclic and min(rises, falls) >= _FEWEST * 3 // 4
