"""Guesses which names a model has changed, and words a change of names as a short `renamed=`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from goldens.judge.golden import Golden
from goldens.numerics.summary import Summary
from goldens.spec.keys import Key, Kind
from goldens.spec.renames import new_name, parts_of


def likely_renames(golden: Golden, found: Mapping[Key, Summary], ties: list[list[str]]) -> list[dict[str, str]]:
    """The maps that would give a golden's weights the names in `found`, likeliest first."""
    before, after = (
        {key.name: summary.shape for key, summary in tensors.items() if key.kind == Kind.WEIGHT}
        for tensors in (golden.tensors, found)
    )
    if before == after or len(before) != len(after):
        return []
    guesses = []
    for pairs in _pairings(before, after):
        guess = shortest_renames(with_aliases(pairs, golden.ties, ties))
        if guess and guess not in guesses:
            guesses.append(guess)
    return guesses


def _pairings(before: Mapping[str, object], after: Mapping[str, object]) -> Iterator[dict[str, str]]:
    """Pair the weights of one shape in order: first only those whose names changed, and then all of them."""
    unchanged = {name for name, shape in before.items() if after.get(name) == shape}
    for fixed in (unchanged, set()):
        spare = defaultdict(list)
        for name in (name for name in after if name not in fixed):
            spare[after[name]].append(name)
        pairs = {name: name for name in fixed}
        for name in (name for name in before if name not in fixed and spare[before[name]]):
            alike = spare[before[name]]
            pairs[name] = next((new for new in alike if parts_of(new)[-1:] == parts_of(name)[-1:]), alike[0])
            alike.remove(pairs[name])
        if len(pairs) == len(before):
            yield {name: pairs[name] for name in before}


def with_aliases(pairs: Mapping[str, str], old_ties: list[list[str]], new_ties: list[list[str]]) -> dict[str, str]:
    olds, news = ({group[0]: group for group in ties} for ties in (old_ties, new_ties))
    expanded: dict[str, str] = {}
    for old, new in pairs.items():
        was, now = olds.get(old, [old]), news.get(new, [new])
        expanded |= {name: name for name in was if name in now}
        expanded |= zip((n for n in was if n not in now), (n for n in now if n not in was), strict=False)
    return expanded


def shortest_renames(pairs: Mapping[str, str]) -> dict[str, str]:
    """Few entries that give every old name its new one."""
    renames: dict[str, str] = {}
    for old, new in pairs.items():
        if new_name(renames, old) != new:
            right = [name for name in pairs if new_name(renames, name) == pairs[name]]
            best, most = {old: new}, 0
            for entry in _entries(parts_of(old), parts_of(new)):
                trial = renames | entry
                if all(new_name(trial, name) == pairs[name] for name in (old, *right)):
                    count = sum(new_name(trial, name) == wanted for name, wanted in pairs.items())
                    best, most = (entry, count) if count > most else (best, most)
            renames |= best
    return renames


def _entries(old: list[str], new: list[str]) -> Iterator[dict[str, str]]:
    """Each entry that turns one name into the other, shortest first, and each also with `*` for its indices."""
    for shared in range(min(len(old), len(new)), -1, -1):
        was, now = old[: len(old) - shared], new[: len(new) - shared]
        if old[len(was) :] == new[len(now) :]:
            yield {".".join(was): ".".join(now)}
            if list(filter(str.isdigit, was)) == list(filter(str.isdigit, now)):
                starred = [".".join("*" if part.isdigit() else part for part in name) for name in (was, now)]
                yield {starred[0]: starred[1]}
