"""Picks the number that stands for a loop in a plot, such as its loss."""

import math
from collections import defaultdict
from collections.abc import Mapping

from goldens.judge.curve import Curve, CurvePoint
from goldens.numerics.summary import Gap, Summary
from goldens.spec.keys import Key
from goldens.spec.loop_keys import Part, part_of, step_key


def loss_curve(
    truth: Mapping[Key, Summary], tolerances: Mapping[Key, Gap], found: Mapping[Key, Summary]
) -> Curve | None:
    """The number that the loop yields as "loss", or else the first that it yields at several steps.

    For a loop that yields none, it is the norm of the gradients, as their sketches estimate it.
    """
    series: dict[str, list[CurvePoint]] = defaultdict(list)
    gradients: dict[int, list[Key]] = defaultdict(list)
    for key, summary in truth.items():
        if part_of(key) == Part.YIELD and (expected := _number(summary)) is not None:
            step, _, name = step_key(key)
            series[name].append(CurvePoint(step, expected, tolerances[key].distance, _number(found.get(key))))
        elif part_of(key) == Part.GRAD:
            gradients[step_key(key).step].append(key)
    names = sorted((name for name in series if len(series[name]) > 1), key=lambda name: name != "loss")
    if names:
        return Curve(names[0] or "the yielded value", series[names[0]])
    points = [
        CurvePoint(
            step,
            math.hypot(*(truth[key].norm for key in keys)),
            math.hypot(*(tolerances[key].distance for key in keys)),
            math.hypot(*norms) if (norms := [found[key].norm for key in keys if key in found]) else None,
        )
        for step, keys in gradients.items()
    ]
    return Curve("gradient norm (estimated)", points) if len(points) > 1 else None


def _number(summary: Summary | None) -> float | None:
    if summary is None or summary.values is None or summary.values.size != 1:
        return None
    return float(summary.values.item())
