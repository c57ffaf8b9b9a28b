"""Says where a model's tokens first differ from its golden's."""

import numpy as np

from goldens.numerics.summary import Summary
from goldens.spec.keys import Key


def describe_tokens(key: Key, truth: Summary, found: Summary) -> str | None:
    """The first position along the last dimension at which two sequences of integers differ, with both tokens.

    It is None for anything but sequences or batches of them that are stored whole, and if they do not differ.
    """
    was, now = truth.values, found.values
    if was is None or now is None or truth.buckets or found.buckets or truth.inexact or found.inexact:
        return None
    if was.ndim not in (1, 2) or was.ndim != now.ndim or was.shape[:-1] != now.shape[:-1]:
        return None
    shared = min(was.shape[-1], now.shape[-1])
    rows_was, rows_now = (np.atleast_2d(values)[:, :shared] for values in (was, now))
    places = np.argwhere((rows_was != rows_now).T)
    if len(places):
        position, row = places[0]
        where = f"position {position}" + f" of row {row}" * (was.ndim == 2)
        return f"{key} first differs at {where}: token {rows_now[row, position]}, was {rows_was[row, position]}"
    if was.shape != now.shape:
        return f"{key} has the same first {shared} tokens, and then {'ends' if now.shape[-1] == shared else 'goes on'}"
    return None
