"""Trials that place a tensor whose own values do not: the run follows it at one site after another."""

from collections.abc import Collection

from goldens.base.errors import GoldenError
from goldens.foreign import strays
from goldens.foreign.nearest import nearest
from goldens.foreign.pairing import Pairing
from goldens.foreign.sites import Site, downstream, upstream
from goldens.foreign.survey import Pair
from goldens.spec.keys import Kind

_MOST_GUESSES, _FIRST_GUESSES = 24, 4
_MOST_MOVES = 8
_GAIN = 0.9
"""A move must leave the next tensors with no more than this share of their distance."""


def complete(pairing: Pairing) -> None:
    """Pair all that can be paired."""
    moved: set[Pair] = set()
    searched: set[Pair] = set()
    while pairing.has_runs_left:
        pairing.follow()
        if pairing.take_close() or pairing.correct_layouts():
            continue
        sites = pairing.open_sites()
        passed = upstream((pairing.survey.sites[pair.site] for pair in pairing.loose), pairing.claimed)
        ahead = [site for site in sites if site not in passed]
        # The steps come in the order of what they cost, and the first that changes anything starts a new round.
        if not (
            _look_behind(pairing, sites, ahead, searched)
            or pairing.try_earliest(ahead, pairing.left)
            or (bool(passed) and pairing.try_earliest(sites, pairing.left))
            or pairing.try_vouched()
            or _place_a_stray(pairing, sites, pairing.left, _MOST_GUESSES)
            or _move_a_pair(pairing, moved)
        ):
            break
    pairing.follow()


def other_inputs(case: str, name: str, key: str) -> GoldenError:
    return GoldenError(
        f"{case}: the port's {name!r} shows that it ran on another {key} than the dump's. "
        "Run it on the inputs and weights that goldens.dump or `goldens dump` gives for this case."
    )


def _look_behind(pairing: Pairing, sites: list[Site], ahead: list[Site], searched: set[Pair]) -> bool:
    """A pair that differs may only be flooded by a stray in its segment. Look for one before going further."""
    new = [pair for pair in pairing.loose if pair not in searched]
    if not new or not pairing.left:
        return False
    count = _FIRST_GUESSES if len(searched) < _FIRST_GUESSES else 0  # A bug in every layer must not use up the runs.
    searched.update(new)
    behind = upstream((pairing.survey.sites[pair.site] for pair in new), pairing.claimed)
    placeable = {pair.name for pair in pairing.most_alike(ahead)}
    names = [name for name in pairing.left if name not in placeable]
    return _place_a_stray(pairing, [site for site in sites if site in behind], names, count)


def _place_a_stray(pairing: Pairing, sites: list[Site], names: list[str], count: int) -> bool:
    """Find the site of a tensor that is like none, by `count` guesses. False means that none was found."""
    survey = pairing.survey
    if not names or not (pairing.loose or any(site.output for site in sites)):
        return False
    claimed = pairing.claimed
    inputs = [s for s in survey.sites.values() if s.name not in claimed and any(k.kind == Kind.INPUT for k in s.keys)]
    guesses = [pair for pair in pairing.guesses([*inputs, *sites], names) if pair not in pairing.guessed]
    inner = [pair for pair in guesses if not survey.sites[pair.site].given and pair not in pairing.tested]
    if explained := strays.proven(survey, inner[: 4 * _MOST_GUESSES], pairing.close):
        _release_after(pairing, {pair.site for pair in explained})
        pairing.follow()
        return pairing.try_pairs(explained)
    finite = (pair for pair in guesses[:count] if survey.tensors[pair.name].isfinite().any())
    return any(_explains_later_tensors(pairing, pair) for pair in finite if pairing.has_runs_left)


def _explains_later_tensors(pairing: Pairing, guess: Pair) -> bool:
    """Follow one guess, and keep it if a later tensor that was far off is then close."""
    pairing.guessed.add(guess)
    loose = _loose_after(pairing, {guess.site})
    kept = [pair for pair in pairing.computed if pair not in loose]
    followed = pairing.surveyor.attempt([*kept, guess])
    if followed is None or guess.site not in followed.sites:
        return False
    others = [name for name in (*pairing.left, *(pair.name for pair in loose)) if name != guess.name]
    later, stops = downstream({guess.site}, followed.sites.values()), {guess.site, *(pair.site for pair in kept)}
    for pair in nearest(followed, others, pairing.close).values():
        # An activation function agrees wherever its argument is put, so the witness must read something else too.
        read = [site for site in upstream([followed.sites[pair.site]], stops) if site.given or site.name in stops]
        if pair.site in later and len(read) > 1 and pairing.survey.distance(pair) > 2 * followed.distance(pair):
            if followed.sites[guess.site].given:
                raise other_inputs(pairing.surveyor.case.name, guess.name, followed.sites[guess.site].describe())
            _release_after(pairing, {guess.site})
            pairing.accept(guess)
            return True
    return False


def _move_a_pair(pairing: Pairing, moved: set[Pair]) -> bool:
    """Two wrong tensors in a row may mean that the first is a few operations from its site. Look for a better one."""
    survey, claimed = pairing.survey, pairing.claimed
    for pair in sorted(pairing.loose, key=lambda pair: survey.sites[pair.site].order):
        if pair in moved or pair.name in pairing.held or not (after := _loose_after(pairing, {pair.site})):
            continue
        moved.add(pair)
        near = upstream([survey.sites[each.site] for each in (pair, *after)], claimed)
        sites = [site for site in pairing.open_sites() if site in near]
        places: dict[str, Pair] = {}
        for guess in strays.guesses(survey, [pair.name], sites, pairing.computed):
            places.setdefault(guess.site, guess)
        others = [each for each in pairing.computed if each != pair]
        best, least = None, _GAIN * sum(map(survey.distance, after))
        for guess in list(places.values())[:_MOST_MOVES]:
            followed = pairing.surveyor.attempt([*others, guess]) if pairing.has_runs_left else None
            if followed and (distance := sum(map(followed.distance, after))) < least:
                best, least = guess, distance
        if best:
            pairing.accept(best)
            moved.clear()  # Its neighbours may now have a better site too.
            moved.add(best)
            return True
    return False


def _loose_after(pairing: Pairing, sites: Collection[str]) -> list[Pair]:
    """The pairs that differ, and whose segments hold one of these sites."""
    later = downstream(sites, pairing.survey.sites.values(), pairing.claimed)
    return [pair for pair in pairing.loose if pair.site in later]


def _release_after(pairing: Pairing, sites: Collection[str]) -> None:
    """Unpair the tensors that were paired while a mistake at these sites flooded them."""
    later = downstream(sites, pairing.survey.sites.values())
    for pair in pairing.loose:
        if pair.site in later and pair.name not in pairing.held:
            del pairing.pairs[pair.name]
    pairing.forget_tries()
    pairing.tested -= {pair for pair in pairing.tested if pair.site in later and pair.name not in pairing.pairs}
