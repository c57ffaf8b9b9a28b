"""The lane as a training loop sees it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from goldens.spec.lanes import Lane


@dataclass(frozen=True)
class LoopLane(Lane):
    """The lane that a training loop runs in. Its half precisions are mixed: fp32 weights, under autocast.

    Attributes:
        device: Such as "cpu" or "cuda".
        precision: "fp64", "fp32", "fp16" or "bf16".
        dtype: The narrowest dtype that is computed in, which is the one to give to `torch.autocast`.
        half: Whether the lane is one of mixed precision.
        rank: This process's place among the `ranks` processes of a parallel run. Otherwise it is 0 of 1.
    """

    rank: int = 0
    ranks: int = 1

    @property
    def autocast(self) -> bool:
        return self.half


def loop_lane(lane: Lane) -> LoopLane:
    return lane if isinstance(lane, LoopLane) else LoopLane(lane.device, lane.precision)


_lane: ContextVar[LoopLane | None] = ContextVar("lane", default=None)


def current_lane() -> LoopLane | None:
    """The lane whose model is being built or trained, if there is one."""
    return _lane.get()


@contextmanager
def in_lane(lane: LoopLane) -> Iterator[None]:
    token = _lane.set(lane)
    try:
        yield
    finally:
        _lane.reset(token)
