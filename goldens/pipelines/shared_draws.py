"""Tells what a generator that a stream's workers share decides, by reading the stream again with another seed in it."""

import enum
from collections import Counter

from torch.utils.data import DataLoader

from goldens.pipelines.steering import Steered, Steering, read_steered

_PATIENCE = 256
"""A generator that has not drawn after this many samples counts as unused."""
_NEARLY_ALL = 0.9
_ABOVE_CHANCE = 8


class Effect(enum.Enum):
    HARMLESS = enum.auto()
    """It only orders the samples, or it draws before they are dealt out to the workers."""
    SAME_NOISE = enum.auto()
    UNKNOWN = enum.auto()


def effect_of(name: str, loader: DataLoader, limit: int) -> Effect:
    """What the generator `name` does to the first `limit` samples of each worker, while the others are frozen."""
    as_written, count = Steering(spared=name), loader.num_workers
    before, ended = read_steered(loader, as_written, limit, count, _is_unused)
    if sum(worker.spared_drew for worker in before) < 2:
        return Effect.UNKNOWN
    after, _ = read_steered(loader, Steering(spared=name, diverts_spared=True), limit, count)
    # The first samples are not frozen.
    pairs = [list(zip(a.rows()[1:], b.rows()[1:], strict=False)) for a, b in zip(before, after, strict=True)]
    changed = [new for worker in pairs for old, new in worker if old != new]
    if not changed:
        return Effect.UNKNOWN
    known = Counter(row for worker in before for row in worker.rows())
    if _were_moved(changed, known, ended, count) or _were_repacked(before, after):
        return Effect.HARMLESS
    (lone,), _ = read_steered(loader, as_written, limit * count, 1)
    unsharded = set(lone.rows())
    if all(old in unsharded for worker in pairs for old, new in worker[: limit // 2] if old != new):
        return Effect.HARMLESS
    # If the lone worker lacks even the samples that the generator left alone, they hold other randomness.
    untouched = [old in unsharded for old, new in pairs[0] if old == new]
    return Effect.SAME_NOISE if 2 * sum(untouched) > len(untouched) else Effect.UNKNOWN


def _is_unused(workers: list[Steered]) -> bool:
    return len(workers[0].samples) >= _PATIENCE and not any(worker.spared_drew for worker in workers)


def _were_moved(changed: list[bytes], known: Counter[bytes], ended: bool, unfrozen: int) -> bool:
    """Whether the samples that another seed put in some places are those that stood elsewhere before."""
    moved = [row for row in changed if row in known]
    if ended:
        return bool(moved) and len(changed) - len(moved) <= unfrozen
    # Of a large buffer's samples, few are seen in both readings. Chance would also repeat samples within one.
    repeated = sum(count > 1 for count in known.values())
    return len(moved) >= _NEARLY_ALL * len(changed) or len(set(moved)) > _ABOVE_CHANCE * repeated


def _were_repacked(before: list[Steered], after: list[Steered]) -> bool:
    """Whether much of the text has only moved to other samples, as when shuffled documents are joined and cut."""
    was, now = (
        Counter(each for worker in run for found in worker.phrases for each in found) for run in (before, after)
    )
    places = [pair for a, b in zip(before, after, strict=True) for pair in zip(a.phrases, b.phrases, strict=False)]
    arrived = [each for old, new in places for each in new - old if now[each] == 1]
    return 3 * sum(was[each] == 1 for each in arrived) > len(arrived)
