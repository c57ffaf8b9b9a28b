"""Judge a measured ratio against a stored one or a declared limit."""

import math
from typing import Literal

from goldens.timing.ratio import TimeRatio, check_ratio

# Ratios drift between runs on one machine by more than any single run's interval shows.
SLACK = 1.1


def allowed_ratio(*, stored: float | None = None, limit: float | None = None) -> float:
    """Return the largest ratio that passes: the stored one plus 10%, or the declared limit if that is lower.

    Pass it to `time_ratio` as `limit`, so that timing goes on until `gate` can decide.
    """
    check_ratio("stored", stored)
    check_ratio("limit", limit)
    if stored is None and limit is None:
        raise ValueError("a timing gate needs a stored ratio or a declared limit")
    return min(math.inf if stored is None else stored * SLACK, math.inf if limit is None else limit)


def gate(
    measured: TimeRatio, *, stored: float | None = None, limit: float | None = None
) -> Literal["ok", "slower", "inconclusive"]:
    """Return "ok" or "slower" if the whole interval lies on one side of the allowed ratio, else "inconclusive"."""
    allowed = allowed_ratio(stored=stored, limit=limit)
    if measured.low > allowed:
        return "slower"
    return "ok" if measured.high <= allowed else "inconclusive"
