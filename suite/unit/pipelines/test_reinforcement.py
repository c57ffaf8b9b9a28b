import itertools
import multiprocessing
import os
import random
import warnings

import numpy as np
import torch

from goldens.pipelines import test_task
from goldens.pipelines.batches import task_batches
from goldens.pipelines.reinforcement import worker_pool
from suite.tasks import CartPoleTask, cartpole_policy
from suite.unit.pipelines.support import PipelineCase, needs


def fixed_policy():
    model = cartpole_policy()
    draw = random.Random(0).random
    for parameter in model.parameters():
        parameter.data = torch.tensor([draw() - 0.5 for _ in range(parameter.numel())]).view_as(parameter)
    return model


@needs("gymnasium")
class CartPole(PipelineCase):
    def test_runs_with_two_worker_processes(self):
        task, alive = CartPoleTask(), set()

        def get_actions(*args):
            alive.update(set(multiprocessing.active_children()) - self.earlier)
            return CartPoleTask.get_actions(task, *args)

        task.get_actions = get_actions
        report = test_task(task, fixed_policy())
        self.assertEqual((len(alive), len(report.losses), report.trainable_parameters), (2, 3, 114))
        self.assertLessEqual({"get_worker_pool", "collect_samples", "build_rl_dataset"}, set(report.seconds))

    def test_collection_follows_the_seed_and_restores_the_generators(self):
        def actions(seed):
            task = CartPoleTask()
            task.config.seed = seed
            return task_batches(task, fixed_policy(), 1)[0]["action"].tolist()

        before = random.getstate()
        self.assertEqual(actions(0), [[1, 0, 1, 0], [1, 1, 1, 0], [0, 0, 0, 1], [0, 1, 0, 0]])
        self.assertNotEqual(actions(1), actions(0))
        self.assertEqual(random.getstate(), before)

    def test_trajectories_replay_in_a_plain_environment_in_every_autoreset_mode(self):
        from gymnasium.vector import AutoresetMode, SyncVectorEnv

        task = CartPoleTask()
        for mode in AutoresetMode:
            pool = SyncVectorEnv([task.get_environment] * 2, autoreset_mode=mode)
            trajectories = task.collect_samples(fixed_policy(), pool, 201, seed=0)
            self.assertEqual(sum(map(len, trajectories)), 201)
            self.assertGreater(sum(steps[-1]["terminated"] for steps in trajectories), 3)
            for steps in trajectories:
                self.assertLessEqual(abs(steps[0]["observation"]).max(), 0.05)
                plain = task.get_environment().unwrapped
                plain.reset()
                for step in steps:
                    plain.state = step["observation"].astype(float)
                    observation, reward, terminated, _, _ = plain.step(step["action"])
                    np.testing.assert_allclose(step["next_observation"], observation, atol=1e-6)
                    self.assertEqual((step["reward"], step["terminated"]), (reward, terminated))
                for step, following in itertools.pairwise(steps):
                    np.testing.assert_array_equal(step["next_observation"], following["observation"])

    def test_clips_stay_within_an_episode(self):
        task = CartPoleTask()
        task.config.environment.clip_size, task.config.environment.clip_stride = 3, 2
        episodes = [[{"t": t} for t in steps] for steps in (range(6), range(10, 12), range(20, 23))]
        clips = [clip["t"].tolist() for clip in task.build_rl_dataset(episodes)]
        self.assertEqual(clips, [[0, 1, 2], [2, 3, 4], [20, 21, 22]])
        with self.assertRaisesRegex(ValueError, "longest has 2. Lower clip_size"):
            task.build_rl_dataset(episodes[1:2])

    def test_actions_come_as_a_list_an_array_or_a_tensor(self):
        task = CartPoleTask()
        task.config.environment.num_workers = 0
        for actions in ([1], np.ones(1, int), torch.ones(1).long(), [torch.tensor(1)], torch.tensor(1)):
            task.get_actions = lambda *args, actions=actions: actions
            with worker_pool(task) as pool:
                self.assertEqual([step["action"] for step in task.collect_samples(None, pool, 2)[0]], [1, 1])

    def test_errors_name_their_stage_and_stop_the_workers(self):
        parent = os.getpid()

        class DiesOnStep(CartPoleTask):
            def get_environment(self):
                environment = super().get_environment()
                environment.step = lambda action: os._exit(1)
                return environment

        class DiffersInWorkers(CartPoleTask):
            def get_environment(self):
                import gymnasium

                return gymnasium.make("CartPole-v1" if os.getpid() == parent else "MountainCar-v0")

        def acting(get_actions):
            task = CartPoleTask()
            task.get_actions = get_actions
            return task

        faults = {
            "collect_samples raised ZeroDivisionError": acting(lambda *args: 1 / 0),
            "collect_samples.*1 actions for 2 environments": acting(lambda *args: [0]),
            "collect_samples.*invalid": acting(lambda *args: [0, 5]),
            "collect_samples raised": DiesOnStep(),
            "get_worker_pool raised": DiffersInWorkers(),
        }
        for pattern, task in faults.items():
            with self.subTest(pattern), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.assert_fault(None, f"Stage {pattern}", test_task, task, fixed_policy())
