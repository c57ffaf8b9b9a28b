"""Harmless rewrites of a built model. Each changes the model in place, and says whether it found anything to change."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Rewrite = Callable[[nn.Module], bool]


def _with_forward(model: nn.Module, applies: Callable[[Any], bool], forward: Callable[[Any, Tensor], Tensor]) -> bool:
    chosen = [module for module in model.modules() if applies(module)]
    for module in chosen:
        module.forward = MethodType(forward, module)
    return bool(chosen)


def channels_last(model: Any) -> bool:
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    for module in convolutions:
        module.register_forward_pre_hook(lambda _, args: args[0].contiguous(memory_format=torch.channels_last))
        module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    return bool(convolutions)


def split_sums(model: nn.Module) -> bool:
    """Each linear layer adds up four partial products, the last first, as tensor parallelism might."""

    def forward(layer: nn.Linear, x: Tensor) -> Tensor:
        parts = [functional.linear(*pair) for pair in zip(x.chunk(4, -1), layer.weight.chunk(4, -1), strict=True)]
        total = sum(parts[-2::-1], parts[-1])
        return total if layer.bias is None else total + layer.bias

    return _with_forward(model, lambda module: type(module) is nn.Linear, forward)


def bias_after_rounding(model: nn.Module) -> bool:
    def forward(layer: nn.Linear, x: Tensor) -> Tensor:
        return functional.linear(x, layer.weight) + layer.bias

    return _with_forward(model, lambda module: type(module) is nn.Linear and module.bias is not None, forward)


def other_norms(model: nn.Module) -> bool:
    """Layer norms are written out in the lane's own dtype, and written-out RMS norms are fused."""

    def unfused(norm: nn.LayerNorm, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        scaled = (
            centred * torch.rsqrt(centred.float().square().mean(-1, keepdim=True) + norm.eps).to(x.dtype) * norm.weight
        )
        return scaled if norm.bias is None else scaled + norm.bias

    def fused(norm: Any, x: Tensor) -> Tensor:
        return functional.rms_norm(x.to(norm.weight.dtype), norm.weight.shape, norm.weight, norm.variance_epsilon)

    def is_rms(module: nn.Module) -> bool:
        named = type(module).__name__.endswith(("RMSNorm", "T5LayerNorm")) and hasattr(module, "variance_epsilon")
        return named and isinstance(module.weight, nn.Parameter)

    return _with_forward(model, lambda module: type(module) is nn.LayerNorm, unfused) | _with_forward(
        model, is_rms, fused
    )


def fewer_modules(model: nn.Module) -> bool:
    """The innermost modules become their callers' own code, so that each segment holds several layers."""
    for module in [module for module in model.modules() if not any(True for _ in module.children())]:
        kind: Any = type(module)
        module.__class__ = type(kind.__name__, (kind,), {"__call__": kind.forward})
    return True


def regrouped(model: nn.Module) -> bool:
    """Each activation moves into a new container, which gives it another name."""
    moved = False
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child).__module__.endswith(("activations", "modules.activation")):
                setattr(parent, name, nn.Sequential(child))
                moved = True
    return moved


REWRITES: dict[str, Rewrite] = {
    rewrite.__name__.replace("_", " "): rewrite
    for rewrite in (channels_last, split_sums, bias_after_rounding, other_norms, fewer_modules, regrouped)
}
