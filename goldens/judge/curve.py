"""A number's course against its golden's, as plain data for a plot."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CurvePoint:
    step: int
    expected: float
    allowed: float
    """How far from `expected` the value may be."""
    found: float | None


@dataclass(frozen=True)
class Curve:
    name: str
    points: list[CurvePoint]
