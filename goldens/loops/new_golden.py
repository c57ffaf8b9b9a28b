"""Makes a training case's golden: runs its loop in fp64, and measures each lane's tolerances for every step."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from goldens.base.errors import CaseError, GoldenError, Refused
from goldens.base.torch_private import has_compiled
from goldens.base.wording import counted
from goldens.checking.refusals import refuse_lane, refuse_miscompiled
from goldens.judge.golden import Golden
from goldens.loops.departure import blind_from, count_steps, loop_findings
from goldens.loops.first_calls import first_calls_case
from goldens.loops.noise import NUDGED_SHARE, loop_bounds
from goldens.loops.runner import LoopRun, observe_loop
from goldens.loops.verdict import judgement
from goldens.loops.watch.nudges import Nudge
from goldens.numerics.summary import UNBOUNDED, Gap, gap, identical
from goldens.recording.calibration import DITHER_ULPS, JITTER_ULPS, other_kernels
from goldens.recording.new_golden import measure
from goldens.run.build.weights import Jitter
from goldens.run.probes import Probe
from goldens.run.user_code import CannotRun, attempt
from goldens.spec import keys
from goldens.spec.case import Case, suggestion
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, FP64, Column, Lane
from goldens.spec.loop_keys import Part, is_judged, step_key
from goldens.tolerance.results import measured_bounds

_SAME_RUN = {FP64: 1e-9, FP32: 1e-3}
"""How far two runs may be apart, relative to the largest norm of the same kind. Atomic sums stay well below."""


def measure_loop(case: Case) -> Golden:
    lane, truth, no_fp64 = _find_truth(case)
    _refuse_useless(case, lane, truth)
    golden = _with_first_calls(case, lane, truth)
    if no_fp64:
        golden.impossible[Column(FP64)] = no_fp64
        golden.notes.append(f"the truth is the fp32 run, since there is no fp64 one: {no_fp64}")
    for precision in dict.fromkeys([golden.truth, *case.precisions]):
        if precision not in golden.impossible:
            each = Lane(lane.device, precision)
            own = truth if each == lane else attempt(case, partial(own_run, case, golden, each))
            if not isinstance(own, CannotRun):
                _add_lane(case, golden, each, own)
            elif each.half and not case.lists(precision):
                golden.impossible[Column(precision)] = own.reason
            else:
                raise own.error
    if not golden.precisions:
        raise Refused(f"{case.name}: none of its lanes can run. {' '.join(golden.impossible.values())}")
    return golden


def own_run(case: Case, golden: Golden, lane: Lane, probes: Sequence[Probe] = ()) -> LoopRun:
    return observe_loop(case, lane, golden.tensors, probes, draws=golden.draws, clues=True)


def lane_bounds(case: Case, golden: Golden, lane: Lane, own: LoopRun) -> dict[Key, Gap]:
    """Run the loop again with jittered weights, and turn the errors of all its runs in this lane into tolerances."""
    size = torch.finfo(lane.dtype).eps * (DITHER_ULPS if lane.half else JITTER_ULPS)
    # A pair moves each near-tie both ways, so that one of the two flips it.
    jitters = [Jitter(sign * size, draw) for draw in range(1 if lane.precision == FP64 else 2) for sign in (1, -1)]
    runs = [own, *(_jittered_run(case, golden, lane, jitter) for jitter in jitters)]
    steps, given = golden.of_kind(Kind.STEP), golden.of_kind(*keys.SETUP)
    errors = {key: [_error(golden, run, key) for run in (runs if key in steps else [own])] for key in steps | given}
    noise = golden.bounds.get(Column(golden.truth)) if golden.truth != lane.precision else None
    bounds = loop_bounds(steps, errors, lane, own.log.weight_norms, noise)
    if lane.half:
        for run, key in product(_nudged_runs(case, golden, lane, bounds), steps):
            if (error := _error(golden, run, key)) != UNBOUNDED:
                errors[key].append(Gap(NUDGED_SHARE * error.distance, NUDGED_SHARE * error.along))
        bounds = loop_bounds(steps, errors, lane, own.log.weight_norms, noise)
    return dict.fromkeys(golden.tensors, UNBOUNDED) | measured_bounds(given, errors, lane, None) | bounds


def refuse_overflow(case: Case, golden: Golden, lane: Lane, own: LoopRun) -> None:
    if "overflow" in case.allow:
        return
    for key in filter(is_judged, own.tensors):
        step, part, _ = step_key(key)
        if part == Part.SKIPPED and key not in golden.tensors:
            cause = f" ({own.remark})" if own.remark else ", whatever the loss scale"
            refuse_lane(case, lane, f"overflows at step {step}{cause}")
        if key in golden.tensors and own.tensors[key].non_finite != golden.tensors[key].non_finite:
            refuse_lane(case, lane, f"overflows or gives NaN in {key}", ", or declare allow=['overflow']")


def _error(golden: Golden, run: LoopRun, key: Key) -> Gap:
    truth, found = golden.tensors[key], run.tensors.get(key)
    return gap(truth, found) if found is not None and found.shape == truth.shape else UNBOUNDED


def _jittered_run(case: Case, golden: Golden, lane: Lane, jitter: Jitter) -> LoopRun:
    run = partial(observe_loop, case, lane, golden.tensors, draws=golden.draws, clues=True, jitter=jitter)
    kernels = other_kernels(lane, jitter)
    # Some operators refuse to run under a mode.
    found = attempt(case, partial(run, kernels)) if kernels else None
    return (
        found if isinstance(found, LoopRun) else run([Probe()])
    )  # Any probe makes it eager, which spares a compilation.


def _nudged_runs(case: Case, golden: Golden, lane: Lane, bounds: Mapping[Key, Gap]) -> list[LoopRun]:
    """Runs in which the small elements of each gradient are as far off as its tolerance lets them be."""
    norms = {key: golden.tensors[key].norm for key in bounds if step_key(key).part == Part.GRAD}
    # A gradient that is all rounding flips in every run already.
    sizes = {key: bounds[key].distance / norm for key, norm in norms.items() if bounds[key].distance < norm}
    run = partial(observe_loop, case, lane, golden.tensors, [Probe()], draws=golden.draws, clues=True)
    return [run(nudge=Nudge(sizes, alternates)) for alternates in (False, True)]


def _find_truth(case: Case) -> tuple[Lane, LoopRun, str | None]:
    """The widest run, with the reason if it is not in fp64."""

    def run(lane: Lane) -> LoopRun:
        found = observe_loop(case, lane, None, draws=False, clues=True)
        # A fused kernel may have drawn; it has a plain path.
        return observe_loop(case, lane, None, draws=True, clues=True) if found.facts.uncovered else found

    wide, narrow = Lane(case.home_device, FP64), Lane(case.home_device, FP32)
    if not (reason := case.no_fp64):
        truth = attempt(case, partial(run, wide))
        if isinstance(truth, LoopRun) and not truth.facts.narrow:
            return wide, truth, None
        reason = truth.reason if isinstance(truth, CannotRun) else f"it runs {truth.facts.narrow}"
    return narrow, run(narrow), reason


def _refuse_useless(case: Case, lane: Lane, truth: LoopRun) -> None:
    results = {key: summary for key, summary in truth.tensors.items() if is_judged(key)}
    if not any(step_key(key).part == Part.UPDATE for key in results):
        raise Refused(
            f"{case.name}: the loop took no optimiser step with gradients, so there is nothing to check. "
            "Call backward(), and then step() on a torch.optim.Optimizer, in this process."
        )
    with_nan = [
        key for key, s in results.items() if s.non_finite.nan and step_key(key).step not in truth.log.skipped_at
    ]
    if with_nan and "nan" not in case.allow:
        raise Refused(f"{case.name}: {with_nan[0]} holds NaN. Fix the loop or its data, or declare allow=['nan'].")
    if "zeros" not in case.allow and not any(s.norm for key, s in results.items() if step_key(key).part == Part.UPDATE):
        raise Refused(f"{case.name}: no optimiser step changed a weight. Fix the loop, or declare allow=['zeros'].")
    for pattern in case.widen:
        if not any(keys.matches(pattern, key) for key in results):
            raise CaseError(
                f"{case.name}: widen names {pattern!r}, which matches no tensor.{suggestion(pattern, results)}"
            )
    again = observe_loop(case, lane, truth.tensors, draws=truth.facts.drew).tensors
    scales: dict[Part, float] = defaultdict(float)
    for key, summary in results.items():
        scales[step_key(key).part] = max(scales[step_key(key).part], summary.norm)
    for key, summary in results.items():
        part = step_key(key).part
        scale = summary.norm if part == Part.YIELD else scales[part]
        if key not in again or gap(summary, again[key]).distance > _SAME_RUN[lane.precision] * scale:
            raise Refused(
                f"{case.name}: two runs give different values for {key}. Something is unseeded "
                "(np.random.default_rng(), the clock) or keeps state between runs, as a loader or a checkpoint does. "
                "Seed it, or build it afresh in loop()."
            )


def _with_first_calls(case: Case, lane: Lane, truth: LoopRun) -> Golden:
    """A golden with the truth and no lanes yet. It holds the ordinary golden of the loop's first calls too."""
    notes = _notes(truth)
    try:
        inner = measure(first_calls_case(case, lane, truth.log))
    except GoldenError:
        inner = None
    if inner is None or inner.truth != lane.precision:
        notes.append("the model's first calls cannot be repeated outside the loop, so a failure will name no module")
        inner = Golden(
            name=case.name,
            torch_version=str(torch.__version__),
            device=lane.device_type,
            options=case.stored_options,
            truth=lane.precision,
            tensors={},
            ties=truth.ties,
            draws=False,
            precisions=[],
            impossible={},
            bounds={},
            output_dtypes={},
        )
    return replace(
        inner,
        options=case.stored_options,
        rules=case.rules,
        tensors=inner.tensors | truth.tensors,
        draws=inner.draws or truth.facts.drew,
        precisions=[],
        impossible={},
        notes=notes,
        renames=[dict(case.renamed)] if case.renamed else [],
    )


def _notes(truth: LoopRun) -> list[str]:
    log = truth.log
    notes = [f"the yielded {kind} {name} cannot be opened, so it is not checked" for name, kind in log.opaque.items()]
    if log.strays:
        notes.append(
            f"the model does not hold {counted(len(log.strays), 'optimised weight')}, "
            "so those are not seeded and have no names. Build them in model() as part of one module"
        )
    if truth.facts.uncovered:
        names = ", ".join(sorted(truth.facts.uncovered))
        notes.append(f"{names}: not portable, so other devices and torch versions may differ")
    return notes


def _add_lane(case: Case, golden: Golden, lane: Lane, own: LoopRun) -> None:
    refuse_overflow(case, golden, lane, own)
    if lane.precision != FP64 and has_compiled():
        _refuse_miscompiled(case, golden, lane, own)
    column = lane.column.general
    of_first_calls: Mapping[Key, Gap] = golden.bounds.get(column, {})
    golden.bounds[column] = lane_bounds(case, golden, lane, own) | dict(of_first_calls)
    if lane.precision not in case.precisions:
        return
    if lane.half:
        _note_autocast(case, golden, lane, own)
    found = judgement(case, golden, lane, own)
    differences = found.setup + found.structure + [f.key for f in found.findings if not f.ok]
    if differences or count_steps(own.tensors) != count_steps(golden.tensors):
        detail = differences[0] if differences else "the number of steps"
        refuse_lane(case, lane, f"gives other tensors than {golden.truth} does ({detail})")
    if blind_from(golden, column) == 0:
        refuse_lane(case, lane, "is so noisy that zeros would pass for every gradient and update")
    golden.precisions.append(lane.precision)
    if own.remark:
        golden.notes.append(f"in {lane.precision}, {own.remark}")


def _refuse_miscompiled(case: Case, golden: Golden, lane: Lane, own: LoopRun) -> None:
    eager = attempt(case, partial(own_run, case, golden, lane, [Probe()]))
    if isinstance(eager, CannotRun):
        return
    results = filter(is_judged, own.tensors)
    if not all(key in eager.tensors and identical(own.tensors[key], eager.tensors[key]) for key in results):
        refuse_miscompiled(case, lane, loop_findings(golden, lane_bounds(case, golden, lane, eager), own.tensors))


def _note_autocast(case: Case, golden: Golden, lane: Lane, own: LoopRun) -> None:
    calls = own.log.autocast
    without = {module for (_, module), was_on in calls.items() if not was_on}
    golden.autocast[lane.precision] = sorted({module for _, module in calls} - without)
    if not any(calls.values()):
        remedy = ", or give torch.autocast the lane's dtype" if case.own_autocast or own.log.loop_has_autocast else ""
        refuse_lane(case, lane, f"never calls a module of the model under autocast in {lane.dtype}", remedy)
    advice = "the loop turns autocast on by itself: declare own_autocast=True, so that losing it fails a test"
    if own.log.loop_has_autocast and not case.own_autocast and advice not in golden.notes:
        golden.notes.append(advice)
