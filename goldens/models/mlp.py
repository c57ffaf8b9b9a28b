"""A stack of linear layers as one autograd node."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from goldens.base.torch_private import addmm_relu, cpu_half_matmul_dtypes
from goldens.models.checks import check_size

_ACTIVATIONS = ("none", "relu", "sigmoid")
_CPU_HALF_MATMUL = cpu_half_matmul_dtypes()


def matmul_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype to multiply in: fp32 where torch's half-precision matmul is a slow fallback, else `x`'s."""
    if x.device.type != "cpu" or x.dtype not in (torch.float16, torch.bfloat16):
        return x.dtype
    # torch.compile cannot trace the oneDNN switch.
    native = x.dtype in _CPU_HALF_MATMUL and (torch.compiler.is_compiling() or torch.backends.mkldnn.enabled)
    return x.dtype if native else torch.float32


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # An idle .to() would leave a node in an exported graph.


def _autocasting(x: Tensor) -> bool:
    return x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)


def _without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if _autocasting(x) else nullcontext()


def _widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # With the weight on the left, each thread multiplies the rows that it has just widened. On the right, those rows
    # travel between cores, which can take a third longer where the cores share no cache.
    left, right = weight.float(), x.float().t()
    y = left.mm(right) if bias is None else torch.addmm(bias.float().unsqueeze(1), left, right)
    return y.t().to(x.dtype, memory_format=torch.contiguous_format)


def _layer(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    if x.is_cuda and bias is not None and activation == "relu" and not torch.compiler.is_compiling():
        return addmm_relu(bias, x, weight.t())
    if matmul_dtype(x) != x.dtype:
        y = _widened_linear(x, weight, bias)
    else:
        y = x.mm(weight.t()) if bias is None else torch.addmm(bias, x, weight.t())
    if activation == "relu":
        return y.relu_()
    return y.sigmoid_() if activation == "sigmoid" else y


def _through_activation(grad: Tensor, output: Tensor, activation: str, overwrite: bool) -> Tensor:
    # A compiler plans its own buffers.
    into = {"grad_input": grad} if overwrite and not torch.compiler.is_compiling() else {}
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, output, 0, **into)
    return torch.ops.aten.sigmoid_backward(grad, output, **into)


class _Stack(torch.autograd.Function):
    """All layers as one node. Its arguments are the activation, the layer count, the input, the weights and biases."""

    @staticmethod
    def forward(ctx: Any, activation: str, layers: int, x: Tensor, *parameters: Tensor) -> Tensor:
        weights, biases = parameters[:layers], parameters[layers:]
        values = [x]
        with _without_autocast(x):
            for index in range(layers):
                values.append(_layer(values[-1], weights[index], biases[index] if biases else None, activation))
        ctx.activation, ctx.layers = activation, layers
        # A layer's output gives its activation's derivative and is the next layer's input, so it is all we keep.
        ctx.save_for_backward(*weights, *(values[:-1] if activation == "none" else values))
        return values[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # once_differentiable would let a gradient penalty through as a constant.
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("MLP has no second derivative: drop create_graph=True, or use nn.Sequential")
        layers, saved = ctx.layers, ctx.saved_tensors
        weights, values = saved[:layers], saved[layers:]
        needs_input, *needs = ctx.needs_input_grad[2:]
        needs_weight, needs_bias = needs[:layers], needs[layers:]
        weight_grads: list[Tensor | None] = [None] * len(needs_weight)
        bias_grads: list[Tensor | None] = [None] * len(needs_bias)
        dtype, wide = grad.dtype, matmul_dtype(grad)
        with _without_autocast(grad):
            for index in reversed(range(layers)):
                if ctx.activation != "none":
                    # The last layer's gradient belongs to the caller.
                    grad = _through_activation(grad, values[index + 1], ctx.activation, overwrite=index < layers - 1)
                grad = _cast(grad, wide)
                if needs_bias and needs_bias[index]:
                    bias_grads[index] = _cast(grad.sum(0), dtype)
                if needs_weight[index]:
                    weight_grads[index] = _cast(grad.t().mm(_cast(values[index], wide)), dtype)
                if not (needs_input or any(needs_weight[:index]) or any(needs_bias[:index])):
                    break
                grad = _cast(grad.mm(_cast(weights[index], wide)), dtype)
        return None, None, grad if needs_input else None, *weight_grads, *bias_grads


class MLP(nn.Module):
    """A stack of linear layers that runs as one autograd node. The interface follows apex's.

    It has no second derivative, and does not work under `torch.func` transforms.

    Args:
        mlp_sizes: The input's width, and then each layer's.
        bias: Whether the layers have biases.
        activation: "relu", "sigmoid" or "none". It follows every layer, the last included.

    Raises:
        TypeError: `activation` is unknown, or a size is not a whole number.
        ValueError: There are fewer than two sizes, or one is below 1.

    Example:
        >>> mlp = MLP([8, 32, 4], activation="sigmoid")
        >>> mlp(torch.randn(5, 8)).shape
        torch.Size([5, 4])
    """

    def __init__(self, mlp_sizes: Sequence[int], bias: bool = True, activation: str = "relu") -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise TypeError(f"activation must be 'none', 'relu' or 'sigmoid', not {activation!r}")
        if len(mlp_sizes) < 2:
            raise ValueError(f"mlp_sizes needs the input's width and at least one layer's, not {list(mlp_sizes)}")
        for index, size in enumerate(mlp_sizes):
            check_size(f"mlp_sizes[{index}]", size)
        self.mlp_sizes = list(mlp_sizes)
        self.num_layers = len(mlp_sizes) - 1
        self.bias = bool(bias)
        self.activation = activation
        for index, (fan_in, fan_out) in enumerate(pairwise(mlp_sizes)):
            self.register_parameter(f"weight_{index}", nn.Parameter(torch.empty(fan_out, fan_in)))
            if bias:
                self.register_parameter(f"bias_{index}", nn.Parameter(torch.empty(fan_out)))
        self.reset_parameters()

    # Looked up on each use: a stored list would go stale when a parameter is replaced.
    @property
    def weights(self) -> tuple[Tensor, ...]:
        """The parameters `weight_0`, `weight_1` and so on, each `[out, in]`."""
        return tuple(getattr(self, f"weight_{index}") for index in range(self.num_layers))

    @property
    def biases(self) -> tuple[Tensor, ...]:
        """The parameters `bias_0`, `bias_1` and so on, or none with `bias=False`."""
        return tuple(getattr(self, f"bias_{index}") for index in range(self.num_layers)) if self.bias else ()

    def reset_parameters(self) -> None:
        """Draw normal weights with variance 2 / (in + out), and normal biases with variance 1 / out."""
        for weight in self.weights:
            nn.init.normal_(weight, std=math.sqrt(2 / sum(weight.shape)))
        for bias in self.biases:
            nn.init.normal_(bias, std=math.sqrt(1 / len(bias)))

    def forward(self, x: Tensor) -> Tensor:
        """Apply every layer.

        Args:
            x: A tensor `[..., mlp_sizes[0]]` with any strides.

        Returns:
            A tensor `[..., mlp_sizes[-1]]`.

        Raises:
            TypeError: `x` and the weights differ in dtype, outside autocast.
            ValueError: The last dimension of `x` is not `mlp_sizes[0]`.
        """
        width = self.mlp_sizes[0]
        if x.dim() == 0 or x.shape[-1] != width:
            raise ValueError(f"the input's last dimension must be {width}, but its shape is {list(x.shape)}")
        tensors = [x if x.dim() == 2 else x.reshape(-1, width), *self.weights, *self.biases]
        if _autocasting(x):
            dtype = torch.get_autocast_dtype(x.device.type)
            tensors = [t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]
        if tensors[0].dtype != tensors[1].dtype:
            raise TypeError(f"the input is {x.dtype} but the weights are {self.weights[0].dtype}: cast one with .to()")
        y = _Stack.apply(self.activation, self.num_layers, *tensors)
        return y if x.dim() == 2 else y.view(*x.shape[:-1], self.mlp_sizes[-1])

    def extra_repr(self) -> str:
        return f"{self.mlp_sizes}, bias={self.bias}, activation={self.activation!r}"
