"""Relates a rank's part of a tensor to the whole that the golden holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from goldens.distributed.world import World
from goldens.numerics.tensors import is_inexact
from goldens.run.executors.eager import upstream_gradient

Name = TypeVar("Name", bound=str)
ShapeOrNone = tuple[int, ...] | None


@dataclass(frozen=True)
class Cut:
    """The whole is the ranks' parts, joined along `dim`."""

    dim: int
    sizes: list[int]


def cut_of(whole: ShapeOrNone, parts: Sequence[ShapeOrNone]) -> Cut | None:
    """Shapes tell where a tensor was cut: the parts are shorter than the whole in just that dimension."""
    shapes = [part for part in parts if part is not None and whole is not None and len(part) == len(whole)]
    if whole is None or len(shapes) < len(parts):
        return None
    dims = [dim for dim, size in enumerate(whole) if any(shape[dim] != size for shape in shapes)]
    if len(dims) != 1:
        return None
    # Whether the sizes add up is for the comparison to say, which then shows the whole shape.
    sizes = [shape[dims[0]] for shape in shapes]
    return Cut(dims[0], sizes)


def _is_distributed(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "full_tensor")


@dataclass(frozen=True)
class Gatherer:
    """All ranks call each method together."""

    world: World
    mesh: Any
    device: str
    share: float | None
    """This rank's share of a split batch."""
    weights: Mapping[str, float] = field(default_factory=dict)
    """This rank's weight in each output for which that is not its share, such as 1 in a sum."""

    def shapes(self, tensors: Mapping[Name, Tensor | None]) -> dict[Name, list[ShapeOrNone]]:
        """Each key's shape on every rank, in one order for all of them."""
        own = {key: None if tensor is None else tuple(tensor.shape) for key, tensor in tensors.items()}
        everyone = self.world.exchange(own)
        return {key: [shapes.get(key) for shapes in everyone] for shapes in everyone for key in shapes}

    def upstream(
        self, name: str, root: Tensor, whole: ShapeOrNone, parts: list[ShapeOrNone], seed: int | None
    ) -> Tensor:
        """This rank's part of the gradient that one process starts from. With no `seed`, that is one."""
        cut = cut_of(whole, parts)
        shape = list(root.shape)
        if cut:
            shape[cut.dim] = sum(cut.sizes)
        like = torch.ones((), dtype=root.dtype, device=root.device).expand(shape)
        gradient = like.clone() if seed is None else upstream_gradient(name, like, seed)
        if cut:
            gradient = gradient.split(cut.sizes, cut.dim)[self.world.rank]
        if self.share is not None:
            # The engines average over ranks, where the whole batch's gradient is a sum over its parts.
            gradient = gradient * (self.world.size if cut else self.world.size * self.weights.get(name, self.share))
        return _distributed_like(gradient, root) if _is_distributed(root) else gradient

    def joined(self, tensor: Any, whole: ShapeOrNone, parts: list[ShapeOrNone]) -> Tensor | None:
        """A sharded tensor in full. Any other stays this rank's own copy."""
        if tensor is None:
            return None
        if _is_distributed(tensor):
            tensor = tensor.full_tensor()
        cut = cut_of(whole, parts)
        if not cut:
            return tensor if type(tensor) is Tensor else tensor.clone()  # Waits for a collective in flight.
        own = tensor.to(self.device).to_dense().movedim(cut.dim, 0)
        result = torch.empty(sum(cut.sizes), *own.shape[1:], dtype=own.dtype, device=self.device)
        for rank, piece in enumerate(result.split(cut.sizes)):
            if rank == self.world.rank:
                piece.copy_(own)
            if piece.numel():  # As bytes, since back ends lack some dtypes.
                dist.broadcast(piece.view(-1).view(torch.uint8), rank, self.mesh.get_group())
        return result.movedim(0, cut.dim)

    def output(self, name: str, tensor: Tensor | None, whole: ShapeOrNone, parts: list[ShapeOrNone]) -> Tensor | None:
        """Under a split batch, a floating output with no batch dimension is a mean over the batch by default."""
        if self.share is None or tensor is None or set(parts) != {whole}:
            return self.joined(tensor, whole, parts)
        if not is_inexact(tensor) and name not in self.weights:
            return self.joined(tensor, whole, parts)
        return self._weighted_sum(tensor, self.weights.get(name, self.share))

    def input_gradient(self, leaf: Tensor, parts: list[ShapeOrNone]) -> Tensor | None:
        """No engine averages these. Under a split batch, each rank has the gradient of its own samples."""
        if self.share is None or not any(part is not None for part in parts):
            return leaf.grad
        return self._weighted_sum(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, 1 / self.world.size)

    def _weighted_sum(self, tensor: Tensor, weight: float) -> Tensor:
        wide = torch.complex128 if tensor.is_complex() else torch.float64
        total = tensor.detach().to_dense().to(self.device, wide, copy=True).contiguous().mul_(weight)
        dist.all_reduce(total, group=self.mesh.get_group())
        return total.to(tensor.dtype)


def _distributed_like(whole: Tensor, like: Any) -> Tensor:
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = [Replicate() if placement.is_partial() else placement for placement in like.placements]
    return distribute_tensor(whole.contiguous(), like.device_mesh, placements)
