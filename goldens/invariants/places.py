"""Picks the protected places out of a tensor, wherever that tensor has the axis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from torch import Tensor


@dataclass(frozen=True)
class Places:
    """The places along one axis that must stay, before and after a change. They correspond in their order."""

    before: Tensor
    after: Tensor
    """Booleans along the axis. With a second dimension in front, each row of the batch has its own."""
    gauge_size: int
    """The size of the axis in the gauge run."""
    dim: int
    """Where the inputs have the axis. If the model cannot be gauged, a tensor is taken to have it there too."""

    def aligned(self, before: Tensor, after: Tensor, gauge: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        dims = self._dims(before, gauge)
        if not dims or before.dim() != after.dim():
            return
        size = self.before.shape[-1]
        # A dimension that holds the axis and something else, as [batch * time] does, may have either outermost.
        orders = product(*([False, True] if before.shape[dim] > size else [False] for dim in dims))
        for is_outer in orders:
            was, now = (
                _split(t, dims, places.shape[-1], is_outer)
                for t, places in ((before, self.before), (after, self.after))
            )
            if was is not None and now is not None:
                yield from self._selected(was, now, len(dims))

    def _dims(self, tensor: Tensor, gauge: Tensor | None) -> list[int]:
        """The dimensions that grow in proportion to the axis."""
        size = self.before.shape[-1]
        if gauge is not None:
            sizes = enumerate(zip(tensor.shape, gauge.shape, strict=False))
            return [dim for dim, (own, other) in sizes if own % size == 0 and own * self.gauge_size == other * size]
        fitting = [dim for dim, own in enumerate(tensor.shape) if own == size]
        return fitting if len(fitting) == 1 else [dim for dim in fitting if dim == self.dim]

    def _selected(self, was: Tensor, now: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The tensors have their `count` copies of the axis last, as attention's scores have two."""
        if was.shape[:-count] != now.shape[:-count]:
            return
        if self.before.dim() == 1:
            yield was[..., _on_all(self.before, count)], now[..., _on_all(self.after, count)]
            return
        for rows in (dim for dim, size in enumerate(was.shape[:-count]) if size == len(self.before)):
            first, second = (tensor.movedim(rows, -count - 1) for tensor in (was, now))
            yield first[..., _on_all(self.before, count)], second[..., _on_all(self.after, count)]


def _split(tensor: Tensor, dims: Sequence[int], size: int, is_outer: Sequence[bool]) -> Tensor | None:
    """The tensor with the axis taken out of each of these dimensions, and put last."""
    for dim, outer in zip(dims, is_outer, strict=True):
        if tensor.shape[dim] % size:
            return None
        parts = tensor.unflatten(dim, (size, -1) if outer else (-1, size))
        tensor = parts.movedim(dim if outer else dim + 1, -1)
    return tensor.cpu()


def _on_all(places: Tensor, count: int) -> Tensor:
    """True where each of `count` positions is protected."""
    found = places
    for more in range(1, count):
        found = found[..., None] & places.reshape(*places.shape[:-1], *[1] * more, -1)
    return found
