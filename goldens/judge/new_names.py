"""Gives a golden new names for its modules and weights."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from goldens.base.wording import module_label
from goldens.judge.golden import Golden
from goldens.spec.blueprint import Blueprint
from goldens.spec.events import Crossing, parse_trace
from goldens.spec.keys import Key, Kind
from goldens.spec.renames import Renames, new_name, parts_of
from goldens.tolerance.segments import RecordedSegments

K = TypeVar("K")
T = TypeVar("T")
_NAMED_BY_WEIGHT = (Kind.WEIGHT, Kind.GRAD, Kind.BUFFER)
_WEIGHT_KEY = re.compile(rf"({'|'.join(_NAMED_BY_WEIGHT)}) (.+)", re.DOTALL)
_SEGMENT = re.compile(rf"(.*?)( (?:{'|'.join(Crossing)})(?: .*)?)", re.DOTALL)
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
