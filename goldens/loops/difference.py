"""Where one golden of a training loop first differs from another."""

import math
from collections.abc import Mapping

from goldens.judge.golden import Golden, Tolerances
from goldens.loops.departure import clue_to, count_steps, first_departure, loop_findings
from goldens.numerics.summary import Summary
from goldens.spec.keys import Key, Kind
from goldens.spec.loop_keys import step_key


def loop_facts(old: Golden, new: Golden, tolerances: Tolerances) -> list[str]:
    """The first step and stage at which the new truth would fail the old golden. Models have no such facts."""
    if not (old.options.loop and new.options.loop):
        return []
    was, now = count_steps(old.tensors), count_steps(new.tensors)
    facts = [f"optimiser steps: {was} became {now}"] * (was != now)
    departure = first_departure(loop_findings(old, tolerances, new.tensors))
    if departure and (was == now or departure.step < min(was, now)):
        place = clue_to(departure, old, tolerances, new.tensors) or departure
        facts.append(
            f"the loop first differs at optimiser step {place.step} ({place.part.stage}): {place.failed[0].key}"
        )
    return facts


def in_shared_steps(old: Golden, new: Golden, tensors: Mapping[Key, Summary]) -> dict[Key, Summary]:
    """The tensors without those of the optimiser steps that only one golden has, which would be too many to list."""
    was, now = count_steps(old.tensors), count_steps(new.tensors)
    end = math.inf if was == now else min(was, now)
    return {key: summary for key, summary in tensors.items() if key.kind != Kind.STEP or step_key(key).step < end}
