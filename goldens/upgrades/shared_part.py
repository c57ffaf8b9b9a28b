"""Cuts a golden down to what the present model has too."""

import math
from dataclasses import replace

from goldens.decoding.keys import is_scores
from goldens.judge.golden import Golden
from goldens.judge.new_names import with_new_names
from goldens.numerics.summary import Gap
from goldens.spec import keys
from goldens.spec.events import Crossing, parse_trace
from goldens.spec.keys import Key, Kind
from goldens.spec.renames import new_name
from goldens.upgrades.paired_run import PairedRun
from goldens.upgrades.translation import Translation


def shared_part(trial: PairedRun, translation: Translation, with_gradients: bool) -> Golden:
    """The golden of the tensors that `translation` gives. Its traces and segments have the present modules' names."""
    golden = trial.golden
    unchanged = translation.unchanged
    outputs = {key.name for key in trial.output_pairs}

    def is_shared(key: Key) -> bool:
        if key.kind in (Kind.OUTPUT, Kind.NO_GRAD):
            return key.name in outputs or is_scores(key)
        return (
            key.kind == Kind.INPUT or key in translation.wanted or (key.kind == Kind.WEIGHT and key.name in unchanged)
        )

    sources = {key: key for key in golden.tensors if is_shared(key)}
    sources |= {event.key: key for event, key in trial.traces.items()}
    if with_gradients and not translation.main_only:
        sources |= _backward_traces(trial)
    tensors = {key: golden.tensors[source] for key, source in sources.items()}
    if translation.main_only:
        tensors |= {key: golden.tensors[Key(Kind.MAIN_GRAD, key)] for key in sources if key.kind in keys.GRADIENTS}
    return replace(
        golden,
        tensors=tensors,
        # The main output's gradients are a part of the whole ones, and round no more than those.
        tolerances={
            column: {key: _tolerance(known[source], key, translation) for key, source in sources.items()}
            for column, known in golden.tolerances.items()
        },
        options=golden.options if with_gradients else replace(golden.options, gradients="none"),
        output_dtypes={},
        ties=[],
        segments=with_new_names(golden, {}, translation.renames).segments,
    )


def _tolerance(whole: Gap, key: Key, translation: Translation) -> Gap:
    """A small sketch estimates a distance only to within a factor of two."""
    return Gap(2 * whole.distance, math.inf) if translation.main_only and key.kind in keys.GRADIENTS else whole


def _backward_traces(trial: PairedRun) -> dict[Key, Key]:
    """The gradient of a tensor that is held to the same call's trace is held to that trace's gradient."""
    phases = {Crossing.ENTERED: Crossing.GRAD_RETURNED, Crossing.RETURNED: Crossing.GRAD_ENTERED}
    found: dict[Key, Key] = {}
    for event, key in trial.traces.items():
        old = parse_trace(key)
        if (
            old
            and old.phase == event.phase
            and new_name(trial.translation.renames, old.call.module) == event.call.module
        ):
            was, now = (replace(each, phase=phases[event.phase]).key for each in (old, event))
            found |= {now: was} if was in trial.golden.tensors else {}
    return found
