"""Judges tensors against an fp64 run, and pays for further runs only while one of them fails."""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar


class _Judged(Protocol):
    @property
    def ok(self) -> bool: ...


K = TypeVar("K")
F = TypeVar("F", bound=_Judged)
Opinion = Callable[[list[K]], object]
"""Given the names that still fail, makes runs that show what else rounding explains, and widens their tolerances."""


def judged(names: Iterable[K], judge: Callable[[K], F], opinions: Iterable[Opinion[K]]) -> dict[K, F]:
    """Judge each tensor, and those that fail again after each opinion. An iterator keeps the opinions that are left."""
    findings, left = {name: judge(name) for name in names}, iter(opinions)
    while (failing := [name for name in findings if not findings[name].ok]) and (opinion := next(left, None)):
        opinion(failing)
        findings |= {name: judge(name) for name in failing}
    return findings
