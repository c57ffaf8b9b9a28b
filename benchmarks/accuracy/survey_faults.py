"""The faults that the survey plants in a model."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import goldens

HALF_SIZES = {torch.float16: 3e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Fault:
    """Multiplies a module's output, or the gradient that reaches it, by factors near 1."""

    kind: str
    size: float
    in_backward: bool
    only_in: torch.dtype | None = None
    """The dtype of the one lane that has the fault, if it is not in all of them."""

    def __str__(self) -> str:
        lane = f" in {self.only_in}" if self.only_in else ""
        return f"{'backward' if self.in_backward else 'forward'} {self.kind}{lane}"

    def applied(self, x: Tensor) -> Tensor:
        pattern = torch.ones(x.shape)
        if self.kind == "skew":  # Every other element, since a norm would undo one scale for all.
            pattern = (torch.arange(x.numel()) % 2).reshape(x.shape)
        elif self.kind == "noise":  # Not torch's global generator, which would move the model's own draws.
            pattern = torch.from_numpy(np.random.default_rng(0).standard_normal(x.shape))
        return (x.double() * (1 + self.size * pattern.double())).to(x.dtype)


EVERY_LANE = [Fault("skew", 1e-3, in_backward) for in_backward in (False, True)]
HALF_ONLY = [
    Fault(kind, size, in_backward, dtype)
    for (dtype, size), kind, in_backward in product(HALF_SIZES.items(), ("wrong scale", "noise"), (False, True))
]


class Faulty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, fault: Fault) -> Tensor:
        ctx.fault = fault
        return x.clone() if fault.in_backward else fault.applied(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.fault.applied(grad), None


def first_tensor(output: Any) -> Tensor | None:
    value = output[0] if isinstance(output, tuple) else output
    return value if isinstance(value, Tensor) and value.numel() > 1 else None


def with_first(output: Any, tensor: Tensor) -> Any:
    return (tensor, *output[1:]) if isinstance(output, tuple) else tensor


def live_modules(case: goldens.Case) -> list[str]:
    """The modules whose output reaches the model's: only there is a fault a bug."""
    model: Any = case.model()
    live = set()
    for name, module in model.eval().named_modules():

        def watch(module: nn.Module, args: Any, output: Any, name: str = name) -> Any:
            if not name or (tensor := first_tensor(output)) is None or not tensor.requires_grad:
                return None
            # A copy, since a router also uses its logits itself while its caller drops them.
            copy = tensor.clone()
            copy.register_hook(lambda grad: live.add(name))
            return with_first(output, copy)

        module.register_forward_hook(watch)
    model(**case.inputs())[0].sum().backward()
    # Routing depends on the weights, so an expert that is live here may get no token in the golden.
    return sorted(name for name in live if ".expert_" not in name)


def with_fault(build: Callable[[], Any], name: str, fault: Fault) -> Callable[[], nn.Module]:
    def faulty() -> nn.Module:
        model = build()

        def spoil(module: nn.Module, args: Any, output: Any) -> Any:
            if fault.only_in not in (None, next(model.parameters()).dtype):
                return None
            return with_first(output, Faulty.apply(first_tensor(output), fault))

        model.get_submodule(name).register_forward_hook(spoil)
        return model

    return faulty
