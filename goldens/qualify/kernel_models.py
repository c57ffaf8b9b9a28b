"""The models of `goldens qualify` that reach the common kernels, each in all of its variants."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from goldens.spec.case import Case

WIDTH, HEADS, LENGTH, BATCH = 64, 2, 24, 4


def attend(query: Tensor, key: Tensor, value: Tensor, masked: bool) -> Tensor:
    """Causal attention, or with `masked` a sliding window, which takes a kernel that accepts a mask."""
    if not masked:
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    window = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=query.device).tril(4).triu(-4)
    return functional.scaled_dot_product_attention(query, key, value, window)


class _Attention(nn.Module):
    def __init__(self, masked: bool) -> None:
        super().__init__()
        self.masked = masked
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(attend(query, key, value, self.masked).transpose(1, 2).flatten(2))


class _Recurrence(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.lstm = nn.LSTM(WIDTH, 32, num_layers=2, bidirectional=True, batch_first=True)
        self.bridge = nn.Linear(64, 32)
        self.gru = nn.GRU(32, 32, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.gru(self.bridge(self.lstm(self.stem(x))[0]))[0]


class _Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.mix, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 50, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.mix(self.tokens(tokens) + self.positions(torch.arange(LENGTH, device=tokens.device))))
        return {
            "logits": logits,
            "loss": functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()),
        }


class _Experts(nn.Module):
    """Sends each token to two of four experts."""

    def __init__(self) -> None:
        super().__init__()
        self.router, self.out = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, WIDTH)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU()) for _ in range(4))

    def forward(self, x: Tensor, preference: Tensor) -> Tensor:
        # The preference keeps the choice clear of ties, which would make every half-precision tolerance wide.
        gates, chosen = (self.router(x).sigmoid() + 2 * preference).topk(2)
        mixed = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, slots = (chosen == index).nonzero(as_tuple=True)
            mixed.index_add_(0, rows, (expert(x[rows]) * gates[rows, slots, None].sub(4)).to(x.dtype))
        return self.out(mixed)


def stack(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def _convolution() -> nn.Module:
    """cuDNN may choose Winograd or FFT for the wide 3x3 layers."""
    return stack(
        stem=nn.Conv2d(8, 64, 3, padding=1),
        first=nn.GELU(),
        wide=nn.Conv2d(64, 64, 3, padding=1),
        second=nn.SiLU(),
        depthwise=nn.Conv2d(64, 64, 3, padding=1, groups=64),
        pool=nn.AvgPool2d(2),
        up=nn.ConvTranspose2d(64, 8, 2, stride=2),
    )


def _norms() -> nn.Module:
    return stack(
        rms=nn.RMSNorm(12, eps=1e-5),
        stem=nn.Conv2d(8, 16, 1, bias=False),
        batch=nn.BatchNorm2d(16),
        swish=nn.Hardswish(),
        group=nn.GroupNorm(4, 16),
        gate=nn.Hardsigmoid(),
        layer=nn.LayerNorm(12),
        out=nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 8, 1)),
    )


def _dropout() -> nn.Module:
    return stack(
        up=nn.Linear(WIDTH, WIDTH),
        elements=nn.Dropout(0.2),
        block=nn.TransformerEncoderLayer(WIDTH, HEADS, WIDTH, 0.1, "gelu", batch_first=True),
        channels=nn.Dropout1d(0.2),
        down=nn.Linear(WIDTH, WIDTH),
    )


def sequences() -> Tensor:
    return torch.randn(BATCH, LENGTH, WIDTH)


def _images() -> Tensor:
    return torch.randn(BATCH, 8, 12, 12)


def ids() -> Tensor:
    return torch.randint(0, 50, (BATCH, LENGTH))


def _routed() -> tuple[Tensor, Tensor]:
    return torch.randn(BATCH * LENGTH, WIDTH), torch.rand(BATCH * LENGTH, 4).argsort()


@dataclass(frozen=True)
class Specimen:
    """A case, with what decides which kernels it can be run with."""

    case: Case
    site: str
    """The module in which faults are planted."""
    masked: bool | None = None
    """How it calls `attend`, or None if it does not."""
    images: bool = False
    """Whether it has two memory formats."""
    library: bool = False
    """Whether cuDNN, or oneDNN on the CPU, has kernels for it."""
    decodes: bool = False
    compiled: bool = False
    """Whether it is checked through torch.compile."""


def case_of(name: str, model: Callable[[], nn.Module], inputs: Callable[[], Any], train: bool = False) -> Case:
    return Case(name, model, inputs, train=train, autocast=True)


KERNEL_SPECIMENS = (
    Specimen(case_of("attention", partial(_Attention, False), sequences), "out", masked=False),
    Specimen(case_of("masked_attention", partial(_Attention, True), sequences), "out", masked=True),
    Specimen(case_of("convolution", _convolution, _images), "wide", images=True, library=True),
    # cuDNN's RNNs have a backward pass in training mode only.
    Specimen(case_of("recurrence", _Recurrence, sequences, train=True), "bridge", library=True),
    Specimen(case_of("embedding", _Embedding, ids), "mix"),
    Specimen(case_of("norms", _norms, _images, train=True), "layer", images=True, library=True),
    Specimen(case_of("dropout", _dropout, sequences, train=True), "down"),
    Specimen(case_of("experts", _Experts, _routed), "out"),
)
