"""Pairs a port's tensors with the sites of the fp64 run, by value.

Tensors that are close to a site are paired at once. Of the others, the earliest are tried at the sites that they are
most like: the run follows them, and the later tensors tell whether that was right. So an early bug floods nothing.
"""

from collections import Counter
from collections.abc import Collection, Iterable

import torch

from goldens.foreign import strays
from goldens.foreign.evidence import Evidence, evidence_on, is_half_done, stands
from goldens.foreign.nearest import nearest, shortlists, unlikeness
from goldens.foreign.sites import Site, downstream, upstream
from goldens.foreign.survey import Pair, Survey, Surveyor
from goldens.tolerance.constants import PORT_CLOSE, SMALL

_RELATED = 0.5
"""Two tensors with this correlation are not alike by chance."""
_TRIES = 3
"""How many sites a tensor may be tried at, and how many tensors at a site."""
_MOST_PROOFS = 6
_CAREFUL_RUNS, _MOST_RUNS = 40, 120
"""After the first number of runs, all that are left are tried at once. After the second, they are listed."""


class Pairing:
    """`pairs` holds the pairs so far, by the tensor's name, and `survey` is a run that followed them."""

    def __init__(self, surveyor: Surveyor, survey: Survey) -> None:
        self.surveyor, self.survey = surveyor, survey
        self.close = PORT_CLOSE[surveyor.dtype.itemsize] * torch.finfo(surveyor.dtype).eps
        self.pairs: dict[str, Pair] = {}
        self.held: set[str] = set()
        """The tensors that keep their sites whatever the evidence."""
        self.tested: set[Pair] = set()
        self.guessed: set[Pair] = set()
        self.aside: dict[str, str] = {}
        """The tensors that later ones have shown to be no counterpart, each with the site that it was nearest to."""
        self.excluded: set[str] = set()
        """The tensors that are wrong by their shape alone."""
        self.notes: list[str] = []
        self.tries: Counter[str] = Counter()
        self._refusals: Counter[str] = Counter()
        self._half_done: set[str] = set()
        """The tensors that one site explains but for a scale. A mere likeness to another counts for nothing."""
        self._followed: list[Pair] = []

    @property
    def left(self) -> list[str]:
        return [name for name in self.survey.tensors if name not in self.pairs and name not in self.excluded]

    @property
    def computed(self) -> list[Pair]:
        """The pairs, without those of the weights and inputs that the port saved."""
        sites = self.survey.sites
        return [pair for pair in self.pairs.values() if pair.site not in sites or not sites[pair.site].given]

    @property
    def claimed(self) -> set[str]:
        return {pair.site for pair in self.pairs.values()}

    @property
    def loose(self) -> list[Pair]:
        """The pairs that are not close."""
        return [p for p in self.computed if p.site in self.survey.sites and self.survey.distance(p) > self.close]

    @property
    def has_runs_left(self) -> bool:
        return self.surveyor.runs < _MOST_RUNS

    def accept(self, pair: Pair) -> None:
        self.pairs[pair.name] = pair
        self.tested.add(pair)
        self.aside.pop(pair.name, None)

    def hold(self, pair: Pair) -> None:
        self.accept(pair)
        self.held.add(pair.name)

    def take_close(self) -> bool:
        """Pair the tensors that are close to a site. False means that there was none."""
        found = nearest(self.survey, self.left, self.close).values()
        # A site's nearest tensor comes first, since the run follows that one.
        self.pairs |= {pair.name: pair for pair in sorted(found, key=self.survey.distance)}
        return bool(found)

    def correct_layouts(self) -> bool:
        """Give a pair that was made while it was flooded the layout in which it is close, if it has one by now."""
        better = []
        for pair in self.loose:
            layouts = self.survey.layouts(pair.name, self.survey.sites[pair.site])
            others = (Pair(pair.name, pair.site, layout) for layout in layouts)
            better += [other for other in others if self.survey.distance(other) <= self.close][:1]
        self.pairs |= {pair.name: pair for pair in better}
        return bool(better)

    def forget_tries(self) -> None:
        """What was tried while a stray flooded the run says nothing once that has its site."""
        self.tries.clear()
        self._refusals.clear()

    def follow(self) -> None:
        """Bring `survey` up to date."""
        if self.computed != self._followed:
            self._followed = self.computed
            self.survey = self.surveyor(self._followed)

    def try_earliest(self, sites: list[Site], names: Collection[str]) -> bool:
        """Try the tensors that are like one of these sites, and that no other such tensor floods."""
        suspects = [pair for pair in self.most_alike(sites) if pair.name in names]
        if self.surveyor.runs <= _CAREFUL_RUNS:
            flooded = downstream({pair.site for pair in suspects}, self.survey.sites.values(), self.claimed)
            suspects = [pair for pair in suspects if pair.site not in flooded]
            suspects = [self._where_proven(pair, sites) for pair in suspects[:_MOST_PROOFS]] + suspects[_MOST_PROOFS:]
        return self.try_pairs(suspects)

    def _where_proven(self, pair: Pair, sites: list[Site]) -> Pair:
        """A tensor is most like an earlier value if a mistake undoes a step. A named mistake is the better sign."""
        near = downstream({pair.site}, self.survey.sites.values(), self.claimed)
        others = strays.guesses(self.survey, [pair.name], [site for site in sites if site.name in near], self.computed)
        pairs = [pair, *(other for other in others[: 2 * _MOST_PROOFS] if other not in self.tested)]
        return next(iter(strays.proven(self.survey, pairs, self.close)), pair)

    def try_vouched(self) -> bool:
        """Try what is left at every site. A small bug leaves the next tensor close, so its site is not an open one."""
        return self.try_earliest(self._unclaimed(), {name for name in self.left if not self.tries[name]})

    def drop_idle(self, wrong: Collection[str]) -> bool:
        """Unpair those of the wrong tensors that the port did not go on with. False means that there was none."""
        suspects = [p for name in wrong if (p := self.pairs[name]) not in self.tested and name not in self.held]
        self.tested.update(suspects)
        others = [pair for pair in self.computed if pair not in suspects]
        right = {pair.site for pair in others if pair.name not in wrong}
        idle = [pair for pair in suspects if pair.site in right]
        if rest := [pair for pair in suspects if pair.site not in right and pair.site in self.survey.sites]:
            ignored, stops = self.surveyor(others), {pair.site for pair in others}
            for pair in rest:
                evidence = evidence_on(pair, self.computed, self.survey, ignored, stops, self.close)
                if not self.survey.sites[pair.site].output and not stands(
                    pair, evidence, self.survey, False, self.close
                ):
                    idle.append(pair)
        for pair in idle:
            self.aside[pair.name] = self.pairs.pop(pair.name).site
        self.follow()
        return bool(idle)

    def open_sites(self) -> list[Site]:
        """The unpaired sites that no close tensor vouches for, by lying at the end of their segment."""
        agreeing = [self.survey.sites[pair.site] for pair in self.computed if self.survey.distance(pair) <= self.close]
        vouched = upstream((site for site in agreeing if not site.backward), self.claimed)
        # A norm agrees whatever the scale of its argument, which may still reach a wrong tensor by another way.
        vouched -= upstream((self.survey.sites[pair.site] for pair in self.loose), self.claimed)
        unclaimed = self._unclaimed()
        vouched -= upstream((site for site in unclaimed if site.output and site not in vouched), self.claimed)
        return [site for site in unclaimed if site not in vouched]

    def _unclaimed(self) -> list[Site]:
        claimed, live = self.claimed, self.survey.live
        sites = (site for site in self.survey.sites.values() if site in live and site.values is not None)
        return [s for s in sites if s.name not in claimed and not s.given and (s.boundary or not s.backward)]

    def most_alike(self, sites: Iterable[Site], survey: Survey | None = None) -> list[Pair]:
        """Each unpaired tensor with the site that it is most like, if they are related."""
        survey = survey or self.survey
        names = [name for name in self.left if self.tries[name] < _TRIES and survey.tensors[name].numel() >= SMALL]
        found, sites = [], (site for site in sites if self._refusals[site.name] < _TRIES)
        for name, candidates in shortlists(survey, names, sites, unlikeness).items():
            fresh = [each for each in candidates if each.pair not in self.tested and each.score < 1.05]
            fresh.sort(key=lambda each: each.score * (1 if survey.sites[each.pair.site].boundary else 1.1))
            for pair in (self._in_usual_layout(each.pair, survey) for each in fresh[:2]):
                overlap, floating = survey.overlap(pair), survey.tensors[name].is_floating_point()
                by_chance = 4 / survey.tensors[name].numel() ** 0.5
                is_related = overlap and overlap.correlation > min(max(_RELATED, by_chance), 0.95)
                if name in self._half_done:
                    is_related = is_half_done(pair, survey, self.close)
                if is_related and pair not in self.tested and floating == survey.sites[pair.site].floating:
                    found.append(pair)
                    break
        return found

    def _in_usual_layout(self, pair: Pair, survey: Survey) -> Pair:
        """The pair in the layout that the port's other tensors have, unless its own is clearly more like the site."""
        layouts = survey.layouts(pair.name, survey.sites[pair.site])
        habits = Counter(other.layout for other in self.pairs.values())
        usual = Pair(pair.name, pair.site, max(layouts, key=habits.__getitem__))
        if usual == pair or not habits[usual.layout]:
            return pair
        own, other = (survey.overlap(each) for each in (pair, usual))
        return pair if own and other and 1 - own.correlation < (1 - other.correlation) / 2 else usual

    def try_pairs(self, suspects: list[Pair]) -> bool:
        """Follow these pairs, and keep those that the later tensors bear out. False means that there were none."""
        if not suspects:
            return False
        suspects = sorted(suspects, key=self.survey.distance)
        best = {pair.site: self.survey.distance(pair) for pair in reversed(suspects)}
        suspects = [pair for pair in suspects if self.survey.distance(pair) <= 1.001 * best[pair.site]]
        self.tested.update(suspects)
        self.tries.update(pair.name for pair in suspects)
        tried = [*self.computed, *suspects]
        followed = self.surveyor.attempt(tried)
        if followed is None:
            return True
        others = [name for name in self.left if name not in {pair.name for pair in suspects}]
        unclaimed = [followed.sites[site.name] for site in self._unclaimed() if site.name in followed.sites]
        alike = [pair for pair in self.most_alike(unclaimed, followed) if pair.name in others]
        witnesses = [*self.computed, *nearest(followed, others, self.close).values(), *alike]
        output_agrees = any(
            self.survey.distance(pair) <= self.close and self.survey.sites[pair.site].output for pair in self.computed
        )
        for pair in (pair for pair in suspects if pair.site in followed.sites):
            evidence = evidence_on(pair, witnesses, followed, self.survey, self.claimed, self.close)
            if stands(pair, evidence, followed, output_agrees, self.close):
                self.accept(pair)
            elif evidence is not Evidence.NONE:
                self.aside.setdefault(pair.name, pair.site)
                self._refusals[pair.site] += 1
                if is_half_done(pair, followed, self.close):
                    self._half_done.add(pair.name)
        if self.computed == tried:
            self.survey, self._followed = followed, tried
        return True

    def guesses(self, sites: list[Site], names: list[str]) -> list[Pair]:
        names = [name for name in names if self.survey.tensors[name].numel() > 1]
        return strays.guesses(self.survey, names, sites, self.computed)
