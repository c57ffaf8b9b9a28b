"""Pairs the weights of two models that each keep their own."""

from collections.abc import Mapping

from torch import Tensor, nn

from goldens.base.devices import as_fp64
from goldens.numerics.equality import differ
from goldens.run.state.layouts import storage_of
from goldens.run.subject.weights import buffers_of, parameters_of, plain_name
from goldens.spec.keys import Key, Kind


class WeightPairs:
    """The weights and buffers that both sides have: one tensor, or two of equal name and value."""

    def __init__(self, candidate: nn.Module, reference: nn.Module) -> None:
        ours, theirs = _keyed(candidate), _keyed(reference)
        by_identity = {(key.kind, id(tensor)): key for key, tensor in theirs.items()}
        self._reference_keys = {key: key for key in ours if key in theirs and _equal(ours[key], theirs[key])}
        self._reference_keys |= {
            key: by_identity[key.kind, id(tensor)]
            for key, tensor in ours.items()
            if (key.kind, id(tensor)) in by_identity
        }
        self._dtypes = {key: tensor.dtype for key, tensor in theirs.items()}
        self._candidates_own = ours.keys() - self._reference_keys.keys()
        paired = set(self._reference_keys.values())
        self._unpaired = {key: tensor.detach() for key, tensor in theirs.items() if key not in paired}
        self.differing = [key.name for key in self._unpaired if key in ours]
        """The names that both sides have, with other values."""
        self.unnamed = [key.name for key in self._unpaired if key not in ours] if self._candidates_own else []
        """The reference's names that the candidate lacks, if it has weights of its own in their place."""
        self.are_other = bool(self._unpaired)
        """Whether the reference has any weight that the candidate lacks."""
        tables = {plain_name(name): tensor for name, tensor in candidate.named_buffers()}
        self.other_tables = {
            id(tensor)
            for name, tensor in reference.named_buffers()
            if plain_name(name) not in tables or not _equal(tables[plain_name(name)], tensor)
        }
        """The ids of the reference's buffers that the candidate holds in another form, if at all."""

    def uncompared(self, results: Mapping[Key, Tensor | None]) -> set[Key]:
        """The reference's gradients, and the buffers that it changed, for which the candidate has no counterpart."""
        return {
            key
            for key, before in self._unpaired.items()
            if (now := results.get(key)) is not None and (key.kind == Kind.GRAD or differ(before, now))
        }

    def of_reference(self, results: Mapping[Key, Tensor | None]) -> dict[Key, Tensor | None]:
        """The results that the candidate should give too."""
        return {key: tensor for key, tensor in results.items() if key not in self._unpaired}

    def of_candidate(self, results: Mapping[Key, Tensor | None], promoted: bool) -> dict[Key, Tensor | None]:
        """The results that the reference should give too, under its names and in its weights' dtypes."""
        found = {}
        for key, tensor in results.items():
            if known := self._reference_keys.get(key):
                found[known] = tensor if tensor is None or promoted else tensor.to(self._dtypes[known])
            elif key not in self._candidates_own:
                found[key] = tensor
        return found


def _keyed(module: nn.Module) -> dict[Key, Tensor]:
    groups = {Kind.GRAD: parameters_of(module), Kind.BUFFER: buffers_of(module)}
    return {Key(kind, name): tensor for kind, group in groups.items() for name, tensor in group.items()}


def _equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or storage_of(first) is None or storage_of(second) is None:
        return False
    first, second = first.detach(), second.detach().to(first.device)
    if first.dtype is not second.dtype:
        if not first.is_floating_point() or not second.is_floating_point():
            return False
        first, second = as_fp64(first), as_fp64(second)
    return not differ(first, second)
