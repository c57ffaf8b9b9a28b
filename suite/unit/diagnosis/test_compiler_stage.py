"""Failures that only a compiled or an exported run shows."""

import shutil
import unittest

import torch
from torch import nn

from suite.unit.support.cases import CoreTest
from suite.unit.support.folders import small_case


class Activation(nn.Module):
    def __init__(self, wrong):
        super().__init__()
        self.wrong = wrong

    def forward(self, x):
        return x.relu() if self.wrong and torch.compiler.is_compiling() else nn.functional.gelu(x)


def net():
    return nn.Sequential(nn.Linear(8, 8), Activation(False), nn.Sequential(nn.Linear(8, 8), Activation(True)))


class Scaling:
    name = "scaling"

    def __init__(self, factor):
        self.factor = factor

    def run(self, model, inputs):
        return [output * self.factor for output in model(*inputs)]


class ConvertedRunTest(CoreTest):
    @unittest.skipUnless(shutil.which("g++"), "needs a C++ compiler")
    def test_a_compiled_bug_has_a_stage_and_a_module(self):
        case = small_case(net, gradients="none")
        self.record(case)
        result = self.verdict("math", case, compiled=True)
        self.assertEqual(result.culprit, "2.1")
        self.assertIn("eager passes", str(result))
        self.assertIn("fails with backend='eager'", str(result))
        self.assertNotIn("widen", str(result))

    def test_only_an_error_near_rounding_is_precision(self):
        self.record(small_case())
        allowed = self.verdict("ok", small_case(), backend=Scaling(1)).findings[0].allowed
        near = str(self.verdict("precision", small_case(), backend=Scaling(1 + 3 * allowed)))
        far = str(self.verdict("math", small_case(), backend=Scaling(1.01)))
        self.assertEqual(
            [("eager passes" in text, "widen=" in text) for text in (near, far)], [(True, True), (True, False)]
        )
