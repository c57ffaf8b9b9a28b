"""Textbook formulas of torch's operators, for survey_operators.py. A sample with other arguments is skipped."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor


def softmax(x: Tensor, dim: int) -> Tensor:
    weights = (x - x.amax(dim, keepdim=True).detach()).exp()
    return weights / weights.sum(dim, keepdim=True)


def logsumexp(x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    peak = x.amax(dim, keepdim=True).detach()
    return ((x - peak).exp().sum(dim, keepdim=True).log() + peak).sum(dim, keepdim=keepdim)


def log_softmax(x: Tensor, dim: int) -> Tensor:
    return x - logsumexp(x, dim, keepdim=True)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def rms_norm(x: Tensor, shape: Any, weight: Tensor | None = None, *, eps: float) -> Tensor:
    return affine(x * (x.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt(), weight, None)


def layer_norm(
    x: Tensor, shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return affine(rms_norm(x - x.mean(list(range(-len(shape), 0)), keepdim=True), shape, eps=eps), weight, bias)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * (2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).sigmoid()
    return x * (-x / math.sqrt(2)).erfc() / 2


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else getattr(losses, reduction)()


def product(left: Tensor, right: Tensor) -> Tensor:
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


def added_product(x: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return beta * x + alpha * product(left, right)


def variance(x: Tensor, dim: Any = None, keepdim: bool = False, unbiased: bool = True) -> Tensor:
    total = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    return total / (x.numel() / total.numel() - unbiased)


def softplus(x: Tensor) -> Tensor:
    return x.exp().log1p()


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "softmax": softmax,
    "softmin": lambda x, dim: softmax(-x, dim),
    "log_softmax": log_softmax,
    "logsumexp": logsumexp,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "gelu": gelu,
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "tanh": lambda x: x.sinh() / x.cosh(),
    "silu": lambda x: x / (1 + (-x).exp()),
    "mish": lambda x: x * softplus(x).tanh(),
    "softplus": softplus,
    "logsigmoid": lambda x: -softplus(-x),
    "softsign": lambda x: x / (1 + x.abs()),
    "glu": lambda x, dim=-1: x.chunk(2, dim)[0] / (1 + (-x.chunk(2, dim)[1]).exp()),
    "elu": lambda x, alpha=1.0: x.where(x > 0, alpha * x.expm1()),
    "leaky_relu": lambda x, negative_slope=0.01: x.where(x > 0, negative_slope * x),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "tan": lambda x: x.sin() / x.cos(),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "exp2": lambda x: (x * math.log(2)).exp(),
    "log10": lambda x: x.log() / math.log(10),
    "hypot": lambda x, y: (x.square() + y.square()).sqrt(),
    "logaddexp": lambda x, y: (x.exp() + y.exp()).log(),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "mm": product,
    "bmm": product,
    "addmm": added_product,
    "baddbmm": added_product,
    "mv": lambda matrix, vector: (matrix * vector).sum(-1),
    "dot": lambda x, y: (x * y).sum(),
    "linear": lambda x, weight, bias=None: affine((x.unsqueeze(-2) * weight).sum(-1), None, bias),
    "var": variance,
    "std": lambda *args, **kwargs: variance(*args, **kwargs).sqrt(),
    "cumsum": lambda x, dim: x.sum(dim, keepdim=True) - x.flip(dim).cumsum(dim).flip(dim) + x,
    "mse_loss": lambda x, y, reduction="mean": reduced((x - y).square(), reduction),
    "l1_loss": lambda x, y, reduction="mean": reduced((x - y).abs(), reduction),
    "soft_margin_loss": lambda x, y, reduction="mean": reduced(softplus(-x * y), reduction),
    "normalize": lambda x, p=2, dim=1, eps=1e-12: x / (x.abs() ** p).sum(dim, keepdim=True).pow(1 / p).clamp(min=eps),
}
