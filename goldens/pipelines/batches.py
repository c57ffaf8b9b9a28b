"""Get a task's training batches, whichever kind of task it is."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from goldens.pipelines.reading import first_samples
from goldens.pipelines.reinforcement import ReinforcementLearningTask, worker_pool
from goldens.pipelines.task import SupervisedLearningTask, fill_unset

StageGuard = Callable[[str], contextlib.AbstractContextManager[Any]]


def task_batches(task: Any, model: Any, count: int) -> list[Any]:
    """Return the first `count` training batches, as `config.seed` orders them, with no worker left running."""
    return first_samples(train_loader(task, model, default_batch_size=4), count)


def require_task(task: Any) -> None:
    if not isinstance(task, SupervisedLearningTask | ReinforcementLearningTask):
        given = f"the class {task.__name__}" if isinstance(task, type) else type(task).__name__
        raise NotImplementedError(
            f"Expected an instance of SupervisedLearningTask or ReinforcementLearningTask, not {given}."
        )


def train_loader(
    task: Any, model: Any, default_batch_size: int, stage: StageGuard = contextlib.nullcontext
) -> DataLoader:
    """Fill the task's unset settings and build its loader. Each call to the task runs inside `stage(name)`."""
    require_task(task)
    fill_unset(task.config, default_batch_size)
    if isinstance(task, SupervisedLearningTask):
        with stage("get_dataset"):
            dataset = task.get_dataset("train")
    else:
        with contextlib.ExitStack() as stack:
            with stage("get_worker_pool"):
                pool = stack.enter_context(worker_pool(task))
            with stage("collect_samples"):
                samples = task.collect_samples(
                    model, pool, task.config.environment.total_samples, seed=task.config.seed
                )
        with stage("build_rl_dataset"):
            dataset = task.build_rl_dataset(samples)
    with stage("get_dataloader"):
        return task.get_dataloader(dataset, "train")
