"""A kernel's wrong weight gradient is blamed on its module, whatever the reference calls the weight."""

from collections import OrderedDict

import torch
from torch import nn

import goldens
from suite.unit.support.folders import WIDE, FolderTest, small_case


def spoilt(tensor):
    """The same values, with twice the gradient."""
    return 2 * tensor - tensor.detach()


class Gain(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.gain, self.fault = nn.Parameter(torch.ones(8)), fault

    def forward(self, x):
        return (spoilt(x) if self.fault == "input" else x) * (spoilt(self.gain) if self.fault == "gain" else self.gain)


def case(fault=None, **options):
    return small_case(
        lambda: nn.Sequential(OrderedDict(table=nn.Embedding(5, 8), kernel=Gain(fault))),
        lambda: torch.arange(5),
        reference=lambda: nn.Sequential(nn.Embedding(5, 8), Gain()),
        **options,
    )


class ReferenceCulprits(FolderTest):
    def test_weights_paired_by_order(self):
        goldens.record(case(), self.path, WIDE)
        result = goldens.check(case("gain"), self.path)
        self.assertEqual((result.verdict, result.culprit), ("math", "kernel"))

    def test_weights_made_by_a_map(self):
        def weight_map(weights):
            return {"table.weight": weights["0.weight"], "kernel.gain": torch.cat(weights["1.gain"].chunk(2))}

        goldens.record(case(weight_map=weight_map), self.path, WIDE)
        self.assertEqual(goldens.check(case("gain", weight_map=weight_map), self.path).culprit, "kernel")

    def test_a_fault_from_before_recording_is_found_by_value_and_not_in_the_layer_that_suffers(self):
        goldens.record(case("input"), self.path, WIDE)
        result = goldens.check(case("input"), self.path)
        self.assertEqual((result.verdict, result.culprit), ("math", "kernel"))
        self.assertIn("2 * tensor - tensor.detach()", str(result))

    def test_recording_a_broken_kernel_keeps_the_traces_that_name_it(self):
        goldens.record(case(), self.path, WIDE)
        before = self.path.read_bytes()
        self.assertIn("the math changed in kernel", str(goldens.record(case("input"), self.path, WIDE)))
        self.assertEqual(self.path.read_bytes(), before)
