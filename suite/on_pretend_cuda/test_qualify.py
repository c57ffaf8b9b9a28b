"""`goldens qualify` on a CUDA device, and on one whose kernels are wrong."""

import unittest

import torch

from suite.pretend_cuda.tools import playing, stand_in_only
from suite.unit.cli.test_qualify import run_qualify


class QualifyTest(unittest.TestCase):
    def test_the_device_qualifies(self):
        status, out, _ = run_qualify("masked_attention", "norms", "dropout", "experts", "--dtype", "fp16")
        self.assertEqual(status, 0, out)
        self.assertIn("8 of 8 planted faults caught", out)
        self.assertIn("cuda qualifies", out)

    def test_fp64_qualifies_too(self):
        status, out, _ = run_qualify("norms", "--dtype", "fp64")
        self.assertEqual(status, 0, out)

    @stand_in_only
    def test_a_device_that_multiplies_in_tf32_does_not(self):
        def product(left, right):
            if left.dtype is torch.float32:
                left, right = left.half().float(), right.half().float()
            return (left.cpu() @ right.cpu()).cuda()

        with playing({"mm": product}):
            status, out, _ = run_qualify("embedding", "--dtype", "fp32")
        self.assertEqual(status, 1)
        self.assertIn("ALARM: embedding [cuda fp32], default kernels", out)
        self.assertIn("cuda does not qualify", out)

    @stand_in_only
    def test_a_kernel_that_raises_is_an_error(self):
        def broken(*_):
            raise RuntimeError("no kernel image is available")

        with playing({"mm": broken}):
            status, out, _ = run_qualify("embedding", "--dtype", "fp32")
        self.assertEqual(status, 2)
        self.assertRegex(out, "ERROR: embedding.*\n.*no kernel image")
