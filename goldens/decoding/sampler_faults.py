"""Holds the choices that a decoder makes from half-precision scores against those that it makes from wide ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from goldens.decoding.scores import Choice, ModuleCall, Scores
from goldens.tolerance.constants import NEAR_TIE_CHANCES, NEAR_TIE_SHARE, NEAR_TIE_ULPS


@dataclass(frozen=True)
class SamplerFault:
    words: str
    is_plain: bool = False
    """Its numbers overflowed, vanished or became NaN. Any other may be a right sampler's sensitivity."""


def sampler_fault(wide: Scores, narrow: Sequence[Choice], dtype: torch.dtype) -> SamplerFault | None:
    """Why two runs that were given the same scores returned other tokens. None if a near-tie explains it."""
    tied_at: ModuleCall | None = None
    parted = False
    for right, own in zip(wide.choices, narrow, strict=False):
        if (right.after, right.operation, right.picks.shape) != (own.after, own.operation, own.picks.shape):
            break
        if right.among.shape != own.among.shape or (parted and own.after != tied_at):
            break  # Penalties and beams carry the other token into all later choices.
        differs = (right.picks.cpu() != own.picks.cpu()).any(-1)
        place = f"{own.operation} after call {own.after[1]} of the model"
        if (differs & _is_broken(own.among.cpu()) & ~_is_broken(right.among.cpu())).any():
            return SamplerFault(f"{place} is given NaN, infinity or nothing but zeros", is_plain=True)
        share = max(NEAR_TIE_SHARE, NEAR_TIE_ULPS * torch.finfo(dtype).eps * _flatness(wide.by_call[right.after]))
        if own.after != tied_at and (differs & ~_is_near(right, own, share)).any():
            return SamplerFault(f"{place} picks a token that no near-tie explains")
        parted = bool(differs.any())
        tied_at = own.after if parted else tied_at
    return None if tied_at else SamplerFault("it returns other tokens, though it ranks the scores alike")


def has_near_tie(choices: Sequence[Choice], error: float) -> bool:
    """Whether scores that are each off by `error` could change a pick."""
    for choice in choices:
        best = choice.among.topk(min(choice.picks.shape[-1] + 1, choice.among.shape[-1])).values
        if (-best.diff() <= 2 * error).any():
            return True
    return False


def _is_broken(among: Tensor) -> Tensor:
    return (among.isnan() | among.isposinf()).any(-1) | (among.isneginf() | (among == 0)).all(-1)


def _is_near(right: Choice, own: Choice, share: float) -> Tensor:
    """For each row, whether rounding explains the other picks."""
    expected, found = right.among.cpu().double(), own.among.cpu().double()
    if own.operation == "multinomial":
        first, second = (chances / chances.sum(-1, keepdim=True) for chances in (expected, found))
        return (first - second).abs().sum(-1) / 2 <= NEAR_TIE_CHANCES
    best, picked = (expected.gather(-1, choice.picks.cpu()) for choice in (right, own))
    return ((best == picked) | ((best - picked).abs() <= share * _lead(expected))).all(-1)


def _lead(rows: Tensor) -> Tensor:
    """How far each row's best is above its median."""
    return rows.amax(-1, keepdim=True) - rows.masked_fill(~rows.isfinite(), torch.nan).nanmedian(-1, True).values


def _flatness(scores: Tensor) -> float:
    """The size of the scores over their lead. Where it is large, rounding them alone makes ties of them."""
    rows = scores.cpu().double()
    return float((rows.amax(-1, keepdim=True).abs() / _lead(rows)).nan_to_num().max())
