"""What `scratch=` lets a candidate overwrite."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from goldens.base.errors import CaseError
from goldens.run.subject.inputs import Inputs
from goldens.run.trees import tensors_of

UPSTREAM, OUTPUT = "upstream", "output"


@dataclass(frozen=True)
class Write:
    """Something that a run overwrote, besides its new results."""

    what: str
    """In words that follow "the candidate"."""
    declared_as: frozenset[int | str]
    """The entries of `scratch=` that allow it."""


def arguments_by_tensor(inputs: Inputs) -> dict[str, frozenset[int | str]]:
    """For each tensor in the inputs, by name, the positions or keywords that it is passed under."""
    items = inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs)
    held = {argument: set(map(id, tensors_of(value).values())) for argument, value in items}
    return {
        name: frozenset(argument for argument, ids in held.items() if id(tensor) in ids)
        for name, tensor in tensors_of(inputs).items()
    }


def declared_scratch(name: str, scratch: Any, inputs: Inputs) -> frozenset[int | str]:
    """Check the user's `scratch=` against the inputs."""
    entries = list(scratch) if isinstance(scratch, Iterable) and not isinstance(scratch, str) else [scratch]
    valid = [*sorted(set().union(*arguments_by_tensor(inputs).values()), key=str), UPSTREAM, OUTPUT]
    for entry in entries:
        if type(entry) not in (int, str) or entry not in valid:
            shown = repr(entry) if isinstance(entry, int | str | None) else f"a {type(entry).__name__}"
            raise CaseError(
                f"{name}: scratch= lists {shown}, which is not the position or keyword of an input that holds a "
                f"tensor. Choose from {valid}."
            )
    return frozenset(entries)
