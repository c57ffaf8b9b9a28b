"""The one formula behind every tolerance."""


def tolerance(measured: float, margin: float, *floors: float) -> float:
    """The largest error that was measured, times a margin, and no less than any floor.

    A floor is an error that honest code may have though no run showed it, such as one rounding of the result.
    """
    return max((margin * measured, *floors))
