"""Skipping the draws that seeding overwrites must change nothing that a model's own code can see."""

import copy
import pickle
import random
from unittest import mock

import torch
from torch import nn

from goldens.numerics import stream
from goldens.run.randomness.deferred_draws import settle_all_but
from goldens.run.subject.user_objects import build_model
from goldens.spec.lanes import FP32, FP64, Lane
from suite.unit.support.cases import CoreTest
from suite.unit.support.folders import small_case

READS = [
    lambda weight: weight.tolist(),
    lambda weight: weight.data.numpy().tolist(),
    lambda weight: weight[1].sum().item(),
    lambda weight: copy.deepcopy(weight).tolist(),
    lambda weight: pickle.loads(pickle.dumps(weight)).tolist(),
    lambda weight: torch.bernoulli(weight.sigmoid()).tolist(),
]
WRITES = [
    nn.init.normal_,
    nn.init.trunc_normal_,
    nn.init.orthogonal_,
    lambda weight: weight.data.uniform_(),
    lambda weight: weight.data[0].normal_(),
    lambda weight: weight.data.mul_(2),
    lambda weight: setattr(weight, "data", torch.ones_like(weight)),
]


class DeferredDraws(CoreTest):
    def test_random_constructors_see_the_same_values(self):
        for seed in range(40):
            seen = {}
            for deferred in (False, True):
                found = seen[deferred] = []

                def model(seed=seed, found=found):
                    found.clear()
                    choose, layers = random.Random(seed), [nn.Linear(3, 3) for _ in range(3)]
                    for _ in range(5):
                        weight = choose.choice(layers).weight
                        choose.choice(WRITES)(weight) if choose.random() < 0.6 else found.append(
                            choose.choice(READS)(weight)
                        )
                    found.append(layers.pop())  # The model does not hold it, so nothing seeds it.
                    return nn.Sequential(*layers)

                build_model(small_case(model), Lane("cpu", (FP32, FP64)[seed % 2]), "model", (), deferred)
                found.append(found.pop().weight.tolist())
            self.assertEqual(seen[True], seen[False], seed)

    def test_a_seeded_weight_is_not_drawn_first(self):
        case = small_case(lambda: nn.Linear(8, 8))
        for deferred, draws in ((False, 2), (True, 0)):
            with mock.patch.object(stream, "uniform", wraps=stream.uniform) as uniform:
                build_model(case, Lane("cpu", FP32), "model", (), deferred)
                settle_all_but()
            self.assertEqual(uniform.call_count, draws)
