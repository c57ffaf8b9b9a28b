"""Plays the rounding of fp32 kernels other than this machine's, for calibration.

A CPU sums pairwise or in double. Another kernel may add one term after another, and cuDNN may convolve by Winograd's
method or by FFT. All of these are honest, so their error is added to the result of each operation that sums.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from goldens.numerics import stream
from goldens.run.dispatch.modes import Args, Kwargs, bind, name_of
from goldens.run.probes import KernelProbe
from goldens.tolerance.constants import FAST_CONVOLUTION_ERROR, FEW_TERMS, SUM_ERROR

_PRODUCTS = {
    "mm": "self",
    "bmm": "self",
    "mv": "self",
    "dot": "self",
    "addmm": "mat1",
    "baddbmm": "batch1",
    "addmv": "mat",
}
_REDUCTIONS = frozenset({"sum", "mean", "var", "var_mean", "std", "linalg_vector_norm", "_adaptive_avg_pool2d"})


class OtherKernels(KernelProbe):
    """Adds other kernels' error to an fp32 run. Opposite signs of one `pattern` move each value both ways."""

    def __init__(self, sign: int, pattern: int) -> None:
        self.sign, self.pattern = sign, pattern

    def begin(self) -> None:
        self.count = 0

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        name = name_of(func)
        if name in _PRODUCTS or name in _REDUCTIONS or name.startswith(("convolution", "native_")):
            outputs = result if isinstance(result, tuple) else (result,)
            plain = all(
                type(t) in (Tensor, torch.nn.Parameter) and not t.is_nested for t in args if isinstance(t, Tensor)
            )
            if plain and all(t is None or (t.numel() and t.layout is torch.strided) for t in outputs):
                self._spoil(name, bind(func, args, kwargs), outputs)
        return result

    def _spoil(self, name: str, given: Kwargs, outputs: tuple[Any, ...]) -> None:
        errors: tuple[float, ...] = ()
        if name in _PRODUCTS:
            errors = (_error_of(given[_PRODUCTS[name]].shape[-1]),)
        elif name in _REDUCTIONS:
            errors = (_error_of(given["self"].numel() / outputs[0].numel()),) * 2
        elif name.startswith("convolution"):
            weight = given["weight"]
            fast = FAST_CONVOLUTION_ERROR * (
                weight.dim() > 3 and weight.shape[1] > 1 and math.prod(weight.shape[2:]) > 1
            )
            over_batch = _error_of(given["input"].numel() / given["input"].shape[1])
            errors = (max(fast, _error_of(weight[0].numel())), max(fast, over_batch), over_batch)
        elif name == "native_batch_norm" and given["training"]:
            self._spoil_batch_norm(given, *outputs)
        elif name == "native_group_norm":
            errors = (_error_of(given["C"] * given["HxW"] / given["group"]),)
        elif name in ("native_batch_norm_backward", "native_group_norm_backward"):
            errors = (_error_of(given["input"].numel() / given["input"].shape[1]),) * 3
        elif name == "native_layer_norm_backward":
            errors = (0.0, *(_error_of(given["mean"].numel()),) * 2)
        for output, error in zip(outputs, errors, strict=False):
            if error and output is not None and output.dtype is torch.float32:
                # Partial sums are as large as the row's values, even where the result is near zero.
                typical = output.square().mean(-1, keepdim=True)
                noise = self._noise(output, error) * ((output.square() + typical) / 2).sqrt()
                # Whole numbers are counts, positions and zeros, which every kernel gets exactly.
                output.data.add_(noise.nan_to_num_(0.0, 0.0, 0.0).masked_fill_(output == output.round(), 0))

    def _spoil_batch_norm(self, given: Kwargs, output: Tensor, mean: Tensor, scale: Tensor) -> None:
        """An error in a channel's statistics moves all its values together, and does not average out."""
        source = given["input"]
        error = _error_of(source.numel() / source.shape[1])
        if not error or output.dtype is not torch.float32:
            return
        shift, stretch = self._noise(mean, error) * torch.hypot(mean, 1 / scale), self._noise(scale, error)
        mean_error, variance_error = _errors_in_a_row(source)
        shift = shift.sign() * shift.abs().maximum(mean_error)
        stretch = stretch.sign() * stretch.abs().maximum(variance_error * scale.square() / 2)
        by_channel = (-1, *[1] * (source.dim() - 2))
        gain = scale if given["weight"] is None else scale * given["weight"]
        change = (source - mean.view(by_channel)) * stretch.view(by_channel) - shift.view(by_channel)
        output.data.add_(change * gain.view(by_channel))
        if given["running_mean"] is not None:
            given["running_mean"].data.add_(given["momentum"] * shift)
            given["running_var"].data.sub_(given["momentum"] * 2 * stretch / scale.square())
        mean.data.add_(shift)
        scale.data.mul_(1 + stretch)

    def _noise(self, like: Tensor, error: float) -> Tensor:
        """Plus or minus `error` machine epsilons, at random. A fixed size flips every tie that is nearer than that."""
        self.count += 1
        key = stream.key_of("other kernels", self.pattern, self.count)
        signs = stream.fill(torch.empty(like.shape, dtype=like.dtype), partial(stream.bits, key))
        size = self.sign * error * torch.finfo(like.dtype).eps
        return signs.mul_(2 * size).sub_(size).to(like.device)


def _error_of(terms: float) -> float:
    return SUM_ERROR * math.sqrt(terms) if terms >= FEW_TERMS else 0.0


def _errors_in_a_row(source: Tensor) -> tuple[Tensor, Tensor]:
    """How far each channel's mean and variance are off if fp32 terms are added in a row, as channels last does.

    After a ReLU many terms are equal. They all round the same way, so their errors do not average out.
    """
    rows = source.detach().movedim(1, -1).reshape(-1, source.shape[1]).to("cpu", torch.float32).numpy()

    def error_of_mean(terms: np.ndarray) -> Tensor:
        error = np.abs(terms.cumsum(0)[-1] - terms.sum(0, dtype=np.float64)) / len(terms)
        return torch.from_numpy(error).to(source.device, torch.float32).nan_to_num(0.0, 0.0)

    with np.errstate(all="ignore"):
        return error_of_mean(rows), error_of_mean(np.square(rows - rows.mean(0)))
