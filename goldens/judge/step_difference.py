"""What changed between the half-precision steps of two goldens."""

from collections.abc import Iterator

from goldens.judge.golden import Golden
from goldens.judge.steps import SMALL, RecordedSteps, Response, bound_of
from goldens.numerics.step_error import NO_ERROR, StepError
from goldens.spec.lanes import Column


def step_facts(old: Golden, new: Golden) -> list[str]:
    """The lanes that gained or lost their steps, and the steps that became noisy or stopped being so."""
    facts = []
    for column in {**old.steps, **new.steps}:
        before, after = _judged(old, column), _judged(new, column)
        if (before is None) != (after is None):
            facts.append(f"{column} is {'no longer' if after is None else 'now'} judged step by step")
        was, now = (steps.noisy if steps else {} for steps in (before, after))
        facts += [f"NOISY in {column}: {step}" for step in now if step not in was]
        facts += [f"no longer noisy in {column}: {step}" for step in was if after and step not in now]
    return facts


def widened_steps(old: Golden, new: Golden) -> Iterator[tuple[str, str, float, float]]:
    """The column, name, old bound and new bound of each step that may now err more. Bounds are in machine epsilons."""
    for column in {**old.steps, **new.steps}:
        before, after = _judged(old, column), _judged(new, column)
        if before and after:
            for name in {**after.errors, **before.own}:
                growth = [
                    pair for pair in zip(_bound(before, name), _bound(after, name), strict=True) if pair[1] > pair[0]
                ]
                yield from ((column, f"step {name}", was, now) for was, now in growth[:1])


def _judged(golden: Golden, column: Column) -> RecordedSteps | None:
    steps = golden.steps.get(column, golden.steps.get(column.general))
    return None if steps is None or steps.unavailable else steps


def _bound(steps: RecordedSteps, name: str) -> StepError:
    return bound_of(steps.errors.get(name, NO_ERROR), steps.own.get(name), Response(), SMALL)
