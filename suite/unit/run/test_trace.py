"""Calibration sketches a tensor once, however many boundaries it crosses, and gets the same traces."""

import torch
from torch import nn

import goldens
from goldens.numerics.summary import identical
from goldens.run.hooks.trace import Tracer
from goldens.run.runner import Runner
from goldens.spec.lanes import Lane
from suite.unit.support.cases import CoreTest


class Chain(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(8, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 8)), between

    def forward(self, x):
        return self.second(self.between(self.first(x)))


def doubled_through_a_pointer(x):
    x.data.mul_(2)
    return x


class SharedSketches(CoreTest):
    def test_sharing_changes_no_trace(self):
        for between in (lambda x: x, torch.relu_, doubled_through_a_pointer, lambda x: x.to(torch.float32, copy=True)):
            case = goldens.Case("Chain", lambda between=between: Chain(between), lambda: torch.randn(4, 8))
            truth = self.record(case, force=True).tensors
            plain, sharing = Tracer(), Tracer(truth)
            for tracer in (plain, sharing):
                Runner(case, truth)(Lane.of("cpu", torch.float32), tracer)
            self.assertEqual(list(sharing.events), list(plain.events))
            self.assertTrue(all(map(identical, sharing.events.values(), plain.events.values())))
            self.assertLess(len(set(sharing.events.values())), 0.6 * len(plain.events))
