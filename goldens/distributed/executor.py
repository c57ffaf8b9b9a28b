"""One rank's part of a parallel run, reduced to summaries of whole tensors."""

import abc
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from goldens.base.errors import CaseError
from goldens.base.torch_private import base_of, forget_redistributions
from goldens.distributed.batch_split import BatchDim, split_batch
from goldens.distributed.gatherer import Gatherer, ShapeOrNone
from goldens.distributed.world import World
from goldens.numerics.summary import Summary, added
from goldens.run.execution import execute
from goldens.run.executors.eager import EAGER, Executor, Forward
from goldens.run.runner import Observation
from goldens.run.subject import weights
from goldens.run.subject.builder import Subject
from goldens.run.summaries import reduced, summarise_like
from goldens.run.user_code import user_code
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind

_sharded: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class Engine(abc.ABC):
    """What a rank needs to know of a way of parallelising."""

    name: str
    shards: ClassVar[bool] = True
    """Whether it changes the model in place."""
    reads_own_shards: ClassVar[bool] = False
    """Whether `wrap` copies this rank's part of each weight, so that a large model's weights need never be whole."""
    batch_dim: BatchDim | None = None
    """None where every rank takes the whole batch."""

    @abc.abstractmethod
    def wrap(self, step: nn.Module, model: nn.Module, mesh: Any) -> nn.Module:
        """The module to call in place of `step`, whose only child is `model`."""

    def wrap_for_loop(self, model: nn.Module, mesh: Any) -> nn.Module:
        """The module to hand to a training loop in place of `model`."""
        return self.wrap(model, model, mesh)


class _Step(nn.Module):
    """What an engine wraps. It returns just the tensors that backward starts from, as engines look for those."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return run()


class OnRank(Executor):
    """Runs this rank's part of a parallel run. Its results are the rank's own, not yet gathered."""

    def __init__(
        self, engine: Engine, world: World, truth: Mapping[Key, Summary], weights: Mapping[str, float]
    ) -> None:
        self.name, self.engine, self.world, self.truth = engine.name, engine, world, truth
        self._weights = weights

    def prepared(self, subject: Subject) -> Subject:
        share, world = None, self.world
        if self.engine.batch_dim is not None:
            subject, share = split_batch(subject, self.engine.batch_dim, world.rank, world.size)
        self.gatherer = Gatherer(world, world.mesh(subject.lane.device_type), subject.lane.device, share, self._weights)
        self._step = _wrapped(subject, self.engine, self.gatherer.mesh)
        return subject

    def forward(self, subject: Subject) -> Forward:
        outputs: dict[str, Tensor | None] = {}

        def run() -> dict[str, Tensor]:
            forward = EAGER.forward(subject)
            outputs.update(forward.outputs)
            # FSDP2 warns of a view among the outputs.
            return {name: root if base_of(root) is root else root.clone() for name, root in forward.roots.items()}

        with user_code(subject.case, f"the {self.name} run"), torch.set_grad_enabled(subject.case.gradients != "none"):
            return Forward(outputs, self._step(run))

    def upstream(self, subject: Subject, roots: Mapping[str, Tensor]) -> list[Tensor]:
        shapes, seed = self.gatherer.shapes(roots), None if subject.case.loss else subject.case.seed
        return [
            self.gatherer.upstream(name, root, _shape(self.truth, Key(Kind.OUTPUT, name)), shapes[name], seed)
            for name, root in roots.items()
        ]

    def results(self, subject: Subject, outputs: Mapping[str, Tensor | None]) -> dict[Key, Tensor | None]:
        del self._step  # The engine's wrapper holds buffers of its own.
        return super().results(replace(subject, link=None), outputs)

    def observe(self, subject: Subject) -> Observation:
        """Run the subject, and summarise whole tensors. Names come from the model inside the engine's wrappers."""
        given = reduced(subject.setup, self.truth)
        capture = execute(subject, self, draws=False)
        ties = subject.ties if subject.link else weights.ties_of(subject.module)
        return Observation(given | _summaries(subject, capture.tensors, self.truth, self.gatherer), ties, capture.facts)


def _wrapped(subject: Subject, engine: Engine, mesh: Any) -> nn.Module:
    case, model = subject.case, subject.module
    if model in _sharded:
        raise CaseError(f"{case.name}: model() returned a module that an earlier run sharded. Build it afresh.")
    if engine.shards:
        _sharded.add(model)
    with setting_up(case, engine):
        return engine.wrap(_Step(model), model, mesh)


@contextmanager
def setting_up(case: Case, engine: Engine) -> Iterator[None]:
    """Surrounds an engine's wrapping of a model, for a pass or for a loop."""
    forget_redistributions()
    with user_code(case, f"setting up {engine.name}"):
        try:
            yield
        except CaseError as error:
            raise CaseError(f"{case.name}: {error}") from None


def _shape(truth: Mapping[Key, Summary], key: Key) -> ShapeOrNone:
    return truth[key].shape if key in truth else None


def _summaries(
    subject: Subject, tensors: Mapping[Key, Tensor | None], truth: Mapping[Key, Summary], gatherer: Gatherer
) -> dict[Key, Summary]:
    summaries: dict[Key, Summary] = {}
    link, buffers = subject.link, {}

    def whole(key: Key, parts: list[ShapeOrNone]) -> Tensor | None:
        if key.kind == Kind.INPUT_GRAD:
            return gatherer.input_gradient(subject.leaves[key.name], parts)
        gather = partial(gatherer.output, key.name) if key.kind == Kind.OUTPUT else gatherer.joined
        return gather(tensors.get(key), _shape(truth, key), parts)

    def add(kind: Kind, named: Mapping[str, Tensor | None]) -> None:
        for name, tensor in named.items():
            key = Key(kind, name)
            summaries[key] = added(summaries.get(key), summarise_like(key, tensor, truth))

    # A gathered tensor has no name here, so it is freed before the next is made.
    for key, parts in gatherer.shapes(tensors).items():
        kind, name = key.kind, key.name
        if link and kind == Kind.GRAD:  # Several of the model's weights may come from one of the reference's.
            add(kind, link.gradients({name: whole(key, parts)}))
        elif link and kind == Kind.BUFFER:  # Every rank has these whole already.
            buffers[name] = tensors[key]
        else:
            add(kind, {name: whole(key, parts)})
    if link and subject.case.train:
        add(Kind.BUFFER, link.buffers({name: buffer for name, buffer in buffers.items() if buffer is not None}))
    return summaries
