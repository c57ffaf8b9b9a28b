"""The committed goldens can fail."""

import unittest
from dataclasses import replace

import torch

import goldens
from goldens.harness.cases.classes import declared_by
from goldens.store.files import load
from suite import test_mlp


def with_scaled_gradient(case, name, factor, dtype):
    def model():
        built = case.model()
        built.get_parameter(name).register_hook(lambda grad: grad * factor if grad.dtype is dtype else grad)
        return built

    return replace(case, model=model)


class MLPGradients(unittest.TestCase):
    def test_zeroing_or_halving_any_gradient_fails_in_every_dtype(self):
        (declared,) = declared_by(test_mlp.MLPClearOfZero)
        names = [name for name, _ in declared.case.model().named_parameters()]
        self.assertEqual(len(names), 10)
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            for factor in (0.0, 0.5):
                for name in names:
                    with self.subTest(dtype=dtype, factor=factor, name=name):
                        faulty = with_scaled_gradient(declared.case, name, factor, dtype)
                        self.assertEqual(goldens.check(faulty, declared.path, dtype=dtype).verdict, "precision")

    def test_zeroing_or_halving_the_inputs_gradient_fails_in_every_dtype(self):
        (declared,) = declared_by(test_mlp.MLPClearOfZero)
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            for factor in (0.0, 0.5):

                def scale(module, args, factor=factor):
                    args[0].register_hook(lambda grad: grad * factor)

                def model(scale=scale):
                    built = declared.case.model()
                    built.register_forward_pre_hook(scale)
                    return built

                with self.subTest(dtype=dtype, factor=factor):
                    result = goldens.check(replace(declared.case, model=model), declared.path, dtype=dtype)
                    self.assertEqual([f.key for f in result.findings if not f.ok], ["input_grad 0"])

    def test_the_last_relu_leaves_most_of_the_standard_output_alive(self):
        (declared,) = declared_by(test_mlp.MLPStandard)
        self.assertGreater((load(declared.path).tensors["output"].values > 0).mean(), 0.5)
