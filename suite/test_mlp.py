from itertools import pairwise

import torch
from torch import nn

import goldens
from goldens.export import C, OnnxRuntime, TorchExport, WebGPU
from goldens.models import MLP
from goldens.models.mlp import matmul_dtype

STANDARD = [480, 1024, 1024, 512, 256, 1]
SMALL = [20, 32, 24, 6]
ACTIVATIONS = {"none": nn.Identity, "relu": nn.ReLU, "sigmoid": nn.Sigmoid}


def sequential(sizes, bias=True, activation="relu"):
    layers = [(nn.Linear(a, b, bias=bias), ACTIVATIONS[activation]()) for a, b in pairwise(sizes)]
    return nn.Sequential(*(module for layer in layers for module in layer))


class AgainstSequential(goldens.GoldenCase, budget=50_000):
    sizes = SMALL

    def model(self):
        return MLP(self.sizes, **self.variant or {})

    def reference(self):
        return sequential(self.sizes, **self.variant or {})


class MLPStandard(AgainstSequential, seed=1):
    """Under seed 0 the last ReLU zeroes the whole output. Under this one, three rows in four are live."""

    sizes = STANDARD

    def inputs(self):
        return torch.rand(1024, 480) * 2 - 1

    def loss(self, output, inputs):
        return (output - 1).square().mean()


class MLPSmall(
    AgainstSequential,
    variants={
        f"{activation}_{'bias' if bias else 'no_bias'}": {"bias": bias, "activation": activation}
        for activation in ACTIVATIONS
        for bias in (True, False)
    },
):
    def inputs(self):
        # Leading batch dimensions, and a gap between elements.
        return torch.randn(3, 8, 40)[..., ::2]


class MLPFixedInput(AgainstSequential, gradients="parameters", train=True, autocast=True):
    """An input that needs no gradient, which lets backward skip a product."""

    def inputs(self):
        return torch.randn(24, 20)


class MLPClearOfZero(AgainstSequential, weights="keep", backends=[TorchExport(), OnnxRuntime(), C(), WebGPU()]):
    """No ReLU is near its kink, so rounding flips none, and half precision can judge every gradient closely."""

    sizes = [20, 32, 32, 24, 16, 6]

    def reference(self):
        stack = super().reference()
        for layer in stack[::2]:
            nn.init.uniform_(layer.weight, -0.08, 0.08)
            layer.bias.data = torch.where(torch.arange(layer.out_features) % 3 == 2, -2.0, 2.0)
        return stack

    def inputs(self):
        return torch.randn(24, 20)


def slow_half(dtype):
    return matmul_dtype(torch.empty(0, dtype=dtype)) is not dtype


# Where both sides call the same matmul, parity is the best possible, and 15% leaves room for the allocator.
PARITY = 1.15
LIMITS = {
    "cpu fp32": PARITY,
    "cpu fp16": 0.5 if slow_half(torch.float16) else PARITY,
    "cpu bf16": PARITY,
    "cuda fp16": None,  # Gated once `goldens record --timings` has stored a ratio for the GPU.
}


class MLPSpeed(AgainstSequential, seed=1, timing=LIMITS):
    """A smaller batch: one fp16 step of the reference takes seconds at the standard one, on many CPUs."""

    sizes = STANDARD

    def inputs(self):
        return torch.rand(64, 480) * 2 - 1
