"""Tasks whose batches are clips of trajectories, collected from Gymnasium environments."""

import abc
import contextlib
import copy
import multiprocessing
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from goldens.pipelines.faults import require_integers
from goldens.pipelines.task import DEFAULT_WORKERS, Task
from goldens.run.trees import map_tensors

Step = dict[str, Any]
Trajectory = list[Step]

_CLOSE_SECONDS = 5


class ReinforcementLearningTask(Task):
    """A task that collects its own data by acting in a Gymnasium environment. It needs the `rl` extra.

    Define `get_environment`, `get_actions`, `run_model` and `compute_loss`. A batch is a dict of observation, action,
    reward, next_observation, terminated and truncated, each `[batch, clip_size, ...]`.

    Args:
        config: The task's settings. The default is `TaskConfig()`.

    Example:
        >>> class CartPole(ReinforcementLearningTask):
        ...     def get_environment(self):
        ...         return gymnasium.make("CartPole-v1")
        ...     def get_actions(self, model, states, optimal):
        ...         logits = model(torch.as_tensor(states))
        ...         return logits.argmax(-1) if optimal else torch.distributions.Categorical(logits=logits).sample()
        ...     def run_model(self, model, batch, state):
        ...         return model(batch["observation"]).log_softmax(-1)
        ...     def compute_loss(self, model, batch, state, output):
        ...         return -output.gather(-1, batch["action"][..., None])[..., 0] * batch["reward"]
    """

    @abc.abstractmethod
    def get_environment(self) -> Any:
        """Return a new `gymnasium.Env`. This runs once in each worker."""

    @abc.abstractmethod
    def get_actions(self, model: Any, states: Any, optimal: bool) -> Any:
        """Return one action for each environment, as a list, an array or a tensor.

        Args:
            model: The policy.
            states: The environments' observations, as a NumPy batch.
            optimal: Whether to take the best action in place of a sampled one.
        """

    def get_worker_pool(self, force_sync: bool = False) -> Any:
        """Return a Gymnasium vector environment of `config.environment.num_workers` copies. The caller closes it.

        Args:
            force_sync: Whether to keep every environment in this process.

        Raises:
            ImportError: Gymnasium is not installed.
            ValueError: The number of workers is negative.
        """
        vector = _gymnasium().vector
        workers = self.config.environment.num_workers
        workers = DEFAULT_WORKERS if workers is None else workers
        require_integers(0, **{"config.environment.num_workers": workers})
        kind = vector.SyncVectorEnv if force_sync or workers == 0 else vector.AsyncVectorEnv
        return kind([self.get_environment] * max(1, workers))

    def collect_samples(
        self, model: Any, worker_pool: Any, total_samples: int, *, optimal: bool = False, seed: int | None = None
    ) -> list[Trajectory]:
        """Reset the pool, and act in it without gradients.

        Args:
            model: The policy, which is passed to `get_actions`.
            worker_pool: A vector environment, in any autoreset mode.
            total_samples: How many steps to take, over all environments.
            optimal: Passed to `get_actions`.
            seed: Seeds the environments and, during the call, the global generators of Python, NumPy and torch.

        Returns:
            Trajectories. Each lists one episode's steps, and may be cut short by the end of collection. A step is a
            dict of observation, action, reward, next_observation, terminated and truncated.

        Raises:
            ValueError: `total_samples` is below 1, or `get_actions` does not return one action for each environment.
        """
        require_integers(1, total_samples=total_samples)
        with torch.no_grad(), contextlib.nullcontext() if seed is None else _seeded(seed):
            return self._collect(model, worker_pool, total_samples, optimal, seed)

    def build_rl_dataset(self, samples: Sequence[Trajectory]) -> Dataset:
        """Return a dataset of clips of `config.environment.clip_size` steps. A clip never crosses episodes.

        Args:
            samples: The trajectories from `collect_samples`. A clip has a step's keys, with values stacked along time.

        Raises:
            ValueError: No trajectory is as long as one clip, or the clips' size or stride is below 1.
        """
        return _Clips(samples, self.config.environment.clip_size, self.config.environment.clip_stride)

    def _collect(self, model: Any, pool: Any, total: int, optimal: bool, seed: int | None) -> list[Trajectory]:
        vector = _gymnasium().vector
        mode = vector.AutoresetMode(pool.metadata.get("autoreset_mode", vector.AutoresetMode.NEXT_STEP))

        def split(space: Any, batch: Any) -> list[Any]:
            return copy.deepcopy(list(vector.utils.iterate(space, batch)))

        states, _ = pool.reset(seed=seed)
        trajectories: list[Trajectory] = []
        running: list[Trajectory] = [[] for _ in range(pool.num_envs)]
        resetting = np.zeros(pool.num_envs, bool)
        while total:
            before = split(pool.observation_space, states)
            actions = _batch_actions(self.get_actions(model, states, optimal), pool)
            taken = split(pool.action_space, actions)
            states, rewards, terminated, truncated, info = pool.step(actions)
            after = split(pool.observation_space, states)
            ended = terminated | truncated
            # By default the step after an episode's last only resets the environment, and is no transition.
            for index in np.flatnonzero(~resetting)[:total]:
                replaced = ended[index] and mode is vector.AutoresetMode.SAME_STEP
                if not running[index]:
                    trajectories.append(running[index])
                running[index].append(
                    {
                        "observation": before[index],
                        "action": taken[index],
                        "reward": np.float32(rewards[index]),
                        "next_observation": info["final_obs"][index] if replaced else after[index],
                        "terminated": bool(terminated[index]),
                        "truncated": bool(truncated[index]),
                    }
                )
                if ended[index]:
                    running[index] = []
                total -= 1
            if mode is vector.AutoresetMode.NEXT_STEP:
                resetting = ended
            elif mode is vector.AutoresetMode.DISABLED and ended.any():
                states, _ = pool.reset(options={"reset_mask": ended})
        return trajectories


@contextlib.contextmanager
def worker_pool(task: ReinforcementLearningTask) -> Iterator[Any]:
    """Open the task's pool, and end its processes even if it fails to start or to close."""
    earlier = set(multiprocessing.active_children())
    workers = pool = None
    try:
        pool = task.get_worker_pool()
        workers = set(multiprocessing.active_children()) - earlier
        yield pool
    finally:
        if pool is not None:
            # A pool with a dead worker raises here, which would hide the first error.
            with contextlib.suppress(Exception):
                pool.close(**({"timeout": _CLOSE_SECONDS} if workers else {}))
            pool.closed = True  # Otherwise its finalizer tries again.
        for process in set(multiprocessing.active_children()) - earlier if workers is None else workers:
            process.kill()
            process.join()


class _Clips(Dataset):
    def __init__(self, trajectories: Sequence[Trajectory], size: int, stride: int) -> None:
        require_integers(1, clip_size=size, clip_stride=stride)
        self.size = size
        self.starts = [(steps, start) for steps in trajectories for start in range(0, len(steps) - size + 1, stride)]
        if not self.starts:
            raise ValueError(
                f"No trajectory has the {size} steps of one clip; the longest has "
                f"{max(map(len, trajectories), default=0)}. Lower clip_size, or raise total_samples."
            )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Step:
        steps, start = self.starts[index]
        return default_collate(steps[start : start + self.size])


def _batch_actions(actions: Any, pool: Any) -> Any:
    """Take one batch of actions, or a list with an action for each environment."""
    utils = _gymnasium().vector.utils
    actions = map_tensors(lambda _, tensor: _to_numpy(tensor), actions)
    if not isinstance(actions, list):
        is_scalar = not isinstance(actions, Mapping | tuple) and np.ndim(actions) == 0
        actions = [actions] if is_scalar else list(utils.iterate(pool.action_space, actions))
    if len(actions) != pool.num_envs:
        raise ValueError(
            f"get_actions returned {len(actions)} actions for {pool.num_envs} environments. Return one for each state."
        )
    space = pool.single_action_space
    return utils.concatenate(space, actions, utils.create_empty_array(space, pool.num_envs))


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _gymnasium() -> Any:
    try:
        import gymnasium
    except ImportError as error:
        raise ImportError('Reinforcement-learning tasks need Gymnasium: pip install "torch-goldens[rl]"') from error
    return gymnasium
