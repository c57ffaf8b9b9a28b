"""One rank's part of a parallel run, reduced to summaries of whole tensors."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from goldens.base.errors import CaseError
from goldens.base.torch_private import base_of, forget_redistributions
from goldens.capture import weights
from goldens.capture.precision import true_fp64
from goldens.capture.run import Seen, backward, backward_roots, collect, forward
from goldens.capture.subject import Subject, eager_stance
from goldens.capture.user_code import user_code
from goldens.distributed.gathering import Gatherer, Shape
from goldens.distributed.splitting import BatchDim, split_batch
from goldens.distributed.world import World
from goldens.numerics.summary import Summary, added
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64
from goldens.workflows.observing import Observation, reduced, summarise_like

Tensors = dict[str, Tensor | None]

_sharded: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class Engine(Protocol):
    name: str
    shards: ClassVar[bool]
    batch_dim: BatchDim | None

    def wrap(self, step: nn.Module, model: nn.Module, mesh: Any) -> nn.Module: ...


class _Step(nn.Module):
    """What an engine wraps. It returns just the tensors that backward starts from, as engines look for those."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return run()


def observe_rank(subject: Subject, truth: Mapping[Key, Summary], engine: Engine, world: World) -> Observation:
    """Names come from the model inside the wrappers, so they carry no prefix."""
    given, share = reduced(subject.setup, truth), None
    if engine.batch_dim is not None:
        subject, share = split_batch(subject, engine.batch_dim, world.rank, world.size)
    gatherer = Gatherer(world, world.mesh(subject.lane.device_type), subject.lane.device, share)
    step = _wrapped(subject, engine, gatherer.mesh)
    outputs: Tensors = {}

    def run() -> dict[str, Tensor]:
        outputs.update(forward(subject)[0])
        roots = backward_roots(subject, outputs)
        # FSDP2 warns of a view among the outputs.
        return {name: root if base_of(root) is root else root.clone() for name, root in roots.items()}

    with ExitStack() as stack:
        widening = None
        if subject.lane.precision == FP64:
            stack.enter_context(eager_stance())
            widening = stack.enter_context(true_fp64())
        with (
            user_code(subject.case, f"the {engine.name} run"),
            torch.set_grad_enabled(subject.case.gradients != "none"),
        ):
            roots = step(run)
        shapes, seed = gatherer.shapes(roots), None if subject.case.loss else subject.case.seed
        upstream = [
            gatherer.upstream(name, root, _shape(truth, Key(Kind.OUTPUT, name)), shapes[name], seed)
            for name, root in roots.items()
        ]
        backward(subject, roots, upstream)
    del upstream
    seen = Seen(narrow=widening.narrow[0] if widening and widening.narrow else None)
    ties = subject.ties if subject.link else weights.ties_of(subject.module)
    return Observation(given | _summaries(subject, outputs, truth, gatherer), ties, seen)


def _wrapped(subject: Subject, engine: Engine, mesh: Any) -> nn.Module:
    case, model = subject.case, subject.module
    if model in _sharded:
        raise CaseError(f"{case.name}: model() returned a module that an earlier run sharded. Build it afresh.")
    if engine.shards:
        _sharded.add(model)
        forget_redistributions()
    with user_code(case, f"setting up {engine.name}"):
        try:
            return engine.wrap(_Step(model), model, mesh)
        except CaseError as error:
            raise CaseError(f"{case.name}: {error}") from None


def _shape(truth: Mapping[Key, Summary], key: Key) -> Shape:
    return truth[key].shape if key in truth else None


def _summaries(
    subject: Subject, outputs: Tensors, truth: Mapping[Key, Summary], gatherer: Gatherer
) -> dict[Key, Summary]:
    tensors = collect(replace(subject, link=None), outputs)
    summaries: dict[Key, Summary] = {}
    link, buffers = subject.link, {}

    def whole(key: Key, parts: list[Shape]) -> Tensor | None:
        if key.kind == Kind.INPUT_GRAD:
            return gatherer.input_gradient(subject.leaves[key.name], parts)
        gather = gatherer.output if key.kind == Kind.OUTPUT else gatherer.joined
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
