"""The models of `goldens qualify` that meet the known habits of a GPU, and its loops, decoder and compiled model."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import SGD, AdamW, Optimizer

from goldens.loops.lane import LoopLane
from goldens.qualify.kernel_models import BATCH, HEADS, LENGTH, WIDTH, Specimen, case_of, ids, sequences, stack
from goldens.spec.case import Case

_LONG = 256
_OptimizerOf = Callable[[Iterator[nn.Parameter], LoopLane], Optimizer]


class _SelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (part(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in (self.query, self.key, self.value))
        return self.out(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


def _feed_forward(width: int = WIDTH) -> nn.Module:
    return stack(up=nn.Linear(WIDTH, width), gelu=nn.GELU(), down=nn.Linear(width, WIDTH))


class _BertLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention, self.feed = _SelfAttention(), _feed_forward()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x + self.attention(x))
        return self.second(x + self.feed(x))


def _bert() -> nn.Module:
    """In its last layers all tokens are nearly alike, so the gradients of the scores are small differences."""
    layers = nn.Sequential(*(_BertLayer() for _ in range(12)))
    return stack(tokens=nn.Embedding(50, WIDTH), layers=layers, head=nn.Linear(WIDTH, WIDTH))


class _FloatMask(nn.Module):
    """Holds a mask, which fused attention wants in the query's dtype, and a table that must not be rounded."""

    mask: Tensor
    rates: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.attention, self.head = _SelfAttention(), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mask", torch.full((LENGTH, LENGTH), -torch.inf).triu(1), persistent=False)
        self.register_buffer("rates", torch.linspace(0.3, 0.9, WIDTH, dtype=torch.float32), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        positions = torch.arange(500, 500 + LENGTH, device=x.device)[:, None]
        return self.head(self.attention(x + (positions * self.rates).cos().to(x.dtype), self.mask))


class _LeftPadded(nn.Module):
    """Its first queries may attend to nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.attention, self.head = _SelfAttention(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu(1)
        hidden[:, :3] = True
        mask = x.new_zeros(LENGTH, LENGTH).masked_fill(hidden, torch.finfo(x.dtype).min)
        return self.head(x + self.attention(x, mask))


class _Applied(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _upsampling() -> nn.Module:
    return stack(stem=nn.Conv2d(4, 8, 1), up=nn.Upsample(scale_factor=16, mode="bilinear"))


def _running_sum() -> nn.Module:
    return stack(stem=nn.Linear(8, 16), total=_Applied(partial(torch.cumsum, dim=0)))


def _long_recurrence() -> nn.Module:
    return stack(stem=nn.Linear(8, 16), lstm=nn.LSTM(16, 16))


def _encoder() -> nn.Module:
    """Under no_grad it takes torch's fast path."""
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, WIDTH, activation="gelu", batch_first=True)
    return stack(layer=layer, head=nn.Linear(WIDTH, WIDTH))


class _Probabilities(nn.Module):
    """Some of them lie within a few roundings of 1."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.sigmoid, self.loss = nn.Linear(WIDTH, 16), nn.Sigmoid(), nn.BCELoss(reduction="none")

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.stem(x)
        chances = self.sigmoid(logits + 3)
        return logits, self.loss(chances, torch.ones_like(chances))


class _Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scores = stack(tokens=nn.Embedding(50, WIDTH), layer=_BertLayer(), head=nn.Linear(WIDTH, 50))

    def forward(self, tokens: Tensor) -> Tensor:
        for _ in range(4):
            tokens = torch.cat([tokens, self.scores(tokens)[:, -1].argmax(-1, keepdim=True)], 1)
        return tokens


def _train(optimizer_of: _OptimizerOf, steps: int, model: nn.Module, lane: LoopLane) -> Iterator[Tensor]:
    optimizer = optimizer_of(model.parameters(), lane)
    for x in torch.randn(steps, 32, WIDTH).to(lane.device):
        loss = (model(x) - x).square().sum(-1).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def _loop(name: str, optimizer_of: _OptimizerOf, width: int = 4 * WIDTH, steps: int = 3) -> Specimen:
    return Specimen(Case(name, partial(_feed_forward, width), loop=partial(_train, optimizer_of, steps)), "up")


HABIT_SPECIMENS = (
    Specimen(case_of("deep_bert", _bert, ids), "head"),
    Specimen(case_of("float_mask", _FloatMask, sequences), "head"),
    Specimen(case_of("masked_rows", _LeftPadded, sequences), "head"),
    Specimen(case_of("encoder", _encoder, sequences), "head"),
    Specimen(case_of("upsampling", _upsampling, partial(torch.randn, BATCH, 4, 3, 3)), "stem"),
    Specimen(case_of("running_sum", _running_sum, partial(torch.randn, 2 * _LONG, 2, 8)), "stem"),
    Specimen(case_of("long_recurrence", _long_recurrence, partial(torch.randn, _LONG, BATCH, 8)), "stem"),
    Specimen(case_of("probabilities", _Probabilities, sequences), "stem"),
    _loop("fused_adamw", lambda weights, _: AdamW(weights, 0.003, fused=True)),
    _loop("capturable_adamw", lambda weights, lane: AdamW(weights, 0.003, capturable=lane.device_type == "cuda")),
    # Large and long enough for the order of a sketch's additions to show in fp64.
    _loop("sgd", lambda weights, _: SGD(weights, 0.001), width=16 * WIDTH, steps=12),
    Specimen(case_of("decoder", _Decoder, ids), "scores.head", decodes=True),
    Specimen(case_of("compiled", _feed_forward, sequences), "up", compiled=True),
)
