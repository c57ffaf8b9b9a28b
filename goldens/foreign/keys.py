"""Holds a port's tensors to the model's outputs, weights and inputs, where values alone would let them drop out."""

import re
from collections.abc import Iterator

import torch

from goldens.foreign.pairing import Pairing
from goldens.foreign.sites import Site, downstream, upstream
from goldens.foreign.survey import Pair, Survey
from goldens.foreign.trials import other_inputs
from goldens.spec.keys import Kind
from goldens.tolerance.constants import ONE_ROUNDING, SMALL

_OUTPUT_NAME = re.compile(
    r"((the|my|model|net|port|final|last)[\W_]*)*(out|outputs?|logits|results?|y|preds?|predictions?|final)"
    r"|last_hidden_states?",
    re.IGNORECASE,
)


def best_pair(survey: Survey, name: str, site: Site) -> Pair | None:
    """A tensor at a site, in its nearest layout. If no layout is clearly nearer, it is the simplest."""
    pairs = [Pair(name, site.name, layout) for layout in survey.layouts(name, site)]
    best = min(pairs, key=survey.distance, default=None)
    return best if best is None or survey.distance(best) < 0.9 * survey.distance(pairs[0]) else pairs[0]


def hold_named(pairing: Pairing) -> dict[str, Site]:
    """Pair each tensor that is named like a key with that key. Gives those whose shapes do not fit."""
    survey, misshapen = pairing.survey, {}
    by_key: dict[str, Site] = {key: site for site in survey.sites.values() for key in site.keys}
    outputs = survey.outputs
    if Kind.OUTPUT in pairing.left and outputs:  # It stands for whichever of several outputs it fits best.
        fits = [pair for site in outputs if (pair := best_pair(survey, Kind.OUTPUT.value, site))]
        by_key.setdefault(Kind.OUTPUT, survey.sites[min(fits, key=survey.distance).site] if fits else outputs[-1])
    for name in pairing.left:
        if (site := by_key.get(name)) is None:
            continue
        pair = best_pair(survey, name, site)
        if site.given and (pair is None or survey.distance(pair) > (pairing.close if site.floating else 0)):
            raise other_inputs(pairing.surveyor.case.name, name, name)
        if pair:
            pairing.hold(pair)
        else:
            misshapen[name] = site
            pairing.excluded.add(name)
    return misshapen


def hold_outputs(pairing: Pairing) -> dict[str, Site]:
    """Give each unpaired output a tensor that may be meant for it. Gives those whose shapes do not fit."""
    survey, outputs = pairing.survey, pairing.survey.outputs
    unvouched = set(pairing.open_sites())
    for site in (site for site in outputs if site.name not in pairing.claimed and not site.given):
        is_first = pairing.claimed.isdisjoint(output.name for output in outputs)
        if unchanged := _unchanged_until(pairing, site):
            pairing.hold(unchanged)
            continue
        names = [*pairing.left, *(_stopped_short(pairing, site) if is_first else ())]
        if not is_first:  # A later output may vouch for this one, as the logits do for a cache of keys.
            takes_strays = site in unvouched or survey.first_output in site.keys
            names = [n for n in names if (pairing.aside[n] == site.name if n in pairing.aside else takes_strays)]
        pairs = [pair for name in names if (pair := best_pair(survey, name, site))]
        if pairs:
            best = min(pairs, key=lambda pair: (not _OUTPUT_NAME.fullmatch(pair.name), survey.distance(pair)))
            if inner := pairing.pairs.get(best.name):
                matched = survey.sites[inner.site].describe()
                pairing.notes.append(
                    f"{best.name} was taken for the model's output, but it matches {matched}. "
                    "If it is an inner tensor, save the output as well."
                )
            pairing.hold(best)
    if not pairing.claimed.isdisjoint(site.name for site in outputs):
        return {}
    for name in reversed(pairing.left):
        for site in outputs:
            if _OUTPUT_NAME.fullmatch(name) or (name not in pairing.aside and _resembles(survey, name, site)):
                pairing.excluded.add(name)
                return {name: site}
    return {}


def _stopped_short(pairing: Pairing, output: Site) -> Iterator[str]:
    """A port that leaves out its last step gives an inner value as its output.

    Its name tells, or a twin does, or that only the last step lies after it. So does a late one that is all there is.
    """
    sites = pairing.survey.sites
    forward = [pair for pair in pairing.computed if pair.site in sites and not sites[pair.site].backward]
    yield from (pair.name for pair in forward if _OUTPUT_NAME.fullmatch(pair.name))
    if forward:
        last = max(forward, key=lambda pair: sites[pair.site].order).site
        twins = {pair.name for pair in forward if pair.site == last}
        yield from [name for name in pairing.survey.tensors if name in twins][1:][-1:]
        active = [site for site in sites.values() if site.active and site.operation and not site.backward]
        if len(forward) == 1 and 2 * sum(site.order <= sites[last].order for site in active) >= len(active):
            yield forward[0].name
        later, before = downstream({last}, sorted(sites.values(), key=lambda site: site.order)), upstream([output])
        if sites[last] in before and not any(site.boundary for site in before if site.name in later):
            yield [name for name in pairing.survey.tensors if name in twins][-1]


def _unchanged_until(pairing: Pairing, output: Site) -> Pair | None:
    """A paired tensor that is the output too, since the last operations change nothing, as adding zeros does."""
    survey, least = pairing.survey, torch.finfo(pairing.surveyor.dtype).eps * ONE_ROUNDING.distance
    before = {site.name for site in upstream([output], pairing.claimed) if not site.output}
    pairs = (best_pair(survey, pair.name, output) for pair in pairing.computed if pair.site in before)
    return next((pair for pair in pairs if pair and survey.distance(pair) <= least), None)


def _resembles(survey: Survey, name: str, site: Site) -> bool:
    """Whether a tensor may be this output with a wrong size along some axes."""
    shape = survey.tensors[name].shape
    if survey.tensors[name].numel() < SMALL or survey.tensors[name].is_floating_point() != site.floating:
        return False
    return any(len(shape) == len(own) and 2 * sum(size in own for size in shape) >= len(own) for own in site.shapes)
