"""Finds the pairing of the weights under which a model agrees with its golden the furthest."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import starmap

from torch import Tensor

from goldens.judge.blame import owner
from goldens.judge.golden import Golden
from goldens.numerics.summary import Shape, gap
from goldens.numerics.tensors import holds_whole_numbers, is_plain
from goldens.run.subject import weights
from goldens.run.subject.builder import Subject, with_subject
from goldens.run.summaries import summarise_like
from goldens.run.user_code import CannotRun
from goldens.spec.case import Case
from goldens.spec.events import Crossing, Event, parse_trace
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, Lane
from goldens.spec.renames import parts_of
from goldens.upgrades.guesses import guesses_for
from goldens.upgrades.paired_run import PairedRun
from goldens.upgrades.pairs import Pair, Piece, as_recorded_weights
from goldens.upgrades.translation import Translation
from goldens.upgrades.units import groups_of, pattern_of

_MOST_TRIALS = 120
"""Each is one forward run."""
_MOST_PER_CHOICE = 40


@dataclass(frozen=True)
class Present:
    """The weights that the model has now."""

    shapes: dict[str, Shape]
    ties: list[list[str]]
    seeded: set[str]
    frozen: set[str]
    masks: set[str]
    """The inputs that hold only whole numbers."""

    @classmethod
    def of(cls, subject: Subject) -> "Present":
        given = {key.name: t for key, t in subject.setup.items() if key.kind == Kind.WEIGHT and t is not None}
        frozen = {name for name, weight in weights.parameters_of(subject.module).items() if not weight.requires_grad}
        inputs = {name: leaf.detach() for name, leaf in subject.leaves.items() if is_plain(leaf.detach())}
        masks = {name for name, tensor in inputs.items() if holds_whole_numbers(tensor)}
        return cls(
            {name: tuple(t.shape) for name, t in given.items()}, subject.ties, set(subject.seeded), frozen, masks
        )


@dataclass
class _Choice:
    """The guesses for one group of weights, which the like groups of other layers follow."""

    guesses: list[list[Pair]]
    chosen: int = 0
    is_exhausted: bool = False

    @property
    def weights(self) -> set[str]:
        return {pair.new.name for guess in self.guesses for pair in guess}


class PairingSearch:
    """After `best`, the attributes say what is known of the pairing that it gave."""

    def __init__(self, case: Case, golden: Golden, lane: Lane) -> None:
        self.case, self.golden, self.lane = case, golden, lane
        self.present = with_subject(case, Lane(lane.device, FP32), Present.of, lazy=True)
        self.recorded = {key.name: summary.shape or () for key, summary in golden.of_kind(Kind.WEIGHT).items()}
        self.certain = list(self._same_names())
        """The pairs that are no guess."""
        self._choices: list[_Choice] = []
        self._trials = 0

    @property
    def has_other_weights(self) -> bool:
        return not len(self.certain) == len(self.recorded) == len(self.present.shapes)

    def best(self) -> PairedRun | CannotRun:
        first = self._trial(self.certain)
        if isinstance(first, CannotRun) or not self.has_other_weights:
            return first
        olds = _by_first_use(self.recorded, filter(None, map(parse_trace, self.golden.of_kind(Kind.TRACE))))
        news = _by_first_use(self.present.shapes, first.flow.events)
        self._list_choices(olds, news)
        best = self._better(first, self._chosen_pairs, ties_win=True)
        if not best.has_all_right and (in_order := _in_order(olds, news)):  # A layer that was inserted shifts names.
            shifted = self._better(best, in_order)
            if shifted is not best and (shifted.has_all_right or (best := self._improved(best)).score < shifted.score):
                self.certain, self._choices = [pair for pair in in_order if pair.old == pair.new], []
                return shifted
        return self._improved(best)

    def untried(self, trial: PairedRun, suspects: Collection[str]) -> set[str]:
        """The suspects that another guess, which was never tried, might pair better."""
        open_choices = (choice for choice in self._choices if not choice.is_exhausted and len(choice.guesses) > 1)
        return {name for choice in open_choices for name in choice.weights if name in suspects}

    @property
    def _chosen_pairs(self) -> list[Pair]:
        return self.certain + [pair for choice in self._choices for pair in choice.guesses[choice.chosen]]

    def _same_names(self) -> Iterator[Pair]:
        olds = {alias: name for name in self.recorded for alias in _aliases(name, self.golden.ties)}
        taken = set()
        for new, shape in self.present.shapes.items():
            old = next((olds[alias] for alias in _aliases(new, self.present.ties) if alias in olds), None)
            if old is not None and old not in taken and self.recorded[old] == shape:
                taken.add(old)
                yield Pair(Piece(old), Piece(new))

    def _list_choices(self, olds: Mapping[str, Shape], news: Mapping[str, Shape]) -> None:
        shared = _modules_of(olds) & _modules_of(news)
        paired_olds, paired_news = {pair.old.name for pair in self.certain}, {pair.new.name for pair in self.certain}
        olds = {name: shape for name, shape in olds.items() if name not in paired_olds}
        news = {name: shape for name, shape in news.items() if name not in paired_news}
        kept = {key.name for key, summary in self.golden.of_kind(Kind.WEIGHT).items() if summary.values is not None}
        for is_kept in (True, False):
            was = {name: shape for name, shape in olds.items() if (name in kept) == is_kept}
            now = {name: shape for name, shape in news.items() if (name not in self.present.seeded) == is_kept}
            alike: dict[object, list[list[list[Pair]]]] = defaultdict(list)
            for group in groups_of(was, now, shared):
                pattern = tuple((pattern_of(unit.names[0]), unit.shape) for side in group for unit in side)
                alike[pattern].append(guesses_for(group))
            for layers in alike.values():
                guesses = [[pair for guess in each for pair in guess] for each in zip(*layers, strict=False)]
                if is_kept:
                    self.certain += with_subject(
                        self.case, Lane(self.lane.device, FP32), partial(self._proven, guesses), lazy=True
                    )
                else:
                    self._choices.append(_Choice(guesses))

    def _proven(self, guesses: list[list[Pair]], subject: Subject) -> list[Pair]:
        """The guess under which the weights that model() loaded have the recorded values."""
        tensors = {key.name: tensor for key, tensor in subject.setup.items() if key.kind == Kind.WEIGHT}
        truths, tolerances = self.golden.tensors, self.golden.fp32_tolerances(self.lane.device)

        def is_recorded(name: str, tensor: Tensor | None) -> bool:
            key = Key(Kind.WEIGHT, name)
            return gap(truths[key], summarise_like(key, tensor, truths)).distance <= tolerances[key].distance

        right = (
            guess for guess in guesses if all(starmap(is_recorded, as_recorded_weights(guess, self.recorded, tensors)))
        )
        return next(right, [])

    def _improved(self, best: PairedRun) -> PairedRun:
        """Try the other guesses for the weights behind the first wrong tensor, for as long as that moves it on."""
        while not best.has_all_right:
            behind = best.weights_behind(best.first_wrong(), unconfirmed_only=False)
            open_choices = [each for each in self._choices if not each.is_exhausted and each.weights & behind]
            if not open_choices or self._trials >= _MOST_TRIALS:
                break
            start, choice = best, open_choices[-1]
            for index in range(min(len(choice.guesses), _MOST_PER_CHOICE)):
                if index != choice.chosen and not best.has_all_right and self._trials < _MOST_TRIALS:
                    earlier, choice.chosen = choice.chosen, index
                    trial = self._better(best, self._chosen_pairs)
                    best, choice.chosen = trial, earlier if trial is best else index
            choice.is_exhausted = self._trials < _MOST_TRIALS
            for other in self._choices[self._choices.index(choice) + 1 :] if best is not start else ():
                other.is_exhausted = False  # Its guesses were tried on wrong values.
        return best

    def _better(self, best: PairedRun, pairs: list[Pair], ties_win: bool = False) -> PairedRun:
        trial = self._trial(pairs)
        wins = isinstance(trial, PairedRun) and (trial.score > best.score or (ties_win and trial.score == best.score))
        return trial if isinstance(trial, PairedRun) and wins else best

    def _trial(self, pairs: list[Pair]) -> PairedRun | CannotRun:
        self._trials += 1
        return PairedRun.of(self.case, Translation(self.golden, pairs, self.recorded, self.present.shapes), self.lane)


def _aliases(name: str, ties: Iterable[list[str]]) -> list[str]:
    return next((group for group in ties if name in group), [name])


def _modules_of(names: Iterable[str]) -> set[str]:
    return {".".join(parts[:size]) for parts in map(parts_of, names) for size in range(len(parts))}


def _by_first_use(shapes: Mapping[str, Shape], events: Iterable[Event]) -> dict[str, Shape]:
    """The weights in the order in which the modules that hold them first returned, and else as they were defined."""
    returned = dict.fromkeys(event.call.module for event in events if event.phase == Crossing.RETURNED)
    order = {module: rank for rank, module in enumerate(returned)}
    return {
        name: shapes[name]
        for name in sorted(shapes, key=lambda name: order.get(owner([name], order) or "", len(order)))
    }


def _in_order(olds: Mapping[str, Shape], news: Mapping[str, Shape]) -> list[Pair]:
    if list(olds.values()) != list(news.values()):
        return []
    return [Pair(Piece(old), Piece(new)) for old, new in zip(olds, news, strict=True)]
