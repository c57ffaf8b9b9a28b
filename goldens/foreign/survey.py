"""Runs a case in fp64, following a port's tensors at the sites that they are paired with."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from goldens.base.errors import CaseError
from goldens.foreign.follower import Follower
from goldens.foreign.given import with_original
from goldens.foreign.layouts import Layout, layouts_between
from goldens.foreign.noise import Noise
from goldens.foreign.overlap import Overlap
from goldens.foreign.padding import Padding, padding_of
from goldens.foreign.sites import Site, upstream
from goldens.half.probes import in_fp64
from goldens.run.execution import execute
from goldens.run.executors.eager import EAGER, ForwardOnly
from goldens.run.subject.builder import Subject
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.case import Case
from goldens.spec.keys import Key


@dataclass(frozen=True)
class Pair:
    """A port's tensor, by its name, and the site that it stands for."""

    name: str
    site: str
    layout: Layout


@dataclass
class Survey:
    """The sites of one fp64 run, beside the port's tensors."""

    tensors: Mapping[str, Tensor]
    sites: dict[str, Site]
    padding: Padding | None
    narrow: str | None
    """An operation that could not run in fp64, if there was one."""
    chose: bool = False
    """Whether the run ranked or rounded floating values."""
    first_output: Key | None = None
    _distances: dict[Pair, float] = field(default_factory=dict)

    @property
    def outputs(self) -> list[Site]:
        return [site for site in self.sites.values() if site.output]

    @cached_property
    def live(self) -> set[Site]:
        """The sites that the run's results depend on, and those results."""
        results = {site for site in self.sites.values() if site.keys and not site.given}
        return results | upstream(results)

    def layouts(self, name: str, site: Site) -> tuple[Layout, ...]:
        if site.values is None:
            return ()
        return layouts_between(tuple(self.tensors[name].shape), frozenset(site.shapes))

    def real(self, site: Site) -> Tensor | None:
        """Which of a site's elements are not padding, if it has any."""
        has_positions = self.padding and not site.given and not (site.backward and site.keys)
        return self.padding.real_in(site.shapes) if self.padding and has_positions else None

    def overlap(self, pair: Pair, own: Tensor | None = None) -> Overlap | None:
        """The port's tensor over its site's values, or over `own`. None means that this run has no such site."""
        site, theirs = self.sites.get(pair.site), self.tensors[pair.name]
        if site is None or site.values is None or site.values.numel() != theirs.numel():
            return None
        own = site.values if own is None else own
        return Overlap.of(own, pair.layout.applied(theirs, own.shape), self.real(site))

    def distance(self, pair: Pair) -> float:
        if pair not in self._distances:
            overlap = self.overlap(pair)
            self._distances[pair] = overlap.distance if overlap else float("inf")
        return self._distances[pair]


@dataclass
class Surveyor:
    """Makes the fp64 runs of one comparison."""

    case: Case
    dtype: torch.dtype
    tensors: Mapping[str, Tensor]
    backward: bool = False
    """Whether the runs have a backward pass."""
    runs: int = 0
    _known: Survey | None = None
    """The first run's sites, without their values."""

    def __call__(self, pairs: Iterable[Pair] = (), noise: Noise | None = None, only_paired: bool = False) -> Survey:
        """Make one run. Of several tensors at one site, it follows the first."""
        first = {pair.site: pair for pair in reversed(list(pairs))}
        sizes: Collection[int] = () if only_paired else {tensor.numel() for tensor in self.tensors.values()}
        kept_as = torch.promote_types(self.dtype, torch.float32)
        follower = Follower({site: partial(self._replacement, p) for site, p in first.items()}, sizes, kept_as, noise)

        def run(subject: Subject) -> Survey:
            wide = in_fp64(subject, noise.rounding if noise else None)
            capture = execute(wide, EAGER if self.backward else ForwardOnly(), [follower], draws=False)
            if capture.facts.drew:
                raise CaseError(
                    f"{self.case.name} draws random numbers, which a port cannot repeat. "
                    "Compare it with train=False, or make the noise one of its inputs."
                )
            for key, tensor in capture.tensors.items():
                follower.label(key, tensor)
            first_output = next((key for key, tensor in capture.tensors.items() if tensor is not None), None)
            facts = capture.facts
            return Survey(self.tensors, follower.sites, padding_of(subject), facts.narrow, facts.chose, first_output)

        self.runs += 1
        survey = with_original(self.case, self.dtype, run)
        self._remember(survey)
        return survey

    def attempt(self, pairs: Iterable[Pair], noise: Noise | None = None, only_paired: bool = False) -> Survey | None:
        """As a call, but gives None if the model raises, as it may on values that are not its own."""
        survey = attempt(self.case, lambda: self(pairs, noise, only_paired))
        return None if isinstance(survey, CannotRun) else survey

    def _remember(self, survey: Survey) -> None:
        """A site's shapes and keys are known only once a run has ended, and the next run needs them on its way."""
        self._known = self._known or Survey(self.tensors, {}, survey.padding, None)
        for name, site in survey.sites.items():
            self._known.sites[name] = Site(
                name, site.order, site.shape, site.floating, backward=site.backward, shapes=site.shapes, keys=site.keys
            )

    def _replacement(self, pair: Pair, own: Tensor) -> Tensor:
        theirs = self.tensors[pair.name]
        if self._known is None or theirs.numel() != own.numel():  # Other values took the run another way.
            return own
        real = self._known.real(self._known.sites[pair.site])
        real = real if real is not None and real.numel() == own.numel() else None
        return Overlap.of(own, pair.layout.applied(theirs, own.shape), real).to_go_on_with(own)
