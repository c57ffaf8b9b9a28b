"""Golden cases for a dataset, a loader or a task."""

from collections.abc import Callable
from functools import cached_property, partial
from types import MethodType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from goldens.base.errors import CaseError, Refused
from goldens.base.torch_private import without_modes
from goldens.harness.cases.golden_case import GoldenCase
from goldens.numerics.summary import WHOLE, summarise
from goldens.pipelines.batches import task_batches
from goldens.pipelines.reading import first_samples
from goldens.pipelines.reinforcement import ReinforcementLearningTask
from goldens.pipelines.task import State, total_loss
from goldens.run.randomness.portable import portable_randomness
from goldens.run.state.environment import isolated
from goldens.run.subject.builder import Subject, with_subject
from goldens.run.trees import flatten
from goldens.spec.case import Case
from goldens.spec.lanes import FP32, Lane
from goldens.verbs.record import RECORDING

Hooks = dict[str, Callable[..., Any]]


class _NoModel:
    """Builds the model of a case whose golden is data: a function that does nothing."""

    no_fp64 = "data is read in its own dtypes"

    def __call__(self) -> Callable[..., Any]:
        return lambda samples: samples


class DatasetCase(GoldenCase, dtypes=[torch.float32], devices=["cpu"], gradients="none"):
    """A case whose golden is the first samples of a dataset, or the first batches of a loader.

    Define `dataset()`, which returns a map-style dataset, any iterable or a `DataLoader`. To record only a part of each
    sample, define `outputs(sample, inputs)` too. The data keeps its own dtypes, and there is one lane, `cpu fp32`.
    Random draws are seeded and portable, in worker processes too.

    Args:
        samples: How many samples or batches to record; 3 by default. It is a class keyword, like the options of
            `GoldenCase`.

    Raises:
        GoldenError: `samples` is not a positive integer, or the class defines `model()`, `inputs()`, `reference()` or
            `loss()`, which would do nothing.

    Example:
        >>> class Batches(DatasetCase, samples=5):
        ...     def dataset(self):
        ...         return get_dataloader(seq_len=16, bsz=4)
    """

    dataset: Callable[[], Any]

    _golden_base = True
    _golden_needs = ("dataset",)
    _sample_count: ClassVar[int] = 3

    def __init_subclass__(cls, samples: int | None = None, **options: Any) -> None:
        _reject_methods(cls, "dataset()", "model", "inputs", "reference", "loss")
        if samples is not None:
            if type(samples) is not int or samples < 1:
                raise CaseError(f"{cls.__name__}: samples={samples!r} is not valid. It must be an integer above 0.")
            cls._sample_count = samples
        super().__init_subclass__(**options)

    def _golden_hooks(self) -> Hooks:
        # As outputs, the samples get tolerances and a table of errors. No module makes them, so none is blamed.
        return {"model": _NoModel(), "inputs": self._request, "outputs": self._chosen}

    @cached_property
    def _samples(self) -> list[Any]:
        kept = partial(self._recorded_part, inputs={"samples": torch.tensor(self._sample_count)})
        samples = _repeatable(self, lambda: first_samples(self.dataset(), self._sample_count), kept)
        if not samples:
            raise CaseError(f"{type(self).__name__}: dataset() is empty, so there is nothing to record or check.")
        return samples

    def _request(self) -> dict[str, torch.Tensor]:
        _ = self._samples  # Read here, where random draws are seeded and portable.
        return {"samples": torch.tensor(self._sample_count)}

    def _chosen(self, _: Any, inputs: Any) -> dict[str, Any]:
        return self._recorded_part(self._samples, inputs)

    def _recorded_part(self, samples: list[Any], inputs: Any) -> dict[str, Any]:
        choose = getattr(self, "outputs", lambda sample, inputs: sample)
        return {f"sample{index}": choose(sample, inputs) for index, sample in enumerate(samples)}


class TaskCase(GoldenCase, train=True, gradients="parameters"):
    """A case whose golden is a task's first training step: the batch, the output, the loss terms and the gradients.

    Define `task()`, which returns a supervised or reinforcement-learning task, and `model()`. To record only a part of
    the model's output, define `outputs(output, batch)` too. The class keywords are those of `GoldenCase`, with the
    defaults `train=True` and `gradients="parameters"`.

    Raises:
        GoldenError: The class defines `inputs()` or `loss()`, which would do nothing.

    Example:
        >>> class Training(TaskCase):
        ...     def task(self):
        ...         return Regression()  # See SupervisedLearningTask.
        ...     def model(self):
        ...         return nn.Linear(8, 1)
    """

    task: Callable[[], Any]
    model: Callable[[], nn.Module]

    _golden_base = True
    _golden_needs = ("task", "model")

    def __init_subclass__(cls, **options: Any) -> None:
        _reject_methods(cls, "task()", "inputs", "loss")
        super().__init_subclass__(**options)

    def _golden_hooks(self) -> Hooks:
        hooks = super()._golden_hooks()
        for name in hooks.keys() & {"model", "reference"}:
            hooks[name] = partial(self._step, hooks[name])
        if choose := hooks.get("outputs"):
            hooks["outputs"] = lambda step, inputs: step | {"model": choose(step["model"], inputs["batch"])}
        return hooks | {"inputs": lambda: {"batch": self._batch}, "loss": lambda step, _: total_loss(step["terms"])}

    def _step(self, build: Callable[[], nn.Module]) -> Callable[..., Any]:
        model = build()
        if not isinstance(model, nn.Module):
            raise CaseError(f"{type(self).__name__}: a task's model must be a module, not a {type(model).__name__}.")
        task = self.task()

        def step(model: nn.Module, batch: Any) -> dict[str, Any]:
            state = State.init_state()
            output = task.run_model(model, batch, state)
            return {"model": output, "terms": task.compute_loss(model, batch, state, output)}

        # A module around the model would change the weights' names, so the step is a method of the model.
        return MethodType(step, model)

    @cached_property
    def _batch(self) -> Any:
        def read() -> list[Any]:
            task = self.task()
            return self._acted(task) if isinstance(task, ReinforcementLearningTask) else task_batches(task, None, 1)

        batches = _repeatable(self, read, list)
        if not batches:
            raise CaseError(f"{type(self).__name__}: the training data is empty, or drop_last dropped its only batch.")
        return batches[0]

    def _acted(self, task: ReinforcementLearningTask) -> list[Any]:
        """Collect a batch with the fp32 policy. If each lane's own policy acted, each would get another batch."""

        def collect(policy: Subject) -> list[Any]:
            with portable_randomness():
                return task_batches(task, policy.module, 1)

        options = {name: value for name, value in self._golden_options.items() if name in ("weights", "seed", "train")}
        policy = Case(type(self).__name__, getattr(self, "reference", self.model), tuple, **options)
        with without_modes():
            return with_subject(policy, Lane("cpu", FP32), collect)


def _repeatable(case: GoldenCase, read: Callable[[], list[Any]], kept: Callable[[list[Any]], Any]) -> list[Any]:
    """Read a case's data. Recording reads it twice from one random state, and refuses it if the `kept` parts differ."""
    if not RECORDING.get():
        return read()
    with isolated("cpu"):
        first = read()
    second = read()
    with isolated("cpu"):
        was = flatten(kept(first))[0]
    with isolated("cpu"):
        now = flatten(kept(second))[0]
    with without_modes():
        differing = [name for name in was | now if not _is_close(was.get(name), now.get(name))]
    if differing:
        raise Refused(
            f"{type(case).__name__}: two readings of its data give different values for {differing[0]}. Something is "
            "unseeded (np.random.default_rng(), the clock) or keeps state. Seed it, or build it afresh."
        )
    return second


def _is_close(first: Tensor | None, second: Tensor | None) -> bool:
    was, now = summarise(first, WHOLE), summarise(second, WHOLE)
    is_alike = (was.shape, was.dtype) == (now.shape, now.dtype)
    if not is_alike or was.values is None or now.values is None:
        return is_alike
    agree = np.allclose if first is not None and first.is_floating_point() else np.array_equal
    return agree(was.values, now.values, equal_nan=True)


def _reject_methods(cls: type, source: str, *names: str) -> None:
    for name in names:
        if hasattr(cls, name):
            raise CaseError(f"{cls.__name__}: {name}() would do nothing, since {source} takes its place. Remove it.")
