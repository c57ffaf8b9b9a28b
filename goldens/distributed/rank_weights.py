"""Finds how much each rank's result counts in an output that sums up the batch, such as a mean over tokens."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from torch import Tensor

from goldens.base.errors import CaseError
from goldens.base.torch_private import without_modes
from goldens.distributed.batch_split import BatchDim, split_batch
from goldens.distributed.gatherer import Gatherer, ShapeOrNone
from goldens.distributed.world import World
from goldens.judge.compare import finding
from goldens.judge.golden import Golden
from goldens.run.dispatch.modes import Args, Intercept, Kwargs, name_of
from goldens.run.execution import execute
from goldens.run.executors.eager import ForwardOnly
from goldens.run.probes import Probe
from goldens.run.subject.builder import Subject, with_subject
from goldens.run.summaries import summarise_like
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane

_MOST_DIVISORS = 32
"""A loss is divided near the end of the forward pass, so only the last ones are tried."""


def output_weights(case: Case, golden: Golden, lane: Lane, batch_dim: BatchDim, world: World) -> dict[str, float]:
    """This rank's weight in each output that is no mean over the rows. All ranks call it together.

    Each rank runs the plain model on its part, so no fault of the parallel code can sway the weights. Raises CaseError
    for an output that cannot be put together from the parts.
    """
    widest = Lane(lane.device, golden.widest)
    lane = widest if golden.can_check(widest) else lane
    tolerances = golden.tolerances_for(lane)

    def weights_of(subject: Subject) -> dict[str, float]:
        subject, share = split_batch(subject, batch_dim, world.rank, world.size)
        divisors = _Divisors()
        with world.in_step(case.name):
            tensors = execute(subject, ForwardOnly(), [divisors], draws=False).tensors
        gatherer = Gatherer(world, world.mesh(lane.device_type), lane.device, share)
        candidates = [1.0, *_shares(world.exchange(divisors.seen), world.rank)]

        def fits(key: Key, parts: list[ShapeOrNone], weights: Mapping[str, float]) -> bool:
            truth = golden.tensors[key]
            whole = replace(gatherer, weights=weights).output(key.name, tensors.get(key), truth.shape, parts)
            found = summarise_like(key, whole, golden.tensors)
            is_right = found.shape == truth.shape and (not truth.size or finding(key, truth, found, tolerances[key]).ok)
            return all(world.exchange(is_right))

        weights = {}
        for key, parts in gatherer.shapes(tensors).items():
            if key.kind == Kind.OUTPUT and key in golden.tensors and not fits(key, parts, {}):
                weight = next((each for each in candidates if fits(key, parts, {key.name: each})), None)
                if weight is None:
                    raise CaseError(
                        f"{case.name}: {key} cannot be put together from {world.size} parts of the batch, even with no "
                        "parallel code. It is no sum, no mean with one divisor, and no row for each sample. "
                        "Return a value for each sample, or leave it out with outputs()."
                    )
                weights[key.name] = weight
        return weights

    with world.in_step(case.name):
        return with_subject(case, lane, weights_of)


def _shares(by_rank: list[list[float]], rank: int) -> list[float]:
    """One rank's share of each divisor, the latest first. Every rank gets as many."""
    rows = dict.fromkeys(zip(*(reversed(seen) for seen in by_rank), strict=False))
    return [row[rank] / sum(row) for row in rows if len(set(row)) > 1 and min(row) >= 0][:_MOST_DIVISORS]


class _Divisors(Probe):
    """Notes each number that the forward pass divides by."""

    def during_forward(self) -> AbstractContextManager[Any]:
        self.seen: list[float] = []
        return Intercept(self._handle)

    def _handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name, result = name_of(func), func(*args, **kwargs)
        if name in ("div", "div_", "reciprocal"):
            self._note(args[0 if name == "reciprocal" else 1])
        elif name in ("nll_loss_forward", "nll_loss2d_forward"):
            self._note(result[1])  # The summed weights of the targets that are not ignored.
        elif (name == "mean" or name.endswith("_loss") or "cross_entropy" in name) and isinstance(result, Tensor):
            self._note(args[0].numel() / max(result.numel(), 1))
        return result

    def _note(self, divisor: Any) -> None:
        if isinstance(divisor, Tensor) and divisor.numel() == 1:
            with without_modes():
                divisor = divisor.item()
        if isinstance(divisor, int | float):
            self.seen.append(float(divisor))
