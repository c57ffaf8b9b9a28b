"""Goldens for the text loader and for one task of each kind."""

import importlib.util
import unittest

from goldens.pipelines import DatasetCase, TaskCase, get_dataloader
from suite.tasks import TINY_CONFIG, CartPoleTask, NextTokenTask, cartpole_policy, tiny_gpt


class TextLoader(DatasetCase):
    def dataset(self):
        return get_dataloader(seq_len=TINY_CONFIG.seq_len, bsz=4)


class NextTokenTraining(TaskCase):
    def task(self):
        return NextTokenTask()

    def model(self):
        return tiny_gpt()


class CartPolePolicy(TaskCase):
    def task(self):
        if not importlib.util.find_spec("gymnasium"):
            raise unittest.SkipTest("gymnasium is not installed")
        return CartPoleTask()

    def model(self):
        return cartpole_policy()
