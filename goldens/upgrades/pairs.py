"""A pairing of the weights that a model has now with those that it was recorded with."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from goldens.numerics.summary import Shape


@dataclass(frozen=True)
class Piece:
    """A weight, or a part of one."""

    name: str
    index: int | None = None
    """Its place in a stack."""
    transposed: bool = False
    span: tuple[int, int, int] | None = None
    """A dimension, a start and a length."""

    @property
    def is_whole(self) -> bool:
        return self == Piece(self.name)

    def of(self, weight: Tensor) -> Tensor:
        part = weight if self.index is None else weight[self.index]
        part = part.mT if self.transposed else part
        return part.narrow(*self.span) if self.span else part


@dataclass(frozen=True)
class Pair:
    """Two pieces that hold the same values, in the same order."""

    old: Piece
    new: Piece

    @property
    def is_rename(self) -> bool:
        return self.old.is_whole and self.new.is_whole


def copy_piece(target: Tensor, source: Tensor) -> None:
    target.copy_(source.reshape(target.shape))


def as_recorded_weights(
    pairs: Iterable[Pair], shapes: Mapping[str, Shape], tensors: Mapping[str, Tensor | None]
) -> Iterator[tuple[str, Tensor | None]]:
    """Put present weights, or their gradients, together in the recorded weights' shapes, one at a time."""
    parts: dict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        parts[pair.old.name].append(pair)
    for name, own in parts.items():
        given = [(pair, tensor) for pair in own if (tensor := tensors.get(pair.new.name)) is not None]
        if not given or (own[0].is_rename and given[0][1].shape == shapes[name]):
            yield name, given[0][1] if given else None
            continue
        whole = given[0][1].new_zeros(shapes[name], layout=torch.strided)
        for pair, tensor in given:
            copy_piece(pair.old.of(whole), pair.new.of(tensor.detach().to_dense()))
        yield name, whole
