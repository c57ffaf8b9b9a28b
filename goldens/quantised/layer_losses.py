"""Measures each quantised layer against the float model's, on the same input, as a signal-to-noise ratio in dB."""

import math
from dataclasses import replace

from goldens.base.wording import module_label
from goldens.half.probes import LaneValues
from goldens.half.shadows import Shadows
from goldens.judge.golden import Golden
from goldens.run.runner import Runner
from goldens.run.subject.builder import Subject, with_subject
from goldens.run.subject.packed_weights import packed_weights_of
from goldens.run.user_code import CannotRun
from goldens.spec.case import Case
from goldens.spec.events import Crossing, Event
from goldens.spec.lanes import FP64, Lane


def loss_notes(case: Case, golden: Golden, lane: Lane | None = None, most: int | None = None) -> list[str]:
    """A line for each quantised layer, the worst first. There are none unless the case has a float model.

    They come from `lane`, or else from the widest lane that runs the model's own kernels.
    """
    lanes = [Lane(case.home_device, precision) for precision in golden.precisions if precision != FP64]
    lane = lane if lane and lane.precision != FP64 else next(iter(lanes), None)
    if case.float_model is None or lane is None:
        return []
    ratios = _ratios(replace(case, gradients="none"), golden, lane)
    if isinstance(ratios, str):
        return [f"its layers cannot be measured against the float model's: {ratios}"]
    worst = sorted(ratios, key=ratios.__getitem__)[:most]
    return [
        f"{ratios[name]:.1f} dB of signal to noise in {module_label(name)}, against the float model" for name in worst
    ]


def _ratios(case: Case, golden: Golden, lane: Lane) -> dict[str, float] | str:
    """The float model follows the lane from one module boundary to the next, so no layer inherits a loss."""
    layers, crossed = with_subject(case, lane, _quantised_layers, lazy=True), LaneValues(compiles=False)
    if isinstance(found := Runner.of(case, golden).attempt(lane, crossed), CannotRun):
        return found.reason
    of_float = replace(case, model=case.float_model, weights="keep")
    if isinstance(shadow := Shadows(of_float, golden, lane, crossed.values).run(), str):
        return shadow
    ratios: dict[str, float] = {}
    for event, norms in shadow.meter.norms().items():
        if isinstance(event, Event) and event.phase == Crossing.RETURNED and event.call.module in layers:
            noise, _, signal = norms.table.norm(dim=0).tolist()
            ratio = 20 * math.log10(signal / noise) if signal and noise else -math.inf if noise else math.inf
            ratios[event.call.module] = min(ratio, ratios.get(event.call.module, math.inf))
    return ratios or "no quantised layer has the same name and shape in both"


def _quantised_layers(subject: Subject) -> set[str]:
    return {name.rpartition(".")[0] for name in packed_weights_of(subject.case, subject.module)}
