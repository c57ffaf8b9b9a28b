"""Decides whether numbers that differ show a change of the model, or only that its weights were paired wrongly."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from goldens.base.wording import some_of
from goldens.diagnosis.value_log import ValueLog
from goldens.judge.blame import owner
from goldens.judge.new_names import module_names
from goldens.numerics.fingerprint import are_known
from goldens.run.executors.eager import ForwardOnly
from goldens.run.runner import Runner
from goldens.run.user_code import CannotRun
from goldens.spec.events import parse_trace
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64
from goldens.spec.operations import Value
from goldens.upgrades.paired_run import PairedRun
from goldens.upgrades.search import PairingSearch


def doubt_about(search: PairingSearch, trial: PairedRun) -> str | None:
    """Why the first wrong tensor of a trial may be the pairing's doing. None if the values agree up to it."""
    pairs, first_wrong = trial.translation.pairs, trial.first_wrong()
    suspects = trial.weights_behind(first_wrong, unconfirmed_only=True)
    if unpaired := sorted(suspects - {pair.new.name for pair in pairs}):
        return f"the results differ after {some_of(unpaired, 2)}, which no recorded weight could be paired with"
    if lost := _lost_before(search, trial):
        return f"the results differ, and no present weight could be paired with {some_of(lost, 2)}"
    regrouped = Counter(pair.new.name for pair in pairs if pair not in search.certain and not pair.is_rename)
    guessed = search.untried(trial, suspects) | _without_known_products(search, trial, regrouped, suspects)
    if guessed:
        return f"the results differ after {some_of(sorted(guessed), 2)}, whose pairing the values do not confirm"
    return None


def _lost_before(search: PairingSearch, trial: PairedRun) -> list[str]:
    """The recorded weights with no counterpart that may have been used by the time that the values part."""
    golden, paired = search.golden, {pair.old.name for pair in trial.translation.pairs}
    wrong = (trial.traces[layer.event] for layer in trial.layers if not layer.finding.ok)
    traces = list(golden.of_kind(Kind.TRACE))
    end = traces.index(first) + 1 if (first := next(wrong, None)) else len(traces)
    called, earlier = module_names(golden), {event.call.module for event in map(parse_trace, traces[:end]) if event}

    def was_used(name: str) -> bool:
        gradient = golden.tensors.get(Key(Kind.GRAD, name))
        is_idle = gradient is not None and gradient.shape is None and search.golden.blueprint is not None
        return (owner([name], called) in earlier or not traces) and not (
            is_idle and name.rpartition(".")[0] not in called
        )

    return [name for name in search.recorded if name not in paired and was_used(name)]


def _without_known_products(
    search: PairingSearch, trial: PairedRun, pieces: Mapping[str, int], suspects: Collection[str]
) -> set[str]:
    """The regrouped suspects that do not give a recorded value for each of their pieces, by its fingerprint."""
    names = {name for name in pieces if name in suspects}
    log, case = ValueLog(finds_places=False), trial.translation.applied_to(search.case)
    if not names or not len(search.golden.fingerprints) or search.lane.precision != FP64:
        return names
    if isinstance(Runner.of(case, search.golden, ForwardOnly()).attempt(search.lane, log), CannotRun):
        return names
    known = are_known(np.array([value.fingerprint for value in log.values]), search.golden.fingerprints)
    made_from: dict[Value, set[str]] = defaultdict(set)
    products: dict[str, set[float]] = {name: set() for name in names}
    for value, is_known in zip(log.values, known, strict=True):
        # A weight is followed through its own views, its first product, and that product's views.
        sources = (made_from[old] for old in value.sources if value.is_view or not old.active)
        made_from[value] = (names & {value.name.removeprefix(f"{Kind.WEIGHT} ")}).union(*sources)
        for name in made_from[value] if is_known and value.active else ():
            products[name].add(value.fingerprint)
    return {name for name in names if len(products[name]) < pieces[name]}
