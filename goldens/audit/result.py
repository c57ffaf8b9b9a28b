"""The result of an audit, as plain data."""

from dataclasses import dataclass

OUTPUT, GRADIENT, ROUNDING, WEIGHTS = "output", "gradient", "rounding", "weights"

Caught = dict[str, float | str | None]
"""For each kind of fault that was tried, the smallest caught: a relative size, a half precision, or None."""


@dataclass(frozen=True)
class Audit:
    case: str
    caught: dict[str, dict[str, Caught]]
    """By lane, then by module."""
    unreached: dict[str, str]
    """The modules in which no lane caught any fault, each with the reason."""
    unknown: dict[str, str]
    """The modules in which no fault can be planted, each with the reason."""
