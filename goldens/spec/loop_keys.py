"""The keys under which a golden holds a training loop's optimiser steps, and the stage that each belongs to."""

from functools import lru_cache
from typing import NamedTuple

from goldens.base.enums import TextEnum
from goldens.spec.keys import Key, Kind


class Stage(TextEnum):
    """Where in an optimiser step a loop first left its golden."""

    DATA = "data"
    """The order, sampling or masking of batches."""
    FORWARD = "forward"
    BACKWARD = "backward"
    """The model's backward pass, or the loss."""
    GRADIENTS = "gradients"
    """Clipping, unscaling, accumulation or a missing `zero_grad`."""
    HYPERPARAMETERS = "hyperparameters"
    UPDATE = "update"
    """The optimiser's arithmetic or its state."""
    AFTER_STEP = "after step"
    """Weights or buffers that change outside the optimiser."""


class Part(TextEnum):
    """What is kept of an optimiser step. The members stand in the order in which they are judged."""

    PRESET = "preset"
    """How a weight changed before the first optimiser step."""
    FIRST_INPUT = "first_input"
    """An argument of the loop's very first call of the model."""
    COPY = "copy"
    """The weights of a copy of the model, such as a teacher, each time that the loop calls it."""
    INPUT = "input"
    OUTPUT = "output"
    BACKWARD = "backward"
    """The direction of the gradients that the backward passes made."""
    SKIPPED = "skipped"
    """Marks a step that a gradient scaler skipped."""
    GRAD = "grad"
    """A gradient as the optimiser received it."""
    SETTING = "setting"
    """One hyperparameter, with an element for each updated weight in the order of their names."""
    UPDATE = "update"
    STATE = "state"
    MOVED = "moved"
    """How a weight changed between this optimiser step and the next."""
    BUFFER = "buffer"
    AVERAGE = "average"
    """A copy of the weights that the loop keeps up to date, as its distance from the model's first weights."""
    YIELD = "yield"

    @property
    def stage(self) -> Stage:
        return _STAGES[self]

    @property
    def is_clue(self) -> bool:
        """Whether it only helps to place a failure. Equal loops may feed the model differently, so it fails nothing."""
        return self in (Part.FIRST_INPUT, Part.COPY, Part.INPUT, Part.OUTPUT, Part.BACKWARD)


_STAGES = {
    part: stage
    for stage, parts in {
        Stage.DATA: (Part.FIRST_INPUT, Part.INPUT),
        Stage.FORWARD: (Part.OUTPUT, Part.YIELD),
        Stage.BACKWARD: (Part.BACKWARD,),
        Stage.GRADIENTS: (Part.SKIPPED, Part.GRAD),
        Stage.HYPERPARAMETERS: (Part.SETTING,),
        Stage.UPDATE: (Part.UPDATE, Part.STATE),
        Stage.AFTER_STEP: (Part.PRESET, Part.COPY, Part.MOVED, Part.BUFFER, Part.AVERAGE),
    }.items()
    for part in parts
}


class StepKey(NamedTuple):
    """The pieces of a key such as `step 3 update head.weight`."""

    step: int
    part: Part
    name: str = ""

    @property
    def key(self) -> Key:
        return Key(Kind.STEP, f"{self.step} {self.part} {self.name}".rstrip())


@lru_cache(maxsize=2**16)
def step_key(key: Key) -> StepKey:
    """Split a key of the kind "step". Raises ValueError if it is malformed."""
    step, part, *name = key.name.split(" ", 2)
    if not step.isdecimal():
        raise ValueError(f"{key!r} does not count an optimiser step")
    return StepKey(int(step), Part(part), *name)


def part_of(key: Key) -> Part | None:
    """None for a key that belongs to no optimiser step."""
    return step_key(key).part if key.kind == Kind.STEP else None


def call_name(index: int) -> str:
    """The name that tells apart the calls of a model's copy within one step, counted from 0."""
    return f"call {index}"


def is_judged(key: Key) -> bool:
    """Whether a key belongs to a loop and can fail a check."""
    return key.kind == Kind.STEP and not step_key(key).part.is_clue
