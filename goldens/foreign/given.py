"""What a port is given: a case's weights and inputs. `dump` and `compare` both build the case through this file."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from goldens.base.errors import CaseError
from goldens.run.subject import weights
from goldens.run.subject.builder import Subject, with_subject
from goldens.run.subject.weight_holder import WeightHolder
from goldens.run.trees import flatten
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane

T = TypeVar("T")

UPSTREAM = "upstream"
"""Starts the name of an output's upstream gradient in a dump."""


def with_original(case: Case, dtype: torch.dtype, action: Callable[[Subject], T]) -> T:
    """Build the model that gives a case's truth, with the dump's values rounded to `dtype`, and hand it to `action`."""
    if not isinstance(case, Case):
        raise CaseError(
            f"{case!r} is not a goldens.Case. Make one with goldens.Case(name, model, inputs). "
            "For a GoldenCase class, use the commands `goldens dump` and `goldens compare`."
        )
    if case.loop:
        raise CaseError(f"{case.name} is a training loop. A port is compared with a case that has inputs.")
    reference = case.reference is not None and not isinstance(case.reference, WeightHolder)
    # A dump is fp32, so an fp64 port has no more digits than that to start from.
    lane = Lane.of(case.truth_device, torch.float32 if dtype is torch.float64 else dtype)
    return with_subject(case, lane, action, reference=reference)


def given_tensors(subject: Subject) -> dict[Key, Tensor]:
    """The inputs, parameters and persistent buffers. A tied weight is there under each of its names."""
    inputs = {Key(Kind.INPUT, name): t for name, t in flatten(subject.inputs)[0].items() if t is not None}
    parameters = {weights.plain_name(name): t for name, t in subject.module.named_parameters(remove_duplicate=False)}
    held = parameters | weights.buffers_of(subject.module)
    return inputs | {Key(Kind.WEIGHT, name): tensor for name, tensor in held.items()}
