"""A training loop's failures and goldens in words."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from goldens.base.wording import counted, module_label, some_of
from goldens.judge.compare import Finding
from goldens.judge.golden import Golden
from goldens.loops.departure import GONE, NEW, RESHAPED, Departure, blind_from, count_steps
from goldens.loops.watch.sketches import values_of
from goldens.numerics.summary import Summary
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Column, Lane
from goldens.spec.loop_keys import Part, Stage, StepKey, step_key

_HEADLINES = {
    Stage.DATA: "the data changed",
    Stage.FORWARD: "the forward pass changed",
    Stage.BACKWARD: "the backward pass changed",
    Stage.GRADIENTS: "the gradients changed",
    Stage.HYPERPARAMETERS: "the hyperparameters changed",
    Stage.UPDATE: "the update changed",
    Stage.AFTER_STEP: "weights or buffers changed outside the optimiser",
}
_OTHER_COPY = (
    "a copy of the model, such as a teacher or a moving average, has other weights: "
    "look at how and when the loop updates it"
)
_MOST_LISTED = 3
_PARALLEL = 1e-3
"""Two sketches point the same way if what is left after scaling is below this share of the difference's norm."""

Tensors = Mapping[Key, Summary]


def loop_headline(step: int | None, stage: Stage) -> str:
    return f"at optimiser step {step}, {_HEADLINES[stage]}"


def describe_departure(
    golden: Golden,
    found: Tensors,
    groups: Mapping[Key, str],
    departure: Departure,
    clue: Departure | None,
    stage: Stage,
    model_at_fault: bool,
) -> tuple[Stage, list[str]]:
    """Say what changed. The stage is given back, corrected where the loop only ran for another number of steps."""
    was, now = count_steps(golden.tensors), count_steps(found)
    if was != now and departure.step >= min(was, now):
        return Stage.DATA, [f"the loop takes {counted(now, 'optimiser step')}, was {was}"]
    if model_at_fault:
        return stage, ["the model itself has changed: with its first weights and the first batch, it differs too"]
    if clue:
        return stage, [_clue(golden.tensors, found, clue)]
    if departure.part == Part.SETTING:
        return stage, [line for f in departure.failed for line in _settings(golden.tensors, found, groups, f)]
    return stage, _difference(golden.tensors, found, departure)


def describe_lost_autocast(module: str, lane: Lane) -> str:
    return f"{module_label(module)} no longer runs under autocast in {lane.dtype}"


def describe_blindness(lane: str, step: int) -> str:
    return f"{lane} judges nothing from step {step} on, since rounding has grown as large as the gradients by then"


def loop_remarks(golden: Golden) -> list[str]:
    """What recording and `goldens show` say of a training case's golden."""
    places = [step_key(key) for key in golden.of_kind(Kind.STEP)]
    weights = {name for _, part, name in places if part == Part.UPDATE}
    skipped = [str(step) for step, part, _ in places if part == Part.SKIPPED]
    lines = [f"{counted(count_steps(golden.tensors), 'optimiser step')} of {counted(len(weights), 'weight')}"]
    lines += [f"the scaler skips at step {', '.join(skipped)}"] * bool(skipped)
    if copies := {name for _, part, name in places if part == Part.AVERAGE}:
        lines.append(f"the loop keeps {counted(len(copies), 'average')} of the weights, which every check compares")
    blind = {precision: blind_from(golden, Column(precision)) for precision in golden.precisions}
    return lines + [describe_blindness(precision, step) for precision, step in blind.items() if step is not None]


def loop_table(golden: Golden) -> list[str]:
    """For `goldens show`: each step's learning rates, and the numbers that the loop yields in it."""
    cells: dict[int, list[str]] = defaultdict(list)
    for key, summary in golden.of_kind(Kind.STEP).items():
        step, part, name = step_key(key)
        if (part, name) == (Part.SETTING, "lr"):
            cells[step].insert(0, "lr " + " and ".join(f"{rate:.6g}" for rate in np.unique(_values(summary))))
        elif part == Part.YIELD and summary.size == 1:
            cells[step].append(f"{name or 'yields'} {_values(summary)[0]:.6g}")
    return [f"step {step}: {', '.join(row)}" for step, row in sorted(cells.items())]


def _listed(findings: list[Finding]) -> str:
    return some_of([step_key(finding.key).name for finding in findings], _MOST_LISTED)


def _clue(truth: Tensors, found: Tensors, clue: Departure) -> str:
    (finding,) = clue.findings
    name = step_key(finding.key).name
    if clue.part == Part.COPY:
        return _OTHER_COPY
    if clue.part == Part.BACKWARD:
        return "the model returned the same, and backward made other gradients of it: look at the loss and its targets"
    if clue.part == Part.OUTPUT:
        return (
            f"the model returned other values{f' for {name}' * bool(name)} from the same inputs and weights: "
            "look at train() and eval(), the random state and the model's buffers"
        )
    for step in range(clue.step - 1, -1, -1):
        earlier = found.get(StepKey(step, Part.INPUT, name).key)
        if earlier is not None and np.array_equal(_values(earlier), _values(found[finding.key])):
            return f"the model received the batch of step {step} again (input {name})"
    return f"the model received {'another shape' if finding.remark == RESHAPED else 'other values'} for input {name}"


def _settings(truth: Tensors, found: Tensors, groups: Mapping[Key, str], finding: Finding) -> list[str]:
    """One line for each group of weights whose hyperparameter changed in the same way."""
    step, _, setting = step_key(finding.key)
    if finding.remark == RESHAPED:
        return [f"{setting} applies to other weights"]
    updates = sorted(key for key in found if key.kind == Kind.STEP and step_key(key)[:2] == (step, Part.UPDATE))
    was, now = _values(truth[finding.key]), _values(found[finding.key])
    changed: dict[tuple[str, float, float], list[Finding]] = defaultdict(list)
    for key, old, new in zip(updates, was, now, strict=True):
        if abs(new - old) > 1e-3 * np.abs(now - was).max():
            changed[groups[key], new, old].append(Finding(key, 0.0, 0.0))
    lines = []
    for (group, new, old), members in changed.items():
        is_whole_group = len(members) == sum(groups[key] == group for key in updates)
        owner = group if is_whole_group else f"{_listed(members)} (in {group})"
        lines.append(f"{setting} of {owner} is {_is_and_was(new, old)}")
    return lines


def _is_and_was(now: float, was: float) -> str:
    digits = next((digits for digits in range(6, 17) if f"{now:.{digits}g}" != f"{was:.{digits}g}"), 17)
    return f"{now:.{digits}g}, was {was:.{digits}g}"


_PRESENCE = {
    Part.SKIPPED: ("the scaler skips this step, which it used to take", "the scaler no longer skips this step"),
    Part.GRAD: ("the optimiser now gets gradients for {}", "the optimiser no longer gets gradients for {}"),
    Part.PRESET: ("the loop now changes {} before any update", "the loop no longer changes {} before any update"),
    Part.MOVED: ("the loop now changes {} after the update", "the loop no longer changes {} after the update"),
    Part.BUFFER: ("the model now has the buffers {}", "the model no longer has the buffers {}"),
    Part.AVERAGE: (
        "the loop now updates a copy of the model, such as a moving average",
        "the loop no longer updates a copy of the model, such as a moving average, in this step",
    ),
    Part.YIELD: ("the loop now yields {}", "the loop no longer yields {}"),
}
_DIFFERENT = {
    Part.GRAD: "the optimiser received other gradients for {}: look at clipping, unscaling, accumulation and zero_grad",
    Part.UPDATE: "the same gradients and hyperparameters gave another update to {}: look at the optimiser's state",
    Part.STATE: "the optimiser's state differs in {}",
    Part.PRESET: "the loop changes {} in another way before any update",
    Part.MOVED: "the loop changes {} in another way after the update",
    Part.BUFFER: "these buffers differ after the step: {}",
    Part.AVERAGE: _OTHER_COPY,
    Part.YIELD: "the loop yields other values for {}",
}


def _difference(truth: Tensors, found: Tensors, departure: Departure) -> list[str]:
    part, failed = departure.part, departure.failed
    lines = [
        words.format(_listed(members) or "a value")
        for remark, words in zip((NEW, GONE), _PRESENCE.get(part, ("{} is new", "{} is gone")), strict=True)
        if (members := [finding for finding in failed if finding.remark == remark])
    ]
    measured = [finding for finding in failed if finding.remark not in (NEW, GONE)]
    if not measured:
        return lines
    pairs = [(_values(truth[f.key]), _values(found[f.key])) for f in measured if f.remark != RESHAPED]
    if part == Part.YIELD and len(pairs) == len(measured) and all(was.size == 1 for was, _ in pairs):
        return lines + [
            f"the yielded {step_key(finding.key).name or 'value'} is {_is_and_was(now.item(), was.item())}"
            for finding, (was, now) in zip(measured, pairs, strict=True)
        ]
    lines.append(_DIFFERENT[part].format(_listed(measured) or "its value"))
    if pairs and (factor := _common_factor(*(np.concatenate(side) for side in zip(*pairs, strict=True)))) is not None:
        lines.append(f"the only difference is a factor of {factor:.4g}")
    return lines


def _common_factor(was: np.ndarray, now: np.ndarray) -> float | None:
    if not (np.isfinite(was).all() and np.isfinite(now).all() and was.any()) or was.size < 2:
        return None
    factor = float(now @ was / (was @ was))
    return factor if np.linalg.norm(now - factor * was) <= _PARALLEL * np.linalg.norm(now - was) else None


def _values(summary: Summary) -> np.ndarray:
    return values_of(summary).reshape(-1)
