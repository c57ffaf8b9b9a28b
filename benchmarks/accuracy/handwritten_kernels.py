"""Four hand-written kernels with their plain forms, for kernels.py.

Each is written as a GPU kernel is: it loads tiles in half precision, accumulates in fp32, and has its own backward
pass. `change` names a bug to switch on, or a harmless variant. Attention and the int8 product refuse other dtypes.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

EPSILON = 1e-5
IGNORED = -100


def dot(left: Tensor, right: Tensor) -> Tensor:
    """A tensor core's product: half-precision operands, and a result in fp32."""
    return left.float() @ right.float()


def tiles(length: int, size: int, backwards: bool = False) -> list[slice]:
    spans = [slice(start, min(start + size, length)) for start in range(0, length, size)]
    return spans[::-1] if backwards else spans


def require_half(tensor: Tensor) -> None:
    if tensor.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"this kernel takes fp16 or bf16, not {tensor.dtype}")


class PlainNorm(nn.Module):
    def __init__(self, width: int, change: str = "") -> None:
        super().__init__()
        self.weight, self.change = nn.Parameter(1 + 0.2 * torch.randn(width)), change

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPSILON)).to(x.dtype)


class FusedNorm(PlainNorm):
    def forward(self, x: Tensor) -> Tensor:
        return NormKernel.apply(x.reshape(-1, x.shape[-1]), self.weight, self.change).view(x.shape)


class NormKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, change: str) -> Tensor:
        width = x.shape[1]
        squares = (x * x).float() if change == "squares before it upcasts" else x.float().square()
        total = x.new_zeros(len(x), 1, dtype=x.dtype if change == "sum of squares in half" else torch.float32)
        for tile in tiles(width, 128 if change == "other tiles" else 16, change == "reversed sums"):
            if change != "tail tile left out of the sum" or tile.stop % 16 == 0:
                total += squares[:, tile].sum(1, keepdim=True)
        mean = total.float() / (width - (change == "divides by n - 1")) + EPSILON * (change != "no epsilon")
        inverse = 1 / mean.sqrt() if change == "divides by the root" else mean.rsqrt()
        if change == "last row reuses a statistic":
            inverse[-1] = inverse[-2]
        normed = x.float() * inverse
        y = (normed.to(x.dtype) if change == "rounds before the weight" else normed) * weight.float()
        ctx.save_for_backward(x, weight, inverse)
        ctx.change = change
        return (y * 1.005 if change == "output 0.5% too large" else y).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight, inverse), change = ctx.saved_tensors, ctx.change
        normed, scaled = x.float() * inverse, upstream.float() * weight.float()
        projection = (scaled * normed).mean(1, keepdim=True) * (change != "gradient ignores the statistic")
        dx = (scaled - normed * projection) * inverse
        terms = upstream.float() * normed
        dw = torch.zeros_like(weight, dtype=x.dtype if change == "weight gradient summed in half" else torch.float32)
        for tile in tiles(len(x), 50 if change == "other tiles" else 8, change == "reversed sums"):
            if change != "weight gradient misses the tail rows" or tile.stop % 8 == 0:
                dw += terms[tile].sum(0)
        return dx.to(x.dtype), dw.to(weight.dtype), None


class PlainLoss(nn.Module):
    def __init__(self, width: int, vocabulary: int, change: str = "") -> None:
        super().__init__()
        self.weight, self.change = nn.Parameter(2 * torch.randn(vocabulary, width) / math.sqrt(width)), change

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(functional.linear(x, self.weight).float(), target, ignore_index=IGNORED)


class ChunkedLoss(PlainLoss):
    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return LossKernel.apply(x, self.weight, target, self.change)


class LossKernel(torch.autograd.Function):
    """Computes the gradients in the forward pass, so that it never holds all the logits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, target: Tensor, change: str) -> Tensor:
        chunks = 512 if "512 chunks" in change else 256 if "256 chunks" in change else 32
        kept = (target != IGNORED).unsqueeze(1)
        count = len(x) if change == "mean counts ignored tokens" else int(kept.sum())
        loss = x.new_zeros((), dtype=x.dtype if change == "loss summed in half" else torch.float32)
        dx = torch.zeros_like(x, dtype=torch.float32)
        dw = torch.zeros_like(weight, dtype=x.dtype if "gradient summed in half" in change else torch.float32)
        spans = tiles(len(x), max(1, len(x) // chunks), change == "reversed sums")
        for chunk in spans[:-1] if change == "last chunk left out" else spans:
            logits = dot(x[chunk], weight.T)
            if change != "logits stay in fp32":
                logits = logits.to(x.dtype)
            if change != "logits not upcast":
                logits = logits.float()
            bare = change == "softmax without its maximum"
            total = logits.exp().sum(1, keepdim=True).log() if bare else logits.logsumexp(1, keepdim=True)
            labels = target[chunk].clamp(min=0).unsqueeze(1)
            loss += ((total - logits.gather(1, labels)) * kept[chunk]).float().sum() / count
            slope = (logits - total).exp()
            slope = slope.scatter_add(1, labels, -torch.ones_like(total))
            slope = (slope if change == "ignored tokens get a gradient" else slope * kept[chunk]).to(x.dtype)
            dx[chunk] = dot(slope, weight) / count
            dw += dot(slope.T, x[chunk]) / count
        ctx.save_for_backward(dx * 1.005 if change == "input gradient 0.5% too large" else dx, dw)
        ctx.dtype = x.dtype
        return loss.float()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None, None]:
        dx, dw = ((gradient.float() * upstream).to(ctx.dtype) for gradient in ctx.saved_tensors)
        return dx, dw, None, None


class PlainAttention(nn.Module):
    def __init__(self, change: str = "") -> None:
        super().__init__()
        self.change = change

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
        return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf).softmax(-1) @ v


class TiledAttention(PlainAttention):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        require_half(q)
        return AttentionKernel.apply(q, k, v, self.change)


def _scale(q: Tensor, change: str) -> float:
    return (1.005 if change == "scale 0.5% too large" else 1) / math.sqrt(q.shape[-1])


def _scores(q: Tensor, k: Tensor, tile: slice, change: str) -> Tensor:
    keys, scale = k[..., tile, :].mT, _scale(q, change)
    scores = dot(q * scale, keys) if change == "scales the queries first" else dot(q, keys) * scale
    rows = torch.arange(q.shape[-2], device=q.device).unsqueeze(1) + (change == "mask off by one")
    return scores.masked_fill(torch.arange(tile.start, tile.stop, device=q.device) > rows, -math.inf)


class AttentionKernel(torch.autograd.Function):
    """Causal attention with an online softmax over tiles of keys."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, change: str) -> Tensor:
        size = 48 if change == "other tiles" else 8
        peak = q.new_full((*q.shape[:-1], 1), -math.inf, dtype=torch.float32)
        total = torch.zeros_like(peak, dtype=q.dtype if change == "denominator in half" else torch.float32)
        out = torch.zeros_like(q, dtype=q.dtype if change == "accumulator in half" else torch.float32)
        for tile in tiles(k.shape[-2], size):
            if change == "tail tile left out" and tile.stop % size:
                continue
            scores = _scores(q, k, tile, change)
            new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
            weights, decay, peak = (scores - new_peak).exp(), (peak - new_peak).exp(), new_peak
            total.mul_(decay).add_(weights.sum(-1, keepdim=True))
            out.mul_(1 if change == "accumulator not rescaled" else decay)
            out += dot(weights if change == "weights stay in fp32" else weights.to(q.dtype), v[..., tile, :])
        result, logsum = (out.float() / total).to(q.dtype), peak + total.float().log()
        ctx.save_for_backward(q, k, v, result, logsum.to(q.dtype) if change == "logsumexp saved in half" else logsum)
        ctx.change, ctx.size = change, size
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (q, k, v, out, logsum), change = ctx.saved_tensors, ctx.change
        delta = (upstream.float() * out.float()).sum(-1, keepdim=True)
        if change == "last row's gradient lacks a term":
            delta[..., -1, :] = 0
        dq = torch.zeros_like(q, dtype=q.dtype if change == "query gradient summed in half" else torch.float32)
        dk, dv = torch.empty_like(k), torch.empty_like(v)
        for tile in tiles(k.shape[-2], ctx.size, change == "reversed sums"):
            weights = (_scores(q, k, tile, change) - logsum).exp()
            slope = (weights * (dot(upstream, v[..., tile, :].mT) - delta)).to(q.dtype)
            dv[..., tile, :] = dot(weights.to(q.dtype).mT, upstream)
            dk[..., tile, :] = dot(slope.mT, q) * _scale(q, change)
            dq += dot(slope, k[..., tile, :]) * _scale(q, change)
        return dq.to(q.dtype), dk, dv, None


class PlainInt8(nn.Module):
    codes: Tensor
    scales: Tensor

    def __init__(self, width: int, height: int, change: str = "") -> None:
        super().__init__()
        self.register_buffer("codes", torch.randint(-128, 128, (height, width), dtype=torch.int8))
        self.register_buffer("scales", (0.5 + torch.rand(height)) / (74 * math.sqrt(width)))
        self.bias, self.change = nn.Parameter(0.1 * torch.randn(height)), change

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.codes.to(x.dtype) * self.scales.unsqueeze(1), self.bias)


class TiledInt8(PlainInt8):
    def forward(self, x: Tensor) -> Tensor:
        require_half(x)
        return Int8Kernel.apply(x, self.codes, self.scales, self.bias, self.change)


class Int8Kernel(torch.autograd.Function):
    """A product with int8 weights that have one scale for each output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor, change: str) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.change = change
        if change == "-128 read as -127":
            codes = codes.clamp(min=-127)
        if change == "last column reuses a scale":
            scales = torch.cat([scales[:-1], scales[-2:-1]])
        y = x.new_zeros(len(x), len(codes), dtype=x.dtype if change == "accumulator in half" else torch.float32)
        size = 100 if change == "other tiles" else 16
        for tile in tiles(x.shape[1], size, change == "reversed sums"):
            if change == "dequantises first":
                y += dot(x[:, tile], codes[:, tile].T.to(x.dtype) * scales)
            elif change != "tail tile left out" or tile.stop % size == 0:
                y += dot(x[:, tile], codes[:, tile].T) * scales.float()
        y = y.float() * (1.005 if change == "scale 0.5% too large" else 1)
        return y.to(x.dtype) + bias if change == "adds the bias after rounding" else (y + bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, Tensor, None]:
        (codes, scales), dtype = ctx.saved_tensors, upstream.dtype
        db = torch.zeros_like(scales, dtype=dtype if ctx.change == "bias gradient summed in half" else torch.float32)
        for tile in tiles(len(upstream), 8, ctx.change == "reversed sums"):
            db += upstream[tile].float().sum(0)
        return dot(upstream.float() * scales.float(), codes).to(dtype), None, None, db.to(dtype), None
