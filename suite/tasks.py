"""Example tasks, shared by the unit tests and the golden cases."""

import random
from pathlib import Path

import torch
from torch import nn

from goldens.models import GPT, GPTConfig
from goldens.pipelines import (
    EnvironmentConfig,
    ReinforcementLearningTask,
    SupervisedLearningTask,
    TaskConfig,
    get_dataloader,
)

TINY_CONFIG = GPTConfig.from_yaml(Path(__file__).parents[1] / "data" / "configs" / "tiny.yaml")


def tiny_gpt():
    return GPT(TINY_CONFIG)


class NextTokenTask(SupervisedLearningTask):
    """Trains `tiny_gpt()` on the packaged text."""

    def get_dataset(self, phase):
        return get_dataloader(seq_len=TINY_CONFIG.seq_len, seed=self.config.seed).dataset

    def run_model(self, model, batch, state):
        return model(batch[0])

    def compute_loss(self, model, batch, state, output):
        return nn.functional.cross_entropy(output.flatten(0, 1), batch[1].flatten())


def cartpole_policy():
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))


class CartPoleTask(ReinforcementLearningTask):
    """Trains `cartpole_policy()` by REINFORCE on short clips, with an entropy bonus."""

    def __init__(self, config=None):
        super().__init__(config or TaskConfig(environment=EnvironmentConfig(total_samples=96, clip_size=4)))

    def get_environment(self):
        import gymnasium

        return gymnasium.make("CartPole-v1")

    def get_actions(self, model, states, optimal):
        push_right = model(torch.as_tensor(states).to(next(model.parameters()))).softmax(-1)[:, 1].tolist()
        # Python's generator, unlike torch.multinomial, gives the same draws everywhere.
        return [int((0.5 if optimal else random.random()) < chance) for chance in push_right]

    def run_model(self, model, batch, state):
        return model(batch["observation"].to(next(model.parameters()))).log_softmax(-1)

    def compute_loss(self, model, batch, state, output):
        returns = batch["reward"].to(output).flip(1).cumsum(1).flip(1)
        taken = output.gather(-1, batch["action"].unsqueeze(-1)).squeeze(-1)
        return {"policy": -(taken * returns).mean(), "entropy": 0.1 * (output.exp() * output).sum(-1).mean()}
