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
    """How far training has come."""

    num_epochs: int = 0
    num_steps: int = 0
    num_samples: int = 0
    num_valid_steps: int = 0
    num_test_steps: int = 0
    phase: Phase = "train"

    @classmethod
    def init_state(cls) -> "State":
        return cls()

    @property
    def training(self) -> bool:
        return self.phase == "train"


@dataclass(slots=True)
class DataLoaderConfig:
    """One phase's loader. None means unset; `shuffle` is then on for training only."""

    batch_size: int | None = None
    num_workers: int | None = None
    shuffle: bool | None = None
    drop_last: bool = False


@dataclass(slots=True)
class EnvironmentConfig:
    """How a reinforcement-learning task collects. With 0 workers, one environment runs in this process."""

    num_workers: int | None = None
    total_samples: int = 64
    clip_size: int = 1
    clip_stride: int = 1


@dataclass(slots=True)
class TaskConfig:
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
        """Return the model's output for one batch."""

    @abc.abstractmethod
    def compute_loss(self, model: Any, batch: Any, state: State, output: Any) -> Loss:
        """Return a tensor, or a dict of named tensors."""

    def get_dataloader(self, dataset: Any, phase: Phase) -> DataLoader:
        """Batch `dataset` as the config says for `phase`, in the same order on every machine."""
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
    """A task whose batches come from a dataset. Define `collate_fn(samples)` to batch them in your own way."""

    @abc.abstractmethod
    def get_dataset(self, phase: Phase) -> Any:
        """Return a map-style or iterable dataset, or a ready `DataLoader`."""
