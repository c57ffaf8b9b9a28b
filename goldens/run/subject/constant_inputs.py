"""Finds the floating inputs that a model refuses to differentiate, such as the target of some losses."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from goldens.run.user_code import CannotRun

T = TypeVar("T")

_REFUSAL = re.compile(
    r"is not differentiable with respect to|derivative for .* is not implemented|no autograd formula was registered"
    r"|don't support automatic differentiation|numpy\(\) on Tensor that requires grad"
    r"|must implement either the backward or vjp|(cannot|can't|not|doesn't) (have |support )?requires?[_ ]grad",
    re.IGNORECASE,
)


def refuses_gradient(outcome: object) -> bool:
    """Whether an attempt raised because a tensor required a gradient."""
    return isinstance(outcome, CannotRun) and bool(_REFUSAL.search(str(outcome.error.__cause__)))


def with_fewest_constants(
    run: Callable[[frozenset[str]], T | CannotRun], names: Sequence[str], has_weights: bool, refusal: CannotRun
) -> T | CannotRun:
    """Run with no gradient for the inputs that refuse one, and with a gradient for all the others.

    `run` takes the names of the inputs that are to be constants. Returns `refusal` if no choice helps, or if no
    gradient would be left: a model with no backward pass at all must say so, with gradients="none".
    """
    if len(names) + has_weights < 2:
        return refusal
    for name in reversed(names):  # It is usually one input, and the last.
        if not refuses_gradient(outcome := run(frozenset([name]))):
            return outcome
    everything = frozenset(names)
    if len(names) == 1 or refuses_gradient(run(everything)):
        return refusal
    constants = frozenset(name for name in names if refuses_gradient(run(everything - {name})))
    return run(constants) if has_weights or constants != everything else refusal
