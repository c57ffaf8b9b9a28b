"""Copies of the weights that are kept in NumPy, or in tensors on their own."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

import goldens
from goldens.spec.keys import Kind
from goldens.spec.loop_keys import Part, step_key
from goldens.spec.rules import Rules
from suite.unit.loops.test_as_written import ALL, LoopTest, averaging
from suite.unit.loops.test_kinds_of_loop import FP32, case


def arrays(model, dtype=None):
    return {name: np.array(weight.detach().numpy(), dtype) for name, weight in model.named_parameters()}


def blend(average, now, decay):
    for name, value in now.items():
        average[name] = decay * average[name] + (1 - decay) * value


def in_arrays(model, decay, dtype=None):
    average = arrays(model, dtype)
    return lambda: blend(average, arrays(model, dtype), decay)


def in_one_array(model, decay):
    def flat():
        return {"all": np.concatenate([array.ravel() for array in arrays(model).values()])}

    average = flat()
    return lambda: blend(average, flat(), decay)


def in_attributes(model, decay, start=torch.clone):
    holder = SimpleNamespace(**{name: start(value) for name, value in model.state_dict().items()})
    return lambda: blend(vars(holder), model.state_dict(), decay)


def in_a_variable(model, decay):
    shadow = model[0].weight.detach().clone()
    return lambda: shadow.lerp_(model[0].weight, 1 - decay)


class InASlot:
    __slots__ = ("decay", "shadow", "weight")

    def __init__(self, model, decay):
        self.weight, self.decay, self.shadow = model[0].weight, decay, arrays(model)["0.weight"]

    def __call__(self):
        self.shadow += (1 - self.decay) * (self.weight.detach().numpy() - self.shadow)


def keeping_no_average(model, decay):
    kept, weight = SimpleNamespace(), model[0].weight

    def update():
        kept.checkpoints = [arrays(model, dtype) for dtype in (np.float16, np.float32, np.float64)]
        kept.best, kept.view, kept.reversed = weight.clone(), weight.detach().numpy(), arrays(model)["0.bias"][::-1]
        kept.gradients = {name + " grad": each.grad.numpy().copy() for name, each in model.named_parameters()}
        kept.noise = [torch.randn_like(each) for each in model.parameters()]
        kept.signs, kept.pruned, kept.mask = weight.sign(), weight * (weight.abs() > 0.2), torch.ones_like(weight)

    return update


class LooseCopiesTest(LoopTest):
    seed = 0

    def loop(self, make, **options):
        return replace(case(averaging, make=make, **options), seed=self.seed)

    def test_each_way_of_keeping_an_average_is_checked(self):
        other_dtypes = [partial(in_arrays, dtype=dtype) for dtype in (np.float16, np.float32, np.float64)]
        from_zeros = partial(in_attributes, start=torch.zeros_like)
        for make in (*other_dtypes, in_one_array, in_attributes, from_zeros, in_a_variable, InASlot):
            with self.subTest(make):
                self.path.unlink(missing_ok=True)
                self.record(self.loop(make), ALL)
                self.passes(self.loop(make), ALL)
                self.assertEqual(self.fails(self.loop(make, decay=0.8), "a copy of the").stage, "after step")

    def test_an_average_that_moves_less_than_fp32_rounds_passes(self):
        for make in (in_attributes, partial(in_arrays, dtype=np.float32)):
            goldens.record(self.loop(make, decay=0.99999), self.path, ALL, force=True)
            self.passes(self.loop(make, decay=0.99999), ALL)

    def test_checkpoints_and_tensors_of_a_weights_shape_are_no_averages(self):
        golden = self.record(self.loop(keeping_no_average), ALL)
        self.assertNotIn(Part.AVERAGE, {step_key(key).part for key in golden.of_kind(Kind.STEP)})
        self.passes(self.loop(keeping_no_average), ALL)

    def test_a_golden_with_older_rules_passes_and_says_what_it_leaves_out(self):
        for make in (in_arrays, in_attributes):
            self.path.unlink(missing_ok=True)
            self.assertEqual(self.record(self.loop(make).under(Rules(3)), [FP32]).rules.version, 3)
            self.assertIn("in NumPy or as loose tensors", str(self.verdict("ok", self.loop(make), FP32)))
