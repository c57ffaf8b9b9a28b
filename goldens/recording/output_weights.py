"""Weights a model's outputs in the backward pass, so that none drowns beside the others."""

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from goldens.decoding.keys import decodes
from goldens.decoding.runner import DecodingRunner
from goldens.judge.golden import Golden
from goldens.numerics.summary import Summary
from goldens.numerics.tensors import is_inexact
from goldens.recording.limits import WithinLimits
from goldens.run.executors.eager import EAGER, Forward, ForwardOnly
from goldens.run.lean.lazy_weight import LazyWeight
from goldens.run.probes import Eager
from goldens.run.runner import Runner
from goldens.run.subject.builder import Subject
from goldens.run.summaries import TINY_BUCKETS
from goldens.run.user_code import CannotRun, user_code
from goldens.spec import keys
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, FP64, Lane

_MOST_SMALL_OUTPUTS = 8


_SMALL_SHARE = 1 / 256
"""An output with this share of the largest one's elements, or with just one, may drown in the backward pass."""


_DROWNS = 4


_LARGEST_EXPONENT, _SMALLEST_EXPONENT = 14, -6
"""Within these, an upstream gradient is a normal number in fp16."""


_Norms = dict[Key, float]


class _Shares(NamedTuple):
    """How many elements each floating output has, and the norms of the gradients that the outputs give."""

    sizes: dict[str, int]
    of_large: _Norms
    of_small: dict[str, _Norms]


def with_balanced_outputs(case: Case) -> Case:
    """The case with upstream gradients under which a small output, such as a loss, counts as much as the large ones."""
    if case.loss or case.gradients == "none":
        return case
    sizes, of_large, of_small = _in_one_run(case) if case.rules.checkpoint else _in_separate_runs(case)
    exponents = {name: _exponent(of_large, norms) for name, norms in of_small.items()}
    shift = max(min(_LARGEST_EXPONENT - max(exponents.values(), default=0), 0), _SMALLEST_EXPONENT)
    factors = {name: 2.0 ** min(exponents.get(name, 0) + shift, _LARGEST_EXPONENT) for name in sizes}
    return case.under(replace(case.rules, upstream={name: factor for name, factor in factors.items() if factor != 1}))


def _small_outputs(sizes: Mapping[str, int]) -> list[str]:
    largest = max(sizes.values(), default=0)
    small = [name for name, size in sizes.items() if size < largest and size <= max(1, _SMALL_SHARE * largest)]
    return small[:_MOST_SMALL_OUTPUTS]


def _in_separate_runs(case: Case) -> _Shares:
    def norms(silenced: Collection[str]) -> _Norms:
        return {key: summary.norm for key, summary in _run(case, silenced).items() if key.kind in keys.GRADIENTS}

    sizes = {key.name: s.size for key, s in _run(case, ()).items() if key.kind == Kind.OUTPUT and s.inexact and s.size}
    small = _small_outputs(sizes)
    return _Shares(sizes, norms(small) if small else {}, {name: norms(sizes.keys() - {name}) for name in small})


def _run(case: Case, silenced: Collection[str]) -> dict[Key, Summary]:
    """The results of an eager fp32 run in which some outputs send no gradient back. There are none if it raises."""
    case = replace(case, budget=0).under(replace(case.rules, upstream=dict.fromkeys(silenced, 0.0)))
    run = DecodingRunner(case, draws=True, executor=WithinLimits(), reference=True)
    found = run.attempt(Lane(case.truth_device, FP32), Eager())
    return {} if isinstance(found, CannotRun) else found.tensors


def _in_one_run(case: Case) -> _Shares:
    """For a large model. The run is in fp64, since that one needs no memory for the weights."""
    executor = _BackwardFromEach()
    found = Runner(case, {}, draws=True, executor=executor, reference=True).attempt(Lane(case.truth_device, FP64))
    return _in_separate_runs(case) if isinstance(found, CannotRun) else executor.shares


class _BackwardFromEach(ForwardOnly):
    """Goes backward from the large outputs, and then from each small one, through one graph."""

    shares: _Shares

    def forward(self, subject: Subject) -> Forward:
        leaves = subject.differentiable
        # Large gradients would take most of the time and the memory, and the others show the balance as well.
        leaves = {key: leaf for key, leaf in leaves.items() if not isinstance(leaf, LazyWeight)} or leaves
        forward = EAGER.forward(subject)

        def norms(names: Collection[str]) -> _Norms:
            if not (roots := {name: root for name, root in forward.roots.items() if name in names}):
                return {}
            upstream, wanted = self.upstream(subject, roots), list(leaves.values())
            with user_code(subject.case, "the backward pass"):
                found = torch.autograd.grad([*roots.values()], wanted, upstream, retain_graph=True, allow_unused=True)
            return {key: float(each.norm()) for key, each in zip(leaves, found, strict=True) if each is not None}

        sizes = {
            name: t.numel() for name, t in forward.outputs.items() if t is not None and is_inexact(t) and t.numel()
        }
        small = _small_outputs(sizes)
        of_large = norms(sizes.keys() - small) if small else {}
        self.shares = _Shares(sizes, of_large, {name: norms([name]) for name in small})
        return replace(forward, roots={})


def _exponent(of_large: _Norms, of_small: _Norms) -> int:
    """The power of two by which the large outputs outweigh a small one, in the gradients that both reach."""
    pairs = [(norm, of_small[key]) for key, norm in of_large.items() if key in of_small]
    ratio = statistics.median([large / small for large, small in pairs if large and small] or [1.0])
    # Far beyond what a mean explains, the small output's gradient is zero but for rounding.
    return int(math.log2(ratio)) if _DROWNS <= ratio < 2 ** (_LARGEST_EXPONENT - _SMALLEST_EXPONENT + 1) else 0


def with_main_gradients(run: Runner, golden: Golden) -> Golden:
    """The golden with small sketches of the gradients that its main output alone gives.

    Every output feeds the usual gradients, so they cannot be compared once one is gone. These still can.
    """
    case, main = run.case, golden.main_output
    others = [key.name for key, s in golden.of_kind(Kind.OUTPUT).items() if key != main and s.inexact and s.size]
    if not others or case.loss or case.gradients == "none" or golden.truth != FP64 or decodes(golden.tensors):
        return golden
    silenced = case.under(replace(case.rules, upstream={**case.rules.upstream, **dict.fromkeys(others, 0.0)}))
    forms = {key: replace(s, buckets=TINY_BUCKETS) for key, s in golden.of_kind(*keys.GRADIENTS).items() if s.size}
    found = replace(run, case=silenced, truth=forms, reference=True).attempt(Lane(case.truth_device, FP64))
    if isinstance(found, CannotRun):
        return golden
    return golden.with_tensors({Key(Kind.MAIN_GRAD, key): _with_sketch_norm(found.tensors[key]) for key in forms}, {})


def _with_sketch_norm(summary: Summary) -> Summary:
    return summary if summary.values is None else replace(summary, norm=float(np.linalg.norm(summary.values)))
