"""Changes the tensors in a module's output, in a way that torch.compile can trace for the usual containers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from goldens.run.trees import children_of, map_children


def with_each_tensor(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The value with `change` applied to each tensor in it."""
    if isinstance(value, Tensor):
        return change(value)
    if value is None or isinstance(value, (int, float, str)):
        return value
    if type(value) is tuple:
        return tuple([with_each_tensor(change, child) for child in value])
    if type(value) is list or type(value) is dict:
        places = list(value) if type(value) is dict else range(len(value))
        changed = [with_each_tensor(change, value[place]) for place in places]
        if all(new is value[place] for place, new in zip(places, changed, strict=True)):
            return value  # It may be a cache that its owner goes on filling.
        return dict(zip(places, changed, strict=True)) if type(value) is dict else changed
    children = children_of(value)
    return value if children is None else map_children(lambda _, part: with_each_tensor(change, part), value, children)
