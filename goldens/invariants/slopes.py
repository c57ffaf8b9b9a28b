"""Measures the slope of a model along one direction, by differences and from its gradients."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from goldens.base.torch_private import without_modes
from goldens.numerics import stream
from goldens.numerics.masks import MASKED_BY_HAND
from goldens.numerics.sketch import add_spread, sketch
from goldens.numerics.summary import Shape, Summary
from goldens.numerics.tensors import holds_whole_numbers
from goldens.run.executors.eager import EAGER, Forward, ForwardOnly
from goldens.run.runner import Runner
from goldens.run.state.layouts import storage_of
from goldens.run.subject.builder import Subject
from goldens.run.subject.weights import Jitter
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane
from goldens.tolerance.constants import DIFFERENCE_STEP, KINKED, MARGIN, SLOPE_ERROR
from goldens.tolerance.formula import tolerance

_BUCKETS = 16
_MOST_BOOST = 100
"""A tensor with a small gradient is moved further, so that each counts alike, but only by this factor."""


class Projecting(ForwardOnly):
    """A forward pass that gives the number which the backward pass would differentiate."""

    value = 0.0
    noise = 0.0
    """How far one rounding of each output could move the value."""

    def forward(self, subject: Subject) -> Forward:
        forward = EAGER.forward(subject)
        factors, self.value, squares = subject.case.rules.upstream, 0.0, 0.0
        with without_modes(), torch.no_grad():
            for (name, root), upstream in zip(
                forward.roots.items(), self.upstream(subject, forward.roots), strict=True
            ):
                terms = (root.to_dense() * upstream.conj()).real * factors.get(name, 1.0)
                terms = terms.where(terms.abs() < MASKED_BY_HAND**2, 0)  # A mask's entries would drown the rest.
                self.value += float(terms.sum())
                squares += float(terms.square().sum())
        self.noise = math.sqrt(squares) * torch.finfo(torch.float64).eps
        return replace(forward, roots={})


@dataclass(frozen=True)
class Slope:
    """A slope as the backward pass has it, and as differences show it."""

    claimed: float
    measured: float
    scale: float
    """The size of the terms that the claimed slope is the sum of."""
    noise: float
    """What rounding may add to the measured one."""
    bend: float = 0.0
    """How far the slopes on the two sides differ, if that was measured."""

    @property
    def size(self) -> float:
        return max(self.scale, abs(self.measured), torch.finfo(torch.float64).tiny)

    @property
    def error(self) -> float:
        return abs(self.claimed - self.measured) / self.size

    @property
    def allowed(self) -> float:
        return tolerance((self.bend + self.noise) / self.size, MARGIN, SLOPE_ERROR)

    @property
    def agrees(self) -> bool:
        return self.error <= self.allowed

    @property
    def is_smooth(self) -> bool:
        return self.bend <= max(KINKED * self.size, MARGIN * self.noise)


def boosts_of(norms: Sequence[float]) -> list[float]:
    """How far to move each of some tensors, given the norms of their gradients."""
    usual = statistics.median([norm for norm in norms if norm] or [1.0])
    return [min(usual / (norm or usual), _MOST_BOOST) for norm in norms]


def slope_between(claims: Sequence[float], up: Projecting, down: Projecting, middle: Projecting | None) -> Slope:
    """From runs that were moved by DIFFERENCE_STEP either way, and if it is given, one that was not."""
    bend = abs(up.value + down.value - 2 * middle.value) / DIFFERENCE_STEP if middle else 0.0
    measured = (up.value - down.value) / (2 * DIFFERENCE_STEP)
    return Slope(math.fsum(claims), measured, math.hypot(*claims), MARGIN * up.noise / DIFFERENCE_STEP, bend)


@dataclass(frozen=True)
class Moved(Jitter):
    """A jitter that also moves some weights and inputs along a direction that their gradients' sketches can follow."""

    steps: Mapping[str, tuple[Shape, Tensor]] = field(default_factory=dict)
    """By name, the tensor's shape and how far each bucket of its sketch moves."""
    met: set[str] = field(default_factory=set)
    """Gains the tensors that were moved. One that shares its memory with others is not."""

    def applied(self, tensor: Tensor, name: str, in_place: bool = False) -> Tensor:
        tensor = super().applied(tensor, name, in_place) if self.size else tensor
        shape, step = self.steps.get(name, (None, None))
        if step is None or tensor.shape != shape or storage_of(tensor) is None:
            return tensor
        # An input of whole numbers is a mask or a count, and code may compare it with them.
        if name.startswith(f"{Kind.INPUT} ") and not tensor.is_complex() and holds_whole_numbers(tensor):
            return tensor
        self.met.add(name)
        moved = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
        add_spread(torch.view_as_real(moved) if moved.is_complex() else moved, step)
        return moved if tensor.is_contiguous() else torch.empty_like(tensor).copy_(moved)

    def applied_to_part(self, part: Tensor, first: int, name: str, shape: torch.Size) -> Tensor:
        part = super().applied_to_part(part, first, name, shape) if self.size else part
        known_shape, step = self.steps.get(name, (None, None))
        if step is not None and shape == known_shape:
            self.met.add(name)
            add_spread(part, step, first, shape.numel())
        return part


class Direction:
    """A direction in the space of the weights and inputs, and each one's share of the slope along it."""

    def __init__(self, gradients: Mapping[Key, Summary], shapes: Mapping[Key, Shape], pattern: int) -> None:
        """`shapes` lists, by their gradients' keys, the tensors that take one. A gradient that is missing is zero."""
        sketches = {key: _sketch_of(gradients.get(key)) for key in shapes}
        boosts = boosts_of([float(np.linalg.norm(values)) for values in sketches.values()])
        self._steps: dict[Key, tuple[Shape, np.ndarray]] = {}
        self.claims: dict[Key, float] = {}
        for (key, values), boost in zip(sketches.items(), boosts, strict=True):
            signs = stream.bits(stream.key_of("direction", pattern, key), 0, len(values)) * 2.0 - 1
            step = signs * boost
            self._steps[key], self.claims[key] = (shapes[key], step), float(step @ values)

    def slope(self, run: Runner, lane: Lane, base: Jitter, among: Collection[Key], middle: Projecting | None) -> Slope:
        """Two forward runs, in which only some of the tensors move."""
        sides, met = (Projecting(), Projecting()), set[str]()
        for executor, size in zip(sides, (DIFFERENCE_STEP, -DIFFERENCE_STEP), strict=True):
            steps = {_name(key): (self._steps[key][0], torch.from_numpy(size * self._steps[key][1])) for key in among}
            run.through(executor)(lane, jitter=Moved(base.size, base.pattern, steps, met))
        return slope_between([self.claims[key] for key in among if _name(key) in met], *sides, middle)


def differentiated(subject: Subject) -> dict[Key, Shape]:
    """The shapes of the weights and inputs that take a gradient, by that gradient's key."""
    found = subject.differentiable
    return {key: tuple(tensor.shape) for key, tensor in found.items() if not tensor.is_nested and tensor.numel()}


def _name(key: Key) -> str:
    """The name that a jitter knows a tensor by."""
    return key.name if key.kind == Kind.GRAD else Key(Kind.INPUT, key.name)


def _sketch_of(gradient: Summary | None) -> np.ndarray:
    if gradient is None or gradient.values is None:
        return np.zeros(_BUCKETS)
    if gradient.buckets:
        return gradient.values
    return sketch(torch.from_numpy(gradient.values.astype(np.float64)), _BUCKETS).numpy()
