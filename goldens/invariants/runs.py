"""Forward runs of one case on other inputs."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from goldens.base.devices import as_fp64, has_fp64
from goldens.base.errors import CaseError
from goldens.numerics.masks import MASKED
from goldens.numerics.tensors import is_plain
from goldens.run.executors.eager import Executor, ForwardOnly, KeepingOutputs
from goldens.run.first_look import FirstLook
from goldens.run.runner import Observation, Runner
from goldens.run.state.environment import isolated
from goldens.run.subject.builder import with_subject
from goldens.run.subject.functions import parameter_names
from goldens.run.subject.inputs import Inputs
from goldens.run.subject.user_objects import build_inputs
from goldens.run.trees import tensors_of
from goldens.run.user_code import CannotRun
from goldens.spec.case import Case
from goldens.spec.keys import Key
from goldens.spec.lanes import FP32, FP64, Lane, require_device

_CACHES = ("past_key_values", "cache")


@dataclass(frozen=True)
class Change:
    """Other inputs, and which part of a tensor must be the same under them."""

    description: str
    """Completes "when ..."."""
    inputs: Inputs
    aligned: Callable[[Tensor, Tensor, Tensor | None], Iterator[tuple[Tensor, Tensor]]]
    """Given a tensor before the change, after it, and in the `gauge` run, yields its protected part before and after.

    It yields each reading of a tensor whose axes are in doubt, and nothing for one that has no such part.
    """
    gauge: Inputs | None = None
    """Inputs of another size along the axis that matters, which show where each tensor has that axis."""
    resizes: bool = False
    outputs: Collection[Key] | None = None
    """The outputs that it is about. With None, all are."""


@dataclass
class Runs:
    """A case in one lane."""

    case: Case
    lane: Lane
    draws: bool = False

    def __post_init__(self) -> None:
        self._outputs: dict[int, tuple[Inputs, dict[Key, Tensor] | CannotRun]] = {}

    @classmethod
    def widest(cls, case: Case, device: str) -> "Runs":
        """In fp64 if the model runs in it on this device, and otherwise in fp32."""
        refuse_loop(case)
        require_device(device)
        run = Runner(replace(case, budget=0), executor=ForwardOnly())
        found = run.attempt_exactly(Lane(device, FP64)) if has_fp64(device) else None
        if isinstance(found, Observation):
            return cls(case, Lane(device, FP64), found.facts.drew)
        return cls(case, Lane(device, FP32), run(Lane(device, FP32), FirstLook()).facts.drew)

    @cached_property
    def inputs(self) -> Inputs:
        with isolated("cpu"):
            return build_inputs(self.case, Lane("cpu", FP32))[0]

    @cached_property
    def named_inputs(self) -> dict[str, str]:
        """The key of each input tensor, by the name that the model's signature gives it."""
        names = []
        if isinstance(self.inputs, tuple):
            names = with_subject(self.case, self.lane, lambda subject: parameter_names(subject.call), lazy=True)
        positions = {str(index): name for index, name in enumerate(names)}
        return {positions.get(path, path): path for path in tensors_of(self.inputs)}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Each input tensor, by the same name."""
        by_key = tensors_of(self.inputs)
        return {name: by_key[key] for name, key in self.named_inputs.items()}

    def outputs(self, inputs: Inputs, keep: bool = True) -> dict[Key, Tensor] | CannotRun:
        """The outputs on these inputs, apart from caches. With `keep`, a later call needs no run."""
        if id(inputs) in self._outputs:
            return self._outputs[id(inputs)][1]
        executor = KeepingOutputs()
        if isinstance(found := self.runner(inputs, executor).attempt(self.lane), CannotRun):
            outputs: dict[Key, Tensor] | CannotRun = found
        else:
            outputs = {k: t for k, t in executor.kept.items() if t is not None and is_plain(t) and not _is_cache(k)}
        if keep:
            self._outputs[id(inputs)] = inputs, outputs
        return outputs

    @property
    def given_outputs(self) -> dict[Key, Tensor]:
        """The outputs on the case's own inputs."""
        outputs = self.outputs(self.inputs)
        if isinstance(outputs, CannotRun):
            raise outputs.error
        return outputs

    def runner(self, inputs: Inputs, executor: Executor) -> Runner:
        return Runner(replace(self.case, inputs=lambda: inputs), {}, self.draws, executor)


def refuse_loop(case: Case) -> None:
    if case.loop:
        raise CaseError(f"{case.name}: invariants are about a model. List them on a GoldenCase of that model.")


def _is_cache(key: Key) -> bool:
    return any(word in key.name for word in _CACHES)


def movement(pairs: Iterable[tuple[Tensor, Tensor]]) -> float | None:
    """How far a protected part has moved, relative to its norm, in its most favourable reading. None if it has none."""
    sizes = []
    for before, after in pairs:
        if before.shape == after.shape and before.numel():
            before, after = (as_fp64(tensor).nan_to_num(MASKED).clamp(-MASKED, MASKED) for tensor in (before, after))
            scale = before.where(before.abs() < MASKED, 0).norm().clamp(min=torch.finfo(torch.float64).tiny)
            sizes.append(float((after - before).norm() / scale))
    return min(sizes, default=None)
