"""A gradient that stops flowing is blamed on the module that stopped it."""

from torch import nn

import goldens
from suite.unit.support.folders import WIDE, FolderTest, small_case


class Cut(nn.Module):
    def __init__(self, cuts):
        super().__init__()
        self.cuts, self.inner = cuts, nn.Linear(8, 8)

    def forward(self, x):
        return self.inner(x.detach() if self.cuts else x).tanh()


class Residual(nn.Module):
    def __init__(self, cut=None, frozen=False):
        super().__init__()
        self.first = Cut(cut == "first")
        self.branch = nn.Sequential(Cut(cut == "branch.0"), Cut(cut == "branch.1"))
        self.first.inner.requires_grad_(not frozen)

    def forward(self, x):
        x = self.first(x)
        return x + self.branch(x)


class CutGradients(FolderTest):
    def judged(self, recorded, now):
        goldens.record(small_case(lambda: Residual(**recorded)), self.path, WIDE)
        result = goldens.check(small_case(lambda: Residual(**now)), self.path)
        return result.verdict, result.culprit

    def test_a_new_detach_beside_a_residual(self):
        self.assertEqual(self.judged({}, {"cut": "branch.0"}), ("math", "branch.0"))

    def test_a_detach_that_was_removed(self):
        self.assertEqual(self.judged({"cut": "branch.0"}, {}), ("math", "branch.0"))

    def test_a_detach_that_leaves_weights_without_gradient(self):
        self.assertEqual(self.judged({}, {"cut": "branch.1"}), ("structure", "branch.1"))

    def test_a_frozen_layer(self):
        self.assertEqual(self.judged({}, {"frozen": True}), ("structure", "first.inner"))
