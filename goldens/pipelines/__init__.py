"""A text loader, tasks, and checks that find faults in datasets, loaders and tasks."""

from goldens.pipelines.cases import DatasetCase, TaskCase
from goldens.pipelines.corpus import get_dataloader
from goldens.pipelines.dataset_check import DatasetReport, test_dataset
from goldens.pipelines.reinforcement import ReinforcementLearningTask
from goldens.pipelines.task import DataLoaderConfig, EnvironmentConfig, State, SupervisedLearningTask, TaskConfig
from goldens.pipelines.task_check import TaskReport, test_task

__all__ = [
    "DataLoaderConfig",
    "DatasetCase",
    "DatasetReport",
    "EnvironmentConfig",
    "ReinforcementLearningTask",
    "State",
    "SupervisedLearningTask",
    "TaskCase",
    "TaskConfig",
    "TaskReport",
    "get_dataloader",
    "test_dataset",
    "test_task",
]
