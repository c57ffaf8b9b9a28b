"""Finds the module, and then the line, whose backward pass does not agree with its forward pass."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from goldens.base.torch_private import in_custom_function, without_modes
from goldens.diagnosis.value_log import ValueLog
from goldens.diagnosis.value_search import Suspect
from goldens.invariants.slopes import Projecting, boosts_of, slope_between
from goldens.numerics import stream
from goldens.numerics.draws import draw_into
from goldens.numerics.tensors import is_plain
from goldens.run.dispatch.modes import Args, KernelMode, Kwargs
from goldens.run.executors.eager import EAGER
from goldens.run.hooks.modules import hooked, modules_of
from goldens.run.hooks.traceable import with_each_tensor
from goldens.run.probes import Probe
from goldens.run.runner import Runner
from goldens.run.subject.builder import Subject
from goldens.run.subject.weights import Jitter
from goldens.run.user_code import CannotRun
from goldens.spec.lanes import Lane
from goldens.spec.operations import Operation
from goldens.tolerance.constants import DIFFERENCE_STEP, MARGIN

_PATTERNS = 2
"""A wrong gradient may be nearly right along one direction."""


class _Nudges(Probe):
    """Moves each tensor that crosses a module's boundary, from the `start`-th on, and notes what backward claims."""

    def __init__(self, pattern: int, start: int = 0, step: float = 0.0, scales: Sequence[float] = ()) -> None:
        self._pattern, self._start, self._step, self._scales = pattern, start, step, scales

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self.blamed: list[str] = []
        """For each tensor, the module whose own code takes it next."""
        self.claims: dict[int, float] = defaultdict(float)
        self.norms: dict[int, float] = {}
        self._stack: list[str] = []
        self._in_backward = False
        with hooked(modules_of(subject.module), lambda _: self._after, lambda name: partial(self._before, name)):
            yield subject

    def after_forward(self, subject: Subject, roots: Mapping[str, Tensor]) -> None:
        self._in_backward = True

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._stack.append(name)
        return self._nudged((args, kwargs))

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        self._stack.pop()
        return self._nudged(output)

    def _nudged(self, tree: Any) -> Any:
        made: dict[int, Tensor] = {}  # Attention asks whether its query is its key.

        def nudge(tensor: Tensor) -> Tensor:
            if id(tensor) not in made and is_plain(tensor) and tensor.requires_grad and not self._in_backward:
                made[id(tensor)] = self._nudged_tensor(tensor, len(self.blamed))
                self.blamed.append(self._stack[-1] if self._stack else "")
            return made.get(id(tensor), tensor)

        return with_each_tensor(nudge, tree)

    def _nudged_tensor(self, tensor: Tensor, index: int) -> Tensor:
        with without_modes():
            direction = draw_into(
                torch.empty_like(tensor), stream.key_of("nudge", self._pattern, index), lambda draws: draws.signed()
            )
        is_moved = self._step and self._start <= index < len(self._scales)
        moved = tensor + direction * (self._step * self._scales[index] if is_moved else 0.0)

        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                self.claims[index] += float((gradient * direction).sum())
                self.norms[index] = float(gradient.norm())

        if moved.requires_grad and not self._step:
            moved.register_hook(note)
        return moved


def module_with_wrong_backward(run: Runner, lane: Lane, base: Jitter) -> str | None:
    """The module that takes the last tensor whose gradient is wrong. None if all between modules are right.

    Moving all tensors from some point on shows whether any of their gradients is wrong, so this bisects.
    """
    found = (_first_right(run, lane, base, pattern) for pattern in range(_PATTERNS))
    return max(found, key=lambda each: each[0])[1]


def _first_right(run: Runner, lane: Lane, base: Jitter, pattern: int) -> tuple[int, str | None]:
    """The index from which all gradients are right along one direction, and the module that takes the one before."""
    claimed, middle = _Nudges(pattern), Projecting()
    if isinstance(run.attempt(lane, claimed, jitter=base), CannotRun):
        return 0, None
    run.through(middle)(lane, _Nudges(pattern), jitter=base)
    count = len(claimed.blamed)
    scales = boosts_of([claimed.norms.get(index, 0.0) for index in range(count)])

    def is_right_from(start: int) -> bool:
        sides = Projecting(), Projecting()
        for executor, step in zip(sides, (DIFFERENCE_STEP, -DIFFERENCE_STEP), strict=True):
            run.through(executor)(lane, _Nudges(pattern, start, step, scales), jitter=base)
        slope = slope_between([claimed.claims[index] * scales[index] for index in range(start, count)], *sides, middle)
        # A fault is known to exist, and is one term among many, so there is no room for the usual floor.
        return abs(slope.claimed - slope.measured) <= MARGIN * (slope.bend + slope.noise)

    first = bisect_left(range(count), True, key=is_right_from)
    return first, claimed.blamed[first - 1] if first else None


class _OwnBackward(ValueLog):
    """Also notes the operations that run inside an autograd.Function's forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.by_hand: list[Operation] = []

    def ran(self, operation: Operation, func: Any, args: Args, kwargs: Kwargs, mode: KernelMode) -> Any:
        if operation.lines and (not operation.derived if operation.backward else in_custom_function()):
            self.by_hand.append(operation)
        return super().ran(operation, func, args, kwargs, mode)


def suspect_in(module: str, run: Runner, lane: Lane) -> Suspect | None:
    """The place where a module takes its backward pass out of autograd's hands."""
    log = _OwnBackward()
    if isinstance(run.through(EAGER).attempt(lane, log), CannotRun):
        return None
    own = [operation for operation in log.by_hand if operation.module == module]
    if backward := [operation for operation in own if operation.backward]:
        doubt = "the mistake may be on a later line of it" if len({each.lines[0] for each in backward}) > 1 else ""
        return Suspect(backward[0], "its own backward pass begins with", doubt)
    cuts = (value.cut_by for value in log.values if value.cut_by and value.cut_by.module == module and value.active)
    if cut := next(cuts, None):
        return Suspect(cut, "the gradient is cut off by", is_cut=True)
    return Suspect(own[0], "its own backward pass does not follow") if own else None
