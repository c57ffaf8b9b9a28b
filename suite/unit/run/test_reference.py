from collections import OrderedDict

import torch
from torch import nn

from goldens import GoldenError
from suite.unit.support.cases import CoreTest, scaled_gradient
from suite.unit.support.folders import small_case


def plain():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


class Fused(nn.Module):
    """Both layers' weights, transposed, in one tensor. Like many kernels, it has no fp64."""

    def __init__(self, gradient=1):
        super().__init__()
        self.weights, self.biases = nn.Parameter(torch.empty(2, 8, 8)), nn.Parameter(torch.empty(2, 8))
        self.gradient = gradient

    def forward(self, x):
        assert x.dtype is not torch.float64
        biases = scaled_gradient(self.biases, self.gradient)
        return (x @ self.weights[0] + biases[0]).tanh() @ self.weights[1] + biases[1]


def stacked(weights):
    return {
        "weights": torch.stack([weights["0.weight"].T, weights["2.weight"].T]),
        "biases": torch.stack([weights["0.bias"], weights["2.bias"]]),
    }


class ReferenceTest(CoreTest):
    def test_names_win_over_order(self):
        class Reordered(nn.ModuleDict):
            def forward(self, x):
                return self["2"](self["0"](x).tanh())

        case = small_case(lambda: Reordered([(name, nn.Linear(8, 8)) for name in "20"]), reference=plain)
        self.record(case)
        self.passes(case)

    def test_other_names_pair_by_order_and_shape(self):
        case = small_case(lambda: nn.Sequential(OrderedDict(zip("zyx", plain(), strict=True))), reference=plain)
        self.record(case)
        self.passes(case)

    def test_a_weight_map_carries_gradients_back(self):
        golden = self.record(small_case(Fused, reference=plain, weight_map=stacked))
        self.assertEqual((golden.truth, golden.precisions), ("fp64", ["fp32"]))
        self.verdict("ok", small_case(Fused, reference=plain, weight_map=stacked))
        result = self.verdict("changed", small_case(lambda: Fused(1.01), reference=plain, weight_map=stacked))
        self.assertEqual({finding.key for finding in result.findings if not finding.ok}, {"grad 0.bias", "grad 2.bias"})

    def test_a_subject_that_is_already_wrong_does_not_become_the_truth(self):
        wrong = small_case(lambda: Fused(1.01), reference=plain, weight_map=stacked)
        self.record(wrong)
        self.assertIn("does not match its reference", str(self.recording))
        self.verdict("changed", wrong)

    def test_running_statistics_are_copied_and_checked(self):
        def case(momentum):
            def build():
                return nn.Sequential(nn.BatchNorm1d(8, momentum=momentum))

            return small_case(build, reference=lambda: nn.BatchNorm1d(8), train=True)

        self.record(case(0.1))
        self.passes(case(0.1))
        self.assertIn("buffers only", str(self.verdict("math", case(0.2))))

    def test_weights_that_cannot_be_paired(self):
        for weight_map, message in (
            (None, r"no weight of shape \[2, 8, 8\] for the model's 'weights'"),
            (lambda weights: stacked(weights) | {"extra": torch.ones(1)}, "'extra', which is not a weight"),
            (lambda weights: stacked(weights) | {"biases": torch.ones(1)}, r"shape \[2, 8\]"),
            (lambda weights: stacked(weights) | {"biases": [1.0]}, "list for 'biases'"),
            (lambda weights: weights["missing"], r"weight_map\(\) raised KeyError"),
        ):
            with self.subTest(message), self.assertRaisesRegex(GoldenError, message):
                self.record(small_case(Fused, reference=plain, weight_map=weight_map))
