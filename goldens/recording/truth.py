"""Finds the widest run that a case has, which becomes a golden's truth."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from goldens.base.errors import Refused
from goldens.numerics.summary import Summary, gap
from goldens.run.first_look import FirstLook
from goldens.run.libraries import Libraries
from goldens.run.runner import Observation, Runner
from goldens.run.user_code import CannotRun
from goldens.spec.case import Case
from goldens.spec.keys import Key
from goldens.spec.lanes import FP32, FP64, Column, Lane, Precision
from goldens.tolerance.constants import SAME_RUN


@dataclass(frozen=True)
class Truth:
    """A case's widest run."""

    lane: Lane
    found: Observation
    first_look: FirstLook
    impossible: dict[Column, str]
    """Why it could not run in each wider precision."""
    libraries: dict[str, str]
    traces: dict[Key, Summary] = field(default_factory=dict)


def find_truth(
    run: Runner,
    device: str,
    precisions: Sequence[Precision] = (FP64, FP32),
    first_look: Callable[[], FirstLook] = FirstLook,
) -> Truth:
    """Run the case in the first of `precisions` that it can run in. Raises if there is none."""
    impossible: dict[Column, str] = {}
    errors = []
    for precision in precisions:
        lane, probe, libraries = Lane(device, precision), first_look(), Libraries()
        found = run.attempt_exactly(lane, probe, libraries)
        if isinstance(found, Observation) and found.facts.uncovered:  # A fused kernel may have drawn.
            found = replace(run, draws=True).attempt_exactly(lane, probe, libraries)
        if isinstance(found, CannotRun) and precision != FP64:  # Some operators refuse to run under a mode.
            found = run.attempt(lane)
        if isinstance(found, Observation):
            return Truth(lane, found, probe, impossible, libraries.versions)
        impossible[Column(precision)] = found.reason
        errors += [found.error] if precision != FP64 else []
    raise errors[0]


def unrepeated(
    first: Mapping[Key, Summary], again: Observation, precision: Precision, group_of: Callable[[Key], Hashable]
) -> Key | None:
    """A tensor that a second run gave other values for. Each is measured against the largest norm of its group."""
    scales: dict[Hashable, float] = defaultdict(float)
    for key, summary in first.items():
        scales[group_of(key)] = max(scales[group_of(key)], summary.norm)
    for key, summary in first.items():
        allowed = SAME_RUN[precision.dtype.itemsize] * scales[group_of(key)] if summary.inexact else 0.0
        if key not in again.tensors or gap(summary, again.tensors[key]).distance > allowed:
            return key
    return None


def refuse_unrepeatable(case: Case, key: Key | None, where: str) -> None:
    """Raise Refused if `unrepeated` found a tensor. `where` names the methods that build things."""
    if key is not None:
        raise Refused(
            f"{case.name}: two runs give different values for {key}. Something is unseeded (np.random.default_rng(), "
            "the clock, torch.empty) or keeps state between runs, as a loader or a checkpoint does. "
            f"Seed it, or build it afresh in {where}."
        )
