"""`same_as=` holds a kernel that has no fp64 form to a plain model's golden."""

import tempfile
import unittest
from pathlib import Path

import numpy as np
import torch
from torch import nn

import goldens
from goldens.base.errors import ImpossibleLane
from suite.unit.kernels.test_assertion_modules import network


def kernel(widest=8, factor=1.0):
    """A tanh that torch cannot see into, for dtypes of up to `widest` bytes."""

    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert x.element_size() <= widest, "unsupported dtype"
            ctx.save_for_backward(x)
            values = x.detach().double().numpy().astype(np.float32)
            return torch.from_numpy(factor * np.tanh(values)).to(x.dtype)

        @staticmethod
        def backward(ctx, upstream):
            return (upstream.float() / ctx.saved_tensors[0].float().cosh().square()).to(upstream.dtype)

    return lambda: network(Tanh.apply, torch.float32)


class KernelPortTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.path = Path(folder.name, "plain.h5")
        model = lambda: network(nn.functional.tanh, torch.float32)  # noqa: E731
        cls.plain = goldens.Case("Plain", model, lambda: torch.randn(24, 16), devices=["cpu"])
        goldens.record(cls.plain, cls.path)

    def check(self, model, dtype, **options):
        case = goldens.Case("Port", model, self.plain.inputs, same_as=self.plain, devices=["cpu"], **options)
        return goldens.check(case, self.path, dtype=dtype)

    def test_a_lane_that_the_kernel_refuses_skips_unless_it_is_listed(self):
        for widest, dtype in ((4, torch.float64), (2, torch.float32)):
            with self.assertRaisesRegex(ImpossibleLane, "unsupported dtype"):
                self.check(kernel(widest), dtype)
        with self.assertRaises(goldens.GoldenError) as caught:
            self.check(kernel(4), torch.float64, dtypes=[torch.float64, torch.float32])
        self.assertNotIsInstance(caught.exception, ImpossibleLane)

    def test_its_half_lanes_are_followed_by_the_plain_model(self):
        result = self.check(kernel(2), torch.bfloat16)
        self.assertTrue(result.ok and result.segmented, result)
        self.assertEqual(self.check(kernel(2, factor=1.02), torch.bfloat16).culprit, "1")

    def test_one_that_takes_fp64_and_computes_in_fp32_is_held_to_fp32s_tolerances(self):
        self.assertTrue(self.check(kernel(), torch.float64).ok)
        for dtype in (torch.float64, torch.float32):
            self.assertEqual(self.check(kernel(factor=1.001), dtype).verdict, "math")
