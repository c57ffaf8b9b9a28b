"""Gives a subject its reference's weights, and names its gradients after them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from goldens.base.errors import CaseError
from goldens.run.subject.weights import buffers_of, origins_of, parameters_of
from goldens.run.user_code import user_code
from goldens.spec.case import Case

StaysItsOwn = Callable[[Tensor, Tensor | None], bool]
"""Given a tensor of the subject, and the reference's that it is paired with."""


def _paired(subject: Mapping[str, Tensor], reference: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Pair by name; what is left pairs by order among the tensors of one shape."""
    pairs = {
        name: reference[name] for name, t in subject.items() if name in reference and reference[name].shape == t.shape
    }
    spare = defaultdict(list)
    for name, tensor in reference.items():
        if name not in pairs:
            spare[tensor.shape].append(tensor)
    for name, tensor in subject.items():
        if name not in pairs and spare[tensor.shape]:
            pairs[name] = spare[tensor.shape].pop(0)
    return pairs


def copy_values(tensor: Tensor, source: Tensor) -> None:
    tensor.data = source.detach().clone()


class Link(Protocol):
    """Gives a subject's results the names and forms of the model that its weights came from."""

    def users(self) -> dict[str, list[str]]: ...

    def gradients(self, of_subject: Mapping[str, Tensor | None]) -> dict[str, Tensor | None]: ...

    def buffers(self, of_subject: Mapping[str, Tensor]) -> dict[str, Tensor]: ...


class ReferenceLink:
    def __init__(
        self,
        case: Case,
        reference: nn.Module,
        subject: nn.Module,
        stays_its_own: StaysItsOwn | None = None,
        give: Callable[[Tensor, Tensor], None] = copy_values,
    ) -> None:
        """Copy the weights and buffers, but for those that stay the subject's own. `weight_map` has the last word."""
        self._parameters, self._buffers = parameters_of(reference), buffers_of(reference)
        parameters, buffers = parameters_of(subject), buffers_of(subject)
        mapped: dict[str, Tensor] = {}
        if case.weight_map:
            with user_code(case, "weight_map()"):
                mapped = dict(case.weight_map(self._parameters | self._buffers))
        if unknown := mapped.keys() - parameters.keys() - buffers.keys():
            raise CaseError(f"{case.name}: weight_map() returned {min(unknown)!r}, which is not a weight of the model.")
        for name, value in mapped.items():
            if not isinstance(value, Tensor):
                kind = type(value).__name__
                raise CaseError(f"{case.name}: weight_map() returned a {kind} for {name!r}. Return a tensor.")
        guessed = self._parameters
        if case.weight_map:
            guessed = {name: tensor for name, tensor in guessed.items() if name in parameters}
        self._sources = _paired(parameters, guessed) | _paired(buffers, self._buffers) | mapped
        for name, tensor in (parameters | buffers).items():
            source = self._sources.get(name)
            if name not in mapped and stays_its_own and stays_its_own(tensor, source):
                continue
            if source is not None and source.shape == tensor.shape:
                give(tensor, source)
            elif source is not None or name in parameters:
                raise CaseError(
                    f"{case.name}: the reference has no weight of shape {list(tensor.shape)} for the model's {name!r}. "
                    "Define weight_map() to make the model's weights from the reference's."
                )

    def users(self) -> dict[str, list[str]]:
        """For each of the reference's weights and buffers, the subject's that are made from it."""
        names = {id(tensor): name for name, tensor in (self._parameters | self._buffers).items()}
        users = defaultdict(list)
        for name, source in self._sources.items():
            for origin in map(id, origins_of([source])):
                if origin in names:
                    users[names[origin]].append(name)
        return dict(users)

    def sole_heirs(self) -> dict[str, str]:
        """For each of the subject's weights whose gradient is that of one of the reference's, that one's name."""
        return {
            users[0]: name
            for name, users in self.users().items()
            if len(users) == 1 and self._sources[users[0]] is self._parameters.get(name)
            if self._parameters[name].requires_grad
        }

    def gradients(self, of_subject: Mapping[str, Tensor | None]) -> dict[str, Tensor | None]:
        """Carry gradients back through the mapping, which may have joined or transposed weights."""
        differentiable = {name for name, source in self._sources.items() if source.requires_grad}
        known = {name: grad for name, grad in of_subject.items() if grad is not None and name in differentiable}
        wanted = {name: tensor for name, tensor in self._parameters.items() if tensor.requires_grad}
        result: dict[str, Tensor | None] = dict.fromkeys(self._parameters)
        if known:
            sources = [self._sources[name] for name in known]
            grads = [grad.to_dense().to(source) for grad, source in zip(known.values(), sources, strict=True)]
            by_source = dict(zip(map(id, sources), grads, strict=True))
            if len(by_source) == len(sources) and all(source.is_leaf for source in sources):  # Paired one to one.
                return result | {name: by_source.get(id(tensor)) for name, tensor in wanted.items()}
            pulled = torch.autograd.grad(sources, list(wanted.values()), grads, allow_unused=True, retain_graph=True)
            result.update(zip(wanted, pulled, strict=True))
        return result

    def buffers(self, of_subject: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The subject's buffers under the reference's names. One that the subject lacks stays as it began."""
        current = {id(self._sources[name]): buffer for name, buffer in of_subject.items() if name in self._sources}
        return {name: current.get(id(buffer), buffer) for name, buffer in self._buffers.items()}
