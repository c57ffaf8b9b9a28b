"""Judges a result that holds indices, codes or flags. An element may differ only where its own choice was close."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from goldens.judge.compare import Finding
from goldens.numerics.masks import MASKED_BY_HAND
from goldens.numerics.tensors import holds_whole_numbers, is_plain
from goldens.run.dispatch.disturbance import Disturbance
from goldens.run.dispatch.modes import Args, Kwargs, bind, is_choice, name_of
from goldens.run.probes import KernelProbe
from goldens.run.subject.weights import Jitter
from goldens.spec.keys import Key

_THRESHOLDS = frozenset({"gt", "ge", "lt", "le", "bucketize", "searchsorted"})


class Nudge(Disturbance):
    """Moves each value by a random share of the size. Whole numbers move too, unless the tensor holds nothing else."""

    def applied(self, tensor: Tensor, name: str, first: int = 0, may_reuse: bool = False) -> Tensor:
        if holds_whole_numbers(tensor):
            return tensor
        # Jitter spares whole numbers.
        moved = Jitter(self.size, self.pattern).applied(tensor / math.pi, name) * math.pi
        return moved.clamp(-1, 1) if tensor.abs().max() <= 1 else moved  # They may be probabilities.


@dataclass(frozen=True)
class Ranking:
    """What one call of topk, sort or argmax was given and chose. The dimension that it ranks along comes last."""

    scores: Tensor
    indices: Tensor
    dim: int
    breaks_ties_freely: bool

    def in_ranked_order(self, result: Tensor) -> Tensor | None:
        """Lay out a result as `indices` is, if it has the shape of the first few of each row."""
        shape = list(self.indices.movedim(-1, self.dim).shape)
        shape[self.dim], rest = divmod(result.numel(), self.indices[..., 0].numel())
        if rest or not 0 < shape[self.dim] <= self.indices.shape[-1]:
            return None
        return result.reshape(shape).movedim(self.dim, -1).to(self.indices)

    def gave(self, result: Tensor) -> bool:
        chosen = self.in_ranked_order(result)
        return chosen is not None and torch.equal(chosen, self.indices[..., : chosen.shape[-1]])

    def near_ties(self, found: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        """Which of some other indices have a score within rounding of the right one's, and which repeat another."""
        chosen = self.in_ranked_order(found)
        assert chosen is not None
        valid = chosen.clamp(0, self.scores.shape[-1] - 1)
        theirs, ours = (self.scores.gather(-1, each) for each in (valid, self.indices[..., : chosen.shape[-1]]))
        sizes = self.scores.abs()
        typical = sizes.where(sizes < MASKED_BY_HAND, math.nan).nanmedian(-1, keepdim=True).values.nan_to_num(0.0)
        near = (theirs == ours) | ((theirs - ours).abs() <= 2 * epsilon * (ours.abs() + typical))
        near &= (valid == chosen) & ((theirs == ours) | ours.isfinite())
        if holds_whole_numbers(self.scores):  # Nothing was rounded.
            near &= theirs == ours if self.breaks_ties_freely else False
        ordered, order = chosen.sort(stable=True)
        repeats = torch.zeros_like(near).scatter(-1, order[..., 1:], ordered[..., 1:] == ordered[..., :-1])
        near, repeats = (each.movedim(-1, self.dim).reshape(found.shape).to(found.device) for each in (near, repeats))
        return near, repeats


class Choices(KernelProbe):
    """Nudges the values that each choice of a run is made from, as rounding them might, and keeps its rankings."""

    def __init__(self, nudge: Nudge | None) -> None:
        self.nudge = nudge
        self.rankings: list[Ranking] = []

    def begin(self) -> None:
        self.rankings, self.count = [], 0

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name = name_of(func)
        truncates = name == "_to_copy" and not (kwargs.get("dtype") or torch.float64).is_floating_point
        chooses = (is_choice(func, args) and not name.endswith("_")) or name in _THRESHOLDS or truncates
        if not chooses or not is_plain(args[0].detach()) or not args[0].is_floating_point():
            return func(*args, **kwargs)
        self.count += 1
        scores = args[0].detach()
        if self.nudge:
            scores = self.nudge.applied(scores, f"choice {self.count}")
        result = func(scores, *args[1:], **kwargs)
        indices = result[-1] if isinstance(result, tuple) else result
        if is_choice(func, args) and not indices.is_floating_point() and scores.dim():
            given = bind(func, args, kwargs)
            scores, dim = (scores.flatten(), 0) if given.get("dim") is None else (scores, given["dim"] % scores.dim())
            indices = indices.reshape(*scores.shape[:dim], -1, *scores.shape[dim + 1 :])
            freely = name in ("topk", "sort", "kthvalue") and not given.get("stable")
            kept = (tensor.movedim(dim, -1).clone() for tensor in (scores, indices))
            self.rankings.append(Ranking(next(kept), next(kept), dim, freely))
        return result


class IntegerExpectation:
    """What one result of integers or booleans should be."""

    def __init__(self, key: Key, truth: Tensor, usual: Tensor) -> None:
        """`usual` is what the reference gives in the lane."""
        self.key, self.usual = key, usual.to_dense()
        self.truth = self._excused = self.comparable_form(truth)
        self._least = self._most = self.truth.long()
        self._crowded, self._repeated = (torch.zeros_like(self.truth, dtype=torch.bool) for _ in range(2))

    @property
    def noise(self) -> float:
        """The share of elements that the reference itself gets wrong."""
        return float((self.usual != self.truth).sum()) / self.truth.numel()

    def judge(self, found: Tensor) -> Finding:
        """Count the elements that no close choice explains."""
        return Finding(self.key, int(self.errors(found)[0].sum()), 0, "elements")

    def errors(self, found: Tensor) -> tuple[Tensor, float]:
        """Which elements are wrong, and how many may be."""
        found = self.comparable_form(found)
        return ((found != self.truth) & (found != self.usual) & (found != self._excused)) | self._repeated, 0.0

    def comparable_form(self, found: Tensor) -> Tensor:
        return found.to_dense().to(self.usual.device)

    def excuse(self, found: Tensor, nearby: Tensor | None, rankings: Sequence[Ranking], epsilon: float) -> None:
        """Accept the found elements that a nudged fp64 run explains. It gave `nearby`, and made these rankings."""
        if nearby is None or nearby.shape != self.truth.shape:
            return
        found, nearby = self.comparable_form(found), self.comparable_form(nearby)
        explained = found == nearby
        ranking = next(
            (each for each in reversed(rankings) if nearby.dtype is not torch.bool and each.gave(nearby)), None
        )
        if ranking:
            near, self._repeated = ranking.near_ties(found, epsilon)
            explained |= near
        else:
            explained |= self._within_reach(found.long(), nearby.long(), from_ranks=bool(rankings))
        self._excused = found.where(explained, self._excused)

    def _within_reach(self, found: Tensor, nearby: Tensor, from_ranks: bool) -> Tensor:
        """Which elements lie among the values that nudged runs have given."""
        self._crowded |= (self._least != self._most) & (nearby != self._least) & (nearby != self._most)
        least, most = self._least, self._most = self._least.minimum(nearby), self._most.maximum(nearby)
        if not from_ranks:  # A code or a count passes through every value between two others.
            return (least <= found) & (found <= most)
        # Where three or more are tied, a few runs do not show them all.
        return self._crowded & (2 * least - most <= found) & (found <= 2 * most - least)
