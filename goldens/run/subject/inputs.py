"""Takes a model's inputs as the user gives them, and makes the copies that a run gets."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from goldens.base.errors import CaseError
from goldens.run.state import layouts
from goldens.run.trees import flatten, map_tensors, tensors_of

Inputs = tuple[Any, ...] | Mapping[str, Any]


def as_arguments(inputs: Any, given_as: str) -> Inputs:
    """A tuple of arguments or a dict of keywords. An error begins with `given_as`, such as "Net: inputs is"."""
    if _is_one_argument(inputs):
        return (inputs,)
    if not isinstance(inputs, tuple | Mapping):
        raise CaseError(
            f"{given_as} a {type(inputs).__name__}. "
            "Give a tensor, a tuple of arguments or a dict of keyword arguments. One argument is `(value,)`."
        )
    return inputs


def _is_one_argument(inputs: Any) -> bool:
    """Whether it is a tensor, or an object that holds some, such as a graph. A list might be meant either way."""
    if isinstance(inputs, Tensor | nn.utils.rnn.PackedSequence):
        return True
    if isinstance(inputs, Sequence | Mapping):
        return False
    return any(path for path, tensor in flatten(inputs)[0].items() if tensor is not None)


def converted_inputs(
    inputs: Inputs,
    convert: Callable[[str, Tensor], Tensor],
    takes_gradient: Callable[[str, Tensor], bool],
    dtype_of: Callable[[str, Tensor], Hashable] = lambda name, tensor: None,
    as_written: bool = True,
) -> tuple[Inputs, dict[str, Tensor]]:
    """The inputs with the values that `convert` gives, cut off from any graph, and those that take a gradient.

    One tensor passed twice stays one tensor, as in self-attention, and goes by its first name.
    """
    given = tensors_of(inputs, as_written)
    made = layouts.converted(given, convert, dtype_of, keep_memory=as_written)
    first_names = {id(tensor): name for name, tensor in reversed(made.items())}
    leaves = {
        name: tensor.requires_grad_()
        for name, tensor in made.items()
        if first_names[id(tensor)] == name and takes_gradient(name, given[name])
    }
    return map_tensors(lambda name, _: made[name], inputs, private=as_written), leaves
