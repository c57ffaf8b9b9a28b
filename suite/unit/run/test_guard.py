"""Whatever model(), reference() and inputs() return is as it was after a run, however that ends."""

import functools
from collections import deque

import numpy as np
import torch
from torch import nn

import goldens
from goldens import GoldenError
from suite.unit.support.cases import CoreTest, Wired, portable
from suite.unit.support.folders import small_case, small_net


def vandal(ending=None):
    """A model that changes all of its own state that it can, and may then raise."""

    def wiring(self, x):
        result = self.norm(self.layer(x)) + self.loose[0].to(x.dtype)
        self.layer.weight.data.mul_(2)
        self.loose[0].add_(1)
        self.history.append(1)
        self.tags.add("ran")
        self.array += 1
        self.calls, self.cache = self.calls + 1, result.detach()
        self.register_buffer("late", result.detach())
        self.layer.bias.requires_grad_(False)
        if ending and x.dtype is torch.float32:
            raise ending
        return result

    state = {"loose": [torch.zeros(8)], "history": deque(), "tags": set(), "array": np.zeros(2), "calls": 0}
    return Wired(wiring, layer=nn.Linear(8, 8), norm=nn.BatchNorm1d(8), **state)


def state_of(model):
    tensors = {
        name: (t.dtype, t.tolist(), t.data_ptr(), t._version) for name, t in model.state_dict(keep_vars=True).items()
    }
    flags = [weight.requires_grad for weight in model.parameters()] + [module.training for module in model.modules()]
    attributes = [
        sorted(vars(model)),
        model.loose[0].tolist(),
        [*model.history, *model.tags, *model.array, model.calls],
    ]
    return tensors, flags, attributes


class HeldThings(CoreTest):
    def test_a_model_is_put_back_after_a_pass_an_error_and_an_interrupt(self):
        for ending, raised in ((None, ()), (ValueError, GoldenError), (KeyboardInterrupt, KeyboardInterrupt)):
            for weights in ("auto", "seeded", "keep"):
                with self.subTest(ending=ending, weights=weights):
                    model = vandal(ending)
                    before, case = state_of(model), small_case(lambda m=model: m, weights=weights, train=True)
                    if ending:
                        self.assertRaises(raised, self.record, case, force=True)
                    else:
                        self.record(case, None, force=True)
                    self.assertEqual(state_of(model), before)

    def test_a_reference_and_its_model_are_both_put_back(self):
        model, reference = vandal(), vandal()
        before = state_of(model), state_of(reference)
        self.record(small_case(lambda: model, reference=lambda: reference))
        self.assertEqual((state_of(model), state_of(reference)), before)

    def test_a_cached_model_has_the_values_and_dtype_that_it_was_built_with(self):
        self.record(small_case())
        built = []
        for dtype in (torch.float64, torch.float32):
            cached = functools.cache(small_net)
            self.verdict("ok", small_case(cached), dtype)
            built.append(cached().state_dict())
        torch.testing.assert_close(built[0], built[1], rtol=0, atol=0)
        with portable():  # torch's own initialiser is uniform within this bound, and seeding's is wider.
            self.assertTrue(0.3 < built[0]["0.weight"].abs().max() <= 8**-0.5)
        self.assertEqual(built[0]["0.weight"].dtype, torch.float32)

    def test_a_cached_part_gets_its_values_even_if_the_build_is_interrupted(self):
        part = functools.cache(lambda: nn.Linear(512, 512))

        def build():
            part()
            raise KeyboardInterrupt

        self.assertRaises(KeyboardInterrupt, goldens.record, small_case(build), self.path)
        self.assertAlmostEqual(part().weight.std().item(), (3 * 512) ** -0.5, delta=1e-3)

    def test_inputs_are_put_back(self):
        x, counts, cache = torch.ones(4, 8), np.zeros(3), {"seen": []}

        def model(x, counts, cache):
            counts += 1
            cache["seen"].append(len(cache))
            cache["last"] = x
            return x.mul_(counts[0] + len(cache["seen"]))

        self.record(small_case(lambda: model, lambda: (x, counts, cache)), None)
        self.assertEqual((x.unique().tolist(), counts.tolist(), cache), ([1.0], [0, 0, 0], {"seen": []}))
