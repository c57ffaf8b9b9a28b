"""Gives a golden new names for its modules and weights, and guesses which names a model has changed."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from goldens.base.wording import module_label
from goldens.judge.golden import Golden
from goldens.numerics.summary import Summary
from goldens.spec.blueprint import Blueprint
from goldens.spec.events import Phase, parse_trace
from goldens.spec.keys import Key, Kind
from goldens.spec.renames import Renames, new_name, parts_of
from goldens.tolerance.segments import RecordedSegments

K = TypeVar("K")
T = TypeVar("T")
_NAMED_BY_WEIGHT = (Kind.WEIGHT, Kind.GRAD, Kind.BUFFER)
_WEIGHT_KEY = re.compile(rf"({'|'.join(_NAMED_BY_WEIGHT)}) (.+)", re.DOTALL)
_SEGMENT = re.compile(rf"(.*?)( (?:{'|'.join(Phase)})(?: .*)?)", re.DOTALL)
_SEGMENT_IN_WORDS = re.compile(r"(the .*? (?:of|into) )(?:the top module|(?:module )?(.*?))( \(.*\))?", re.DOTALL)


def weight_names(golden: Golden) -> set[str]:
    """The names of a golden's weights and buffers, with every name of a tied one."""
    names = {key.name for key in golden.of_kind(*_NAMED_BY_WEIGHT)}
    return names.union(*golden.ties, golden.blueprint.buffers if golden.blueprint else ())


def module_names(golden: Golden) -> set[str]:
    """The names of the modules that a golden has traces of."""
    return {event.call.module for key in golden.of_kind(Kind.TRACE) if (event := parse_trace(key))}


def renamed_like(golden: Golden, renames: Renames, weights: Collection[str], modules: Collection[str]) -> Golden:
    """The golden after a rename, given the present names.

    With a reference, the weights are the reference's and the modules are the model's. Only one may have changed.
    """

    def if_it_fits(before: Collection[str], now: Collection[str]) -> Renames:
        fits = sum(new_name(renames, name) in now for name in before) >= sum(name in now for name in before)
        return renames if fits or not golden.options.reference else {}

    return with_new_names(golden, if_it_fits(weight_names(golden), weights), if_it_fits(module_names(golden), modules))


def with_new_names(golden: Golden, of_weights: Renames, of_modules: Renames) -> Golden:
    ties = [sorted(new_name(of_weights, name) for name in group) for group in golden.ties]
    # A tied weight goes by the first of its names, and a rename may put another first.
    firsts = {old[0]: new[0] for old, new in zip(golden.ties, ties, strict=True)}

    def weight(name: str) -> str:
        return firsts[name] if name in firsts else new_name(of_weights, name)

    def text(name: str) -> str:
        match = _WEIGHT_KEY.fullmatch(name)
        return f"{match[1]} {weight(match[2])}" if match else name

    def key(old: Key) -> Key:
        if old.kind == Kind.TRACE and (event := parse_trace(old)):
            return replace(event, call=replace(event.call, module=new_name(of_modules, event.call.module))).key
        if old.kind == Kind.MAIN_GRAD:
            return Key(old.kind, text(old.name))
        return Key(old.kind, weight(old.name)) if old.kind in _NAMED_BY_WEIGHT else old

    def segment(name: str) -> str:
        match = _SEGMENT.fullmatch(name)
        return new_name(of_modules, match[1]) + match[2] if match else text(name)

    def segment_in_words(words: str) -> str:
        match = _SEGMENT_IN_WORDS.fullmatch(words)
        if not match:
            return text(words)
        return f"{match[1]}{module_label(new_name(of_modules, match[2] or ''))}{match[3] or ''}"

    plan = golden.blueprint
    return replace(
        golden.with_keys(key),
        options=replace(golden.options, widen=_with_keys(text, golden.options.widen)),
        rules=replace(golden.rules, seed_names=_seed_names(golden, of_weights, firsts)),
        ties=sorted(ties),
        autocast={each: [new_name(of_modules, name) for name in names] for each, names in golden.autocast.items()},
        segments={
            column: RecordedSegments(
                _with_keys(segment, segments.errors),
                _with_keys(segment, segments.own),
                _with_keys(segment_in_words, segments.noisy),
                segments.unavailable,
            )
            for column, segments in golden.segments.items()
        },
        blueprint=plan and Blueprint(_with_keys(weight, plan.buffers), _with_keys(weight, plan.padding)),
    )


def _with_keys(convert: Callable[[K], K], table: Mapping[K, T]) -> dict[K, T]:
    return {convert(key): value for key, value in table.items()}


def _seed_names(golden: Golden, renames: Renames, firsts: Mapping[str, str]) -> dict[str, str]:
    """A short map from the new names to those that were seeded. It lists modules, so it also serves their buffers."""
    old_seeds = golden.rules.seed_names
    paths = map(parts_of, weight_names(golden) | module_names(golden) | {old for old in renames if "*" not in old})
    olds = {".".join(path[:depth]) for path in paths for depth in range(len(path) + 1)} | old_seeds.keys()
    # Where two old names meet, as a wrapper's and its child's do, the one that moved counts.
    ordered = sorted(olds, key=lambda old: (new_name(renames, old) != old, old))
    wanted = {new_name(renames, old): new_name(old_seeds, old) for old in ordered}
    wanted |= {new: new_name(old_seeds, old) for old, new in firsts.items()}
    seeds: dict[str, str] = {}
    for name in sorted(wanted, key=lambda name: (len(parts_of(name)), name)):
        if new_name(seeds, name) != wanted[name]:
            seeds[name] = wanted[name]
    return seeds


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
