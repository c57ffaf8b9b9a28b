import unittest
import warnings

import torch
from torch import nn

import goldens
from suite.unit.support.folders import WIDE, FolderTest, small_case


class Reordered(nn.Module):
    def __init__(self, order, gain=1.0):
        super().__init__()
        self.order, self.shared, self.last = order, nn.Linear(8, 8), nn.Linear(8, 8)
        self.last.register_forward_hook(lambda module, args, output: output * gain)

    def forward(self, x):
        parts = {scale: self.shared(x * scale) for scale in self.order}
        return self.last(parts[1] * parts[2])


class UnusualModules(FolderTest):
    def test_calls_in_another_order_are_not_blamed_and_do_not_outdate_the_golden(self):
        goldens.record(small_case(lambda: Reordered([1, 2])), self.path, WIDE)
        self.assertEqual(goldens.check(small_case(lambda: Reordered([2, 1], gain=1.01)), self.path).culprit, "last")
        self.assertEqual(goldens.record(small_case(lambda: Reordered([2, 1])), self.path, WIDE).status, "unchanged")

    @unittest.skipUnless(hasattr(torch.jit, "script"), "this torch has no TorchScript")
    def test_a_scripted_child_is_seeded_and_checked(self):
        def build(activation):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # TorchScript is deprecated.
                return nn.Sequential(torch.jit.script(nn.Linear(8, 8)), activation())

        goldens.record(small_case(lambda: build(nn.Tanh)), self.path, WIDE)
        self.assertTrue(goldens.check(small_case(lambda: build(nn.Tanh)), self.path).ok)
        self.assertEqual(goldens.check(small_case(lambda: build(nn.Softsign)), self.path).verdict, "math")
