"""What the dispatch modes share."""

from functools import cache
from typing import Any

import torch

from goldens.base.torch_private import (
    UncompiledMode,
    call_composite,
    call_kernel,
    is_composite,
    schema_of,
    tree_leaves,
)

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_CONTAINERS = frozenset({tuple, list, dict})
_SCALARS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout})


class KernelMode(UncompiledMode):
    """A mode that sees basic operations only, wherever they are called from."""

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
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        plain = all(type(t) in (torch.Tensor, torch.nn.Parameter) and t.layout is torch.strided for t in tensors)
        if not tensors or not plain or any(t.is_quantized for t in tensors):
            return func(*args, **kwargs)
        with self:
            return call_kernel(func, next((t.device for t in tensors if not t.is_cpu), tensors[0].device), args, kwargs)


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


def bind(func: Any, args: Args, kwargs: Kwargs) -> Kwargs:
    """An operation's arguments by name, defaults included."""
    names, defaults = _formals(func)
    return defaults | dict(zip(names, args, strict=False)) | kwargs


@cache
def _formals(func: Any) -> tuple[list[str], Kwargs]:
    formal = schema_of(func).arguments
    defaults = {argument.name: argument.default_value for argument in formal if argument.has_default_value()}
    return [argument.name for argument in formal], defaults
