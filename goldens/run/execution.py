"""Runs a subject forward and backward. Every kind of run goes through this file."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor

from goldens.base.errors import ModelError
from goldens.run.dispatch.gpu_habits import watched_habits
from goldens.run.dispatch.modes import PlainMode
from goldens.run.dispatch.precision import true_fp64
from goldens.run.executors.eager import EAGER, Executor, Forward
from goldens.run.lean.spill import Spill
from goldens.run.probes import Probe
from goldens.run.randomness.portable import portable_randomness, randomness_on_call
from goldens.run.state.environment import math_attention, plain_dropout_kernels
from goldens.run.state.layouts import with_strides
from goldens.run.state.stances import compiling_stance, eager_stance
from goldens.run.subject.builder import Subject
from goldens.run.user_code import user_code
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64


@dataclass
class RunFacts:
    """What was learnt about a model by running it."""

    drew: bool = False
    """Whether it drew random numbers."""
    narrow: str | None = None
    """The first operation of an fp64 run that could not be promoted to fp64."""
    chose: bool = False
    """Whether an fp64 run ranked or rounded floating values."""
    uncovered: set[str] = field(default_factory=set)
    """The random operations that the portable stream does not cover."""
    opaque: dict[Key, str] = field(default_factory=dict)
    """The type of each input and output that could not be opened."""
    users: dict[str, list[str]] = field(default_factory=dict)
    """For each of the reference's weights, the model's weights that are made from it."""
    constant_inputs: frozenset[str] = frozenset()
    """The floating inputs that took no gradient, because the model raises if they do."""
    wide_tables: list[str] = field(default_factory=list)
    """The non-persistent buffers that this run kept wide, and that `model.half()` would round."""
    written: list[str] = field(default_factory=list)
    """The inputs that the model wrote to. The runner fills it in."""
    sampler_fault: str | None = None
    """How a decoder strays when it chooses from half-precision scores. The runner fills it in."""


@dataclass
class Capture:
    """The tensors that one run gave."""

    tensors: dict[Key, Tensor | None]
    ties: list[list[str]]
    facts: RunFacts
    written: dict[str, Tensor]
    """For each input, whether the model wrote to it. They are tensors, so that a GPU is not waited for."""


def forward_and_backward(subject: Subject, executor: Executor, probes: Sequence[Probe] = ()) -> Forward:
    """Run both passes of a prepared subject, under whichever dispatch modes are active."""
    with ExitStack() as stack:
        for probe in probes:
            stack.enter_context(probe.during_forward())
        forward = executor.forward(subject)
    for probe in probes:
        probe.after_forward(subject, forward.roots)
    factors = subject.case.rules.upstream
    upstream = [
        with_strides(gradient * factors[name], gradient) if name in factors else gradient
        for name, gradient in zip(forward.roots, executor.upstream(subject, forward.roots), strict=True)
    ]
    if forward.roots:
        with user_code(subject.case, f"the backward pass in {subject.lane}"):
            torch.autograd.backward(list(forward.roots.values()), upstream)
    for probe in probes:
        probe.after_backward()
    return forward


def execute(subject: Subject, executor: Executor = EAGER, probes: Sequence[Probe] = (), *, draws: bool) -> Capture:
    """Run a subject once, with the dispatch modes that it needs. `draws` says that it draws random numbers.

    Below fp64, code that the model compiles runs compiled, unless a probe needs it to be eager.
    """
    in_fp64, poisons = subject.lane.precision == FP64, subject.case.rules.as_written and executor.eager
    must_be_eager = in_fp64 or any(probe.needs_eager for probe in probes)
    randomness = promotion = None
    if in_fp64 and subject.is_lazy and subject.case.gradients != "none":
        probes = [*probes, Spill()]
    with ExitStack() as stack:
        stack.enter_context(eager_stance() if must_be_eager else compiling_stance(draws))
        if draws:
            stack.enter_context(plain_dropout_kernels(subject.module))
        elif in_fp64 and subject.case.rules.as_written:
            stack.enter_context(math_attention())
        stack.enter_context(watched_habits(subject.module, subject.lane))
        subject = executor.prepared(subject)
        for probe in (probe for probe in probes if probe.before_modes):
            subject = stack.enter_context(probe.attached(subject))
        if draws or (executor.eager and (in_fp64 or any(probe.watches_draws for probe in probes))):
            randomness = stack.enter_context(randomness_on_call() if in_fp64 else portable_randomness())
        if in_fp64:
            promotion = stack.enter_context(true_fp64(randomness))
        if poisons:
            (promotion or randomness or stack.enter_context(PlainMode())).poisons = True
        for probe in (probe for probe in probes if not probe.before_modes):
            subject = stack.enter_context(probe.attached(subject))
        try:
            forward = forward_and_backward(subject, executor, probes)
        except ModelError as error:
            if promotion and promotion.narrow:
                raise ModelError(f"{error}, after {promotion.narrow[0]}") from error.__cause__
            raise
    facts = RunFacts(
        drew=bool(randomness and randomness.drew),
        narrow=promotion.narrow[0] if promotion and promotion.narrow else None,
        chose=bool(promotion and promotion.chose),
        uncovered=subject.uncovered | (randomness.uncovered if randomness else set()),
        opaque=subject.opaque | {Key(Kind.OUTPUT, name): kind for name, kind in forward.opaque.items()},
        users=subject.link.users() if subject.link else {},
        constant_inputs=subject.constants,
        wide_tables=subject.wide_tables,
    )
    results = executor.results(subject, forward.outputs)
    for probe in probes:
        probe.after_run(subject, results, forward)
    seen = {key: tensor for probe in probes for key, tensor in probe.extra_outputs().items()}
    return Capture(results | seen, subject.ties, facts, forward.written)
