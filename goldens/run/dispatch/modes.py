"""What the dispatch modes share."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from goldens.base.torch_private import (
    UncompiledMode,
    call_composite,
    call_kernel,
    is_composite,
    let_higher_order_operators_pass,
    schema_of,
    tree_leaves,
)
from goldens.run.dispatch.poison import ALLOCATORS, is_for_a_layer, poison

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_CONTAINERS = frozenset({tuple, list, dict})
_SCALARS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout})


ROUNDINGS = frozenset({"round", "round_", "floor", "floor_", "ceil", "ceil_", "trunc", "trunc_"})
OVERWRITING = frozenset({"copy_", "fill_", "zero_"})
"""The operations that write to their first argument without reading it."""
_RANKINGS = frozenset({"topk", "sort", "argmax", "argmin", "kthvalue", "max", "min", "median"})


class KernelMode(UncompiledMode):
    """A mode that sees basic operations only, wherever they are called from."""

    poisons = False
    """Whether `call` poisons new memory. Each mode costs a trip through Python, so one that is on anyway does it."""

    def dispatch(self, func: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
        # Under inference_mode, composite operations such as dropout and .float() arrive whole.
        # A jagged tensor answers questions such as its size through composites that would only ask again.
        if is_composite(func) and not (types and any(tensor.is_nested for tensor in tensors_in(args))):
            with self:
                return call_composite(func, args, kwargs)
        return self.handle(func, args, kwargs)

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run an operation. A custom operator may be Python that casts or draws, so the mode stays on inside it."""
        if func.namespace in ("aten", "prims", "profiler") or "c10d" in func.namespace:
            result = func(*args, **kwargs)
            if self.poisons and name_of(func) in ALLOCATORS and not is_for_a_layer():
                poison(result)
            return result
        tensors = tensors_in((args, kwargs))
        plain = all(type(t) in (torch.Tensor, torch.nn.Parameter) and t.layout is torch.strided for t in tensors)
        if not tensors or not plain or any(t.is_quantized for t in tensors):
            return func(*args, **kwargs)
        with self:
            return call_kernel(func, next((t.device for t in tensors if not t.is_cpu), tensors[0].device), args, kwargs)


class PlainMode(KernelMode):
    """Runs each operation as it is, for a run that has no other mode to poison its memory."""

    lets_compile = True

    def __init__(self) -> None:
        super().__init__()
        let_higher_order_operators_pass(PlainMode)

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return self.call(func, args, kwargs)


class Intercept(KernelMode):
    """Hands each operation to a function, which runs it and returns its result."""

    def __init__(self, handle: Callable[[Any, Args, Kwargs], Any]) -> None:
        super().__init__()
        self._handle = handle

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return self._handle(func, args, kwargs)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    if type(tree) not in _CONTAINERS:
        return [] if type(tree) in _SCALARS else [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    # This runs for every operation, and pytree takes several times as long.
    return [tensor for child in (tree.values() if type(tree) is dict else tree) for tensor in tensors_in(child)]


@cache
def name_of(func: Any) -> str:
    """`mm` for `aten::mm`; other namespaces are kept."""
    return schema_of(func).name.removeprefix("aten::")


def is_choice(func: Any, args: Args) -> bool:
    """Whether an operation ranks floating values and gives their indices, or rounds them to whole numbers."""
    name = name_of(func)
    ranks = name in _RANKINGS and (name.startswith("arg") or len(schema_of(func).returns) == 2)
    return (ranks or name in ROUNDINGS) and args[0].is_floating_point() and args[0].numel() > 0


def bind(func: Any, args: Args, kwargs: Kwargs) -> Kwargs:
    """An operation's arguments by name, defaults included."""
    names, defaults = formals(func)
    return defaults | dict(zip(names, args, strict=False)) | kwargs


@cache
def formals(func: Any) -> tuple[list[str], Kwargs]:
    """The names of an operation's arguments, and the defaults of those that have one."""
    formal = schema_of(func).arguments
    defaults = {argument.name: argument.default_value for argument in formal if argument.has_default_value()}
    return [argument.name for argument in formal], defaults


@cache
def written_names(func: Any) -> list[str]:
    """The names of the arguments that an operation declares that it writes to."""
    return [formal.name for formal in schema_of(func).arguments if formal.alias_info and formal.alias_info.is_write]


def written_by(func: Any, args: Args, kwargs: Kwargs) -> list[Any]:
    """The arguments that an operation writes to."""
    names = written_names(func)
    if func is torch.ops.aten.native_batch_norm.default and args[5]:
        names = ["running_mean", "running_var"]  # In training it writes to these, and does not declare it.
    return [value for name, value in bind(func, args, kwargs).items() if name in names] if names else []


def only_creates(name: str) -> bool:
    """Whether an operation reads only its argument's shape, or else introduces a constant."""
    return name.endswith("_like") or name.startswith("new_") or name == "lift_fresh"
