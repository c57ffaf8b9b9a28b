"""What a task is: its settings, its data, and how a batch becomes a loss."""

import abc
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, IterableDataset

from goldens.pipelines.faults import require_integers
from goldens.pipelines.shuffling import ShuffledIndices

Phase = Literal["train", "valid", "test"]
Loss = torch.Tensor | Mapping[str, torch.Tensor]

DEFAULT_WORKERS = 2


@dataclass
class State:
    """How far training has come. A task's `run_model` and `compute_loss` receive it.

    Attributes:
        num_epochs: Finished passes over the training data.
        num_steps: Finished training batches.
        num_samples: The samples in those batches.
        num_valid_steps: Finished validation batches.
        num_test_steps: Finished test batches.
        phase: "train", "valid" or "test".

    Example:
        >>> state = State.init_state()
        >>> state.num_steps, state.training
        (0, True)
    """

    num_epochs: int = 0
    num_steps: int = 0
    num_samples: int = 0
    num_valid_steps: int = 0
    num_test_steps: int = 0
    phase: Phase = "train"

    @classmethod
    def init_state(cls) -> "State":
        """Return the state before any training, with every counter at zero."""
        return cls()

    @property
    def training(self) -> bool:
        """Whether `phase` is "train"."""
        return self.phase == "train"


@dataclass(slots=True)
class DataLoaderConfig:
    """How a task batches one phase's data.

    Args:
        batch_size: Samples in a batch. If it is None, `test_task` sets its `default_batch_size` for training, and 1
            for the other phases.
        num_workers: Background processes. None means 2.
        shuffle: Whether to shuffle a map-style dataset. None means only for training.
        drop_last: Whether to drop an incomplete last batch.

    Example:
        >>> config = TaskConfig(train_dl=DataLoaderConfig(batch_size=16, num_workers=0))
    """

    batch_size: int | None = None
    num_workers: int | None = None
    shuffle: bool | None = None
    drop_last: bool = False


@dataclass(slots=True)
class EnvironmentConfig:
    """How a reinforcement-learning task collects its data.

    Args:
        num_workers: Environments, each in a process of its own. None means 2. With 0, one runs in this process.
        total_samples: Steps to take, over all environments.
        clip_size: Consecutive steps in one training sample.
        clip_stride: Steps from the start of one clip to the start of the next.

    Example:
        >>> config = TaskConfig(environment=EnvironmentConfig(total_samples=96, clip_size=4))
    """

    num_workers: int | None = None
    total_samples: int = 64
    clip_size: int = 1
    clip_stride: int = 1


@dataclass(slots=True)
class TaskConfig:
    """A task's settings, which it keeps as `task.config`.

    Args:
        train_dl: How to batch the training data.
        valid_dl: How to batch the validation data.
        test_dl: How to batch the test data.
        environment: How a reinforcement-learning task collects.
        seed: Chooses the batches' order, which is the same on every machine, and seeds collection.

    Example:
        >>> config = TaskConfig(seed=1)
        >>> config.train_dl.batch_size = 16
    """

    train_dl: DataLoaderConfig = field(default_factory=DataLoaderConfig)
    valid_dl: DataLoaderConfig = field(default_factory=DataLoaderConfig)
    test_dl: DataLoaderConfig = field(default_factory=DataLoaderConfig)
    environment: EnvironmentConfig = field(default_factory=EnvironmentConfig)
    seed: int = 0


def fill_unset(config: TaskConfig, train_batch_size: int) -> None:
    for loader, batch_size in ((config.train_dl, train_batch_size), (config.valid_dl, 1), (config.test_dl, 1)):
        if loader.batch_size is None:
            loader.batch_size = batch_size
        if loader.num_workers is None:
            loader.num_workers = DEFAULT_WORKERS
    if config.environment.num_workers is None:
        config.environment.num_workers = DEFAULT_WORKERS


def total_loss(loss: Loss) -> torch.Tensor:
    """Return the scalar to differentiate: the mean of a tensor, or the sum of the means in a dict."""
    terms = loss.values() if isinstance(loss, Mapping) else [loss]
    return functools.reduce(torch.add, [(term if term.is_floating_point() else term.float()).mean() for term in terms])


class Task(abc.ABC):
    """The part common to both kinds of task."""

    def __init__(self, config: TaskConfig | None = None) -> None:
        if config is not None:
            self.config = config

    @functools.cached_property
    def config(self) -> TaskConfig:
        # Made on demand, so a subclass need not call this __init__.
        return TaskConfig()

    @abc.abstractmethod
    def run_model(self, model: Any, batch: Any, state: State) -> Any:
        """Return the model's output for one batch. Every task defines this.

        Args:
            model: The model under test.
            batch: One batch of the loader, on the model's device.
            state: How far training has come.
        """

    @abc.abstractmethod
    def compute_loss(self, model: Any, batch: Any, state: State, output: Any) -> Loss:
        """Return the loss, as a tensor or a dict of named tensors. Every task defines this.

        The sum of each tensor's mean is what gets differentiated.

        Args:
            model: The model under test.
            batch: The batch that `run_model` received.
            state: How far training has come.
            output: What `run_model` returned.
        """

    def get_dataloader(self, dataset: Any, phase: Phase) -> DataLoader:
        """Return a loader that batches `dataset` as the config says, in the same order on every machine.

        Args:
            dataset: A map-style or iterable dataset. A `DataLoader` is returned as it is.
            phase: "train", "valid" or "test".

        Raises:
            ValueError: `phase` is unknown, or its batch size is unset or below 1.
        """
        if phase not in ("train", "valid", "test"):
            raise ValueError(f'phase must be "train", "valid" or "test", not {phase!r}.')
        if isinstance(dataset, DataLoader):
            return dataset
        settings: DataLoaderConfig = getattr(self.config, f"{phase}_dl")
        require_integers(1, **{f"config.{phase}_dl.batch_size": settings.batch_size})
        shuffle = phase == "train" if settings.shuffle is None else settings.shuffle
        shuffle = shuffle and not isinstance(dataset, IterableDataset)
        return DataLoader(
            dataset,
            settings.batch_size,
            sampler=ShuffledIndices(len(dataset), self.config.seed) if shuffle else None,
            num_workers=DEFAULT_WORKERS if settings.num_workers is None else settings.num_workers,
            collate_fn=getattr(self, "collate_fn", None),
            drop_last=settings.drop_last,
            pin_memory=torch.cuda.is_available(),
            generator=torch.Generator().manual_seed(self.config.seed),
        )


class SupervisedLearningTask(Task):
    """A task whose batches come from a dataset.

    Define `get_dataset`, `run_model` and `compute_loss`. Define `collate_fn(samples)` too, to batch in your own way.

    Args:
        config: The task's settings. The default is `TaskConfig()`.

    Example:
        >>> class Regression(SupervisedLearningTask):
        ...     def get_dataset(self, phase):
        ...         return torch.utils.data.TensorDataset(torch.randn(64, 8), torch.randn(64, 1))
        ...     def run_model(self, model, batch, state):
        ...         return model(batch[0])
        ...     def compute_loss(self, model, batch, state, output):
        ...         return (output - batch[1]).square()
        >>> task = Regression(TaskConfig(train_dl=DataLoaderConfig(batch_size=16)))
        >>> len(task.get_dataloader(task.get_dataset("train"), "train"))
        4
    """

    @abc.abstractmethod
    def get_dataset(self, phase: Phase) -> Any:
        """Return the data of `phase` ("train", "valid" or "test"): a map-style or iterable dataset, or a loader."""
