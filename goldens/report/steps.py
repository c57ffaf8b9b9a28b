"""Half precision's steps in words."""

from collections.abc import Sequence

from goldens.base.wording import counted, module_label, printable
from goldens.judge.golden import Golden
from goldens.judge.indices import WrongIndices
from goldens.judge.steps import StepFinding
from goldens.spec.events import Event, Phase, Step

MEASURES = ("", "wrong scale", "worst row")
"""The remark for each figure of a StepError."""
_PHASES = {
    Phase.ENTERED: "the input of",
    Phase.RETURNED: "the output of",
    Phase.GRAD_ENTERED: "the gradient into",
    Phase.GRAD_RETURNED: "the gradient out of",
}


def describe_step(step: Step) -> str:
    """Name a step by the tensor that it ends in."""
    if not isinstance(step, Event):
        return str(step)
    which = "" if step.path in ("", "0") else f" ({step.path})"
    return f"{_PHASES[step.phase]} {module_label(step.call.module)}{which}"


def steps_table(failures: Sequence[StepFinding], limit: int) -> list[str]:
    """The first failed steps of a run, with errors and bounds in machine epsilons."""
    names = [printable(describe_step(finding.step)) for finding in failures[:limit]]
    title = f"{counted(len(failures), 'step')} failed, ending in"
    width = max(map(len, [title, *names]))
    rows = [f"{name:{width}} {_figures(finding)}".rstrip() for name, finding in zip(names, failures, strict=False)]
    return [f"{title:{width}} {'error':>8} {'allowed':>8} (in machine epsilons)", *rows]


def _figures(finding: StepFinding) -> str:
    if isinstance(finding, WrongIndices):
        return f"{finding.error.distance:8.0f} {0:8} elements that no near-tie explains"
    index = finding.measure
    return f"{finding.error[index]:8.3g} {finding.allowed[index]:8.3g} {MEASURES[index]}"


def step_remarks(golden: Golden, limit: int | None = None) -> list[str]:
    """The lanes that are judged end to end only, and the steps that were already noisy at recording."""
    remarks = []
    for column, steps in golden.steps.items():
        if steps.unavailable:
            remarks.append(f"{column} is judged end to end only: {steps.unavailable}")
        noisy = sorted(steps.noisy.items(), key=lambda item: -item[1])
        remarks += [
            f"NOISY in {column}: {step} already loses {excess:g} times what rounding explains"
            for step, excess in noisy[:limit]
        ]
        if limit is not None and len(noisy) > limit:
            remarks.append(f"NOISY in {column}: {counted(len(noisy) - limit, 'more step')}, which `goldens show` lists")
    return remarks
