"""Walks a graph, such as that of a run's values."""

from collections.abc import Callable, Iterable
from typing import TypeVar

N = TypeVar("N")


def reached(
    starts: Iterable[N], next_to: Callable[[N], Iterable[N]], passes: Callable[[N], bool] = lambda node: True
) -> list[N]:
    """The starts and all that `next_to` leads to from them, each once. A node that does not pass ends its way."""
    found: dict[N, None] = {}
    waiting = list(starts)
    while waiting:
        node = waiting.pop()
        if node not in found and passes(node):
            found[node] = None
            waiting += next_to(node)
    return list(found)
