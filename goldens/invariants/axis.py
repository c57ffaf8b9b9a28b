"""An axis of a model's inputs, such as time or the batch, and other inputs that differ only along it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from goldens.base.errors import CaseError
from goldens.invariants.runs import Runs
from goldens.numerics import stream
from goldens.numerics.tensors import holds_whole_numbers
from goldens.run.subject.inputs import Inputs
from goldens.run.trees import map_tensors

_IGNORED_LABEL = -100
Named = str | int | Sequence[str | int] | None
"""Inputs, by their names or positions."""


def is_mask(name: str, tensor: Tensor) -> bool:
    return "mask" in name.lower() or tensor.dtype is torch.bool


def is_label(name: str) -> bool:
    return name.lower().endswith(("label", "labels", "target", "targets"))


def is_content(name: str, tensor: Tensor) -> bool:
    """False for what only says where the content lies: masks, positions and lengths."""
    says_where = any(word in name.lower() for word in ("position", "length", "seqlen", "offset")) or name == "pos"
    return not (says_where and not tensor.is_floating_point()) and not is_mask(name, tensor)


@dataclass(frozen=True)
class Axis:
    """`dims` says, by each input's key, in which of its dimensions it has the axis."""

    inputs: Inputs
    size: int
    dims: Mapping[str, Sequence[int]]
    content: Mapping[str, int]
    """The inputs whose values may be replaced, each with its dimension."""
    labels: Collection[str]

    @classmethod
    def of(cls, runs: Runs, dim: int, chosen: Sequence[str], within: Callable[[str], bool] = bool) -> "Axis":
        """The axis that the `chosen` inputs have in `dim`. Other inputs follow if `within` holds for their name."""
        size, dims = runs.tensors[chosen[0]].shape[dim], {}
        for name, tensor in runs.tensors.items():
            key, fitting = runs.named_inputs[name], [d for d, own in enumerate(tensor.shape) if own == size]
            at_dim = [dim % tensor.dim()] if -tensor.dim() <= dim < tensor.dim() and tensor.shape[dim] == size else []
            if name in chosen or (within(name) and is_label(name)):
                dims[key] = at_dim
            elif within(name) and not is_content(name, tensor):
                # A mask may have the axis twice, for queries and keys, or after a dimension for the heads.
                is_square = len(fitting) > 1 and fitting[-2:] == [tensor.dim() - 2, tensor.dim() - 1] and dim != 0
                dims[key] = fitting[-2:] if is_square and tensor.dim() != 2 else at_dim or fitting[-1:]
        content = {runs.named_inputs[name]: dim % runs.tensors[name].dim() for name in chosen}
        labels = [key for name, key in runs.named_inputs.items() if is_label(name) and name not in chosen]
        return cls(runs.inputs, size, dims, content, labels)

    def taken(self, indices: Sequence[int]) -> "Axis":
        """The inputs with these places of the axis, in this order."""

        def take(key: str, tensor: Tensor) -> Tensor:
            for dim in self.dims.get(key, ()):
                tensor = tensor.index_select(dim, torch.tensor(indices, device=tensor.device))
            return tensor

        return replace(self, inputs=map_tensors(take, self.inputs), size=len(indices))

    def redrawn(self, where: Tensor) -> Inputs:
        """The inputs with other content where a mask along the axis is true. It may have one row for each sample."""

        def redraw(key: str, tensor: Tensor) -> Tensor:
            if key not in self.content:
                return tensor
            return torch.where(
                spread_over(where, tensor, self.content[key]), _other_values(tensor, self.content[key]), tensor
            )

        return map_tensors(redraw, self.inputs)

    def without_labels(self, where: Tensor) -> "Axis":
        def ignore(key: str, tensor: Tensor) -> Tensor:
            if key not in self.labels or not self.dims.get(key) or tensor.dtype is not torch.int64:
                return tensor
            return tensor.masked_fill(spread_over(where, tensor, self.dims[key][0]), _IGNORED_LABEL)

        return replace(self, inputs=map_tensors(ignore, self.inputs))


def spread_over(where: Tensor, tensor: Tensor, dim: int) -> Tensor:
    """A mask of the form [axis] or [batch, axis], shaped to broadcast over a tensor that has the axis in `dim`."""
    shape = [1] * tensor.dim()
    shape[dim] = where.shape[-1]
    if where.dim() == 2:
        rows = next(other for other, size in enumerate(tensor.shape) if other != dim and size == len(where))
        shape[rows] = len(where)
        where = where if rows < dim else where.T
    return where.reshape(shape).to(tensor.device)


def _other_values(tensor: Tensor, dim: int) -> Tensor:
    """Values that come from the tensor's own, so that ids stay in range and probabilities keep their sums."""
    if not tensor.is_floating_point() or holds_whole_numbers(tensor):
        known = tensor.unique()
        shifts = torch.from_numpy(stream.integers(stream.key_of("other ids"), 0, tensor.numel(), 1, max(len(known), 2)))
        places = torch.searchsorted(known, tensor.contiguous()) + shifts.view(tensor.shape).to(tensor.device)
        return known[places % len(known)]
    # The last term makes a difference where the axis only repeats one row.
    return 0.6 * tensor.roll(1, dim) + 0.3 * tensor.flip(dim) + 0.1 * tensor.roll(1, -1)


def chosen_inputs(runs: Runs, who: str, dim: int, named: Named, among: Callable[[str], bool] = bool) -> list[str]:
    """The inputs whose content an invariant changes. Raises CaseError unless they agree on the size of the axis."""
    given, case = runs.tensors, runs.case.name
    if named is not None:
        names = inputs_named(runs, who, named)
    else:
        names = [name for name, t in given.items() if among(name) and is_content(name, t) and not is_label(name)]
        names = [name for name in names if -given[name].dim() <= dim < given[name].dim()]
    if not names or not all(-given[name].dim() <= dim < given[name].dim() for name in names):
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in given.items())
        raise CaseError(f"{case}: {who} finds no input with a dimension {dim} among {shapes}. Give it dim= or input=.")
    if len({given[name].shape[dim] for name in names}) > 1:
        shapes = ", ".join(f"{name} {list(given[name].shape)}" for name in names)
        raise CaseError(
            f"{case}: {who} cannot tell which input is meant, since they differ in dimension {dim}: {shapes}. "
            f"Say which, as in {who}(input={names[0]!r})."
        )
    return names


def inputs_named(runs: Runs, who: str, named: Named) -> list[str]:
    """The names of those that an invariant's `input=` gives."""
    listed = [named] if isinstance(named, str | int) else named or ()
    return [input_named(runs, who, "input", each) for each in listed]


def input_named(runs: Runs, who: str, argument: str, wanted: str | int) -> str:
    """The name of the input that the user gave by its name or its position."""
    name = next((name for name, key in runs.named_inputs.items() if str(wanted) in (name, key)), None)
    if name is None:
        raise CaseError(
            f"{runs.case.name}: {who} finds no input {wanted!r}. "
            f"Give {argument}= one of {', '.join(map(repr, runs.named_inputs))}."
        )
    return name
