"""assert_matches with modules: their weights, the culprit, and the state that it leaves."""

import random

import torch
from torch import nn
from torch.nn import functional

from goldens import assert_matches
from suite.unit.kernels.test_assertion import DTYPES, AssertionTest, doubling, randn
from suite.unit.support.warned import warns


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def network(activation, dtype=torch.bfloat16):
    return nn.Sequential(nn.Linear(16, 32), Function(activation), nn.Linear(32, 16)).to(dtype)


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.table, self.tables = nn.BatchNorm1d(16), None, {}

    def forward(self, x):
        if self.table is None:
            self.table = torch.linspace(1, 2, 16, dtype=x.dtype)
        return self.norm(x) * self.table * self.tables.setdefault(len(x), torch.rand(16, dtype=x.dtype))


class ModulesTest(AssertionTest):
    def test_the_candidate_gets_the_references_weights_on_request(self):
        for dtype in DTYPES:
            candidate = network(lambda x: x * x.sigmoid(), dtype)
            arguments = (candidate, network(functional.silu, dtype), randn(24, 16, dtype=dtype))
            self.passes(*arguments, weight_map=dict, stress=True)
            self.fails("values of '0.weight' differ.*weight_map=dict", *arguments)

    def test_a_flipped_relu_is_no_alarm(self):
        class LateBias(nn.Linear):
            def forward(self, x):
                return x @ self.weight.T + self.bias

        for seed in range(8):
            layers = [nn.Sequential(kind(16, 64), nn.ReLU(), kind(64, 8)).bfloat16() for kind in (LateBias, nn.Linear)]
            self.passes(*layers, randn(24, 16, seed=seed), weight_map=dict)

    def test_the_report_names_the_module(self):
        x, reference = randn(24, 16), network(lambda x: x * 2)
        self.fails("the math changed in module 1\n", network(lambda x: x * 2.1), reference, x, weight_map=dict)
        self.fails(
            r"in module 1 \(backward only\)", network(doubling(lambda g: g * 2.1)), reference, x, weight_map=dict
        )

    def test_weight_map_carries_weights_and_gradients(self):
        class Transposed(nn.Module):
            def __init__(self):
                super().__init__()
                self.matrix = nn.Parameter(torch.empty(16, 16, dtype=torch.bfloat16))

            def forward(self, x):
                assert self.matrix.is_contiguous()
                return x @ self.matrix

        arguments = (Transposed(), nn.Linear(16, 16, bias=False).bfloat16(), randn(24, 16))
        self.passes(*arguments, weight_map=lambda weights: {"matrix": weights["weight"].T})
        self.fails("grad weight", *arguments[:2], arguments[2], weight_map=lambda w: {"matrix": 2 * w["weight"].T})

    def test_a_function_may_use_the_other_sides_weights(self):
        self.layer, x = nn.Linear(16, 16).bfloat16(), randn(24, 16)
        right = lambda x: x @ self.layer.weight.T + self.layer.bias  # noqa: E731
        wrong = lambda x: x @ self.layer.weight.T + doubling(lambda g: g * 3)(self.layer.bias) / 2  # noqa: E731
        for order in (1, -1):
            self.passes(*(self.layer, right)[::order], x)
            self.fails("grad bias", *(self.layer, wrong)[::order], x)

    def test_a_captured_tensors_gradient_is_checked_and_kept(self):
        weight, x = randn(16, seed=1), randn(24, 16)
        weight.grad = gradient = torch.ones_like(weight)
        self.passes(lambda x: 2 * (x * weight), lambda x: x * (2 * weight), x)
        self.fails("captured", lambda x: x * doubling(lambda g: g)(weight), lambda x: x * (2 * weight), x)
        self.fails("captured", lambda x: x * (2 * weight.detach()), lambda x: x * (2 * weight), x)
        self.assertIs(weight.grad, gradient)
        self.assertTrue(torch.equal(weight, randn(16, seed=1)) and weight.dtype is torch.bfloat16)
        self.assertTrue(torch.equal(gradient, torch.ones_like(weight)))

    def test_weights_that_cannot_be_paired_are_named(self):
        first, second = randn(16), randn(16)
        with warns(UserWarning, "gradients are not checked"):
            assert_matches(lambda x: x * first, lambda x: x * second, randn(24, 16, seed=1))
        self.assertEqual((first.grad, second.grad), (None, None))

    def test_running_statistics_are_compared(self):
        self.fails("buffers only", nn.BatchNorm1d(16, momentum=0.2), nn.BatchNorm1d(16), randn(24, 16).float())

    def test_everything_is_left_as_it_was(self):
        self.addCleanup(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("medium")
        modules, x = nn.ModuleList([Caching(), Caching()]), randn(24, 16, dtype=torch.float32)
        nn.init.normal_(modules[1].norm.weight)

        def state():
            tensors = [x, *modules.parameters(), *modules.buffers()]
            return (
                [(t.tolist(), t.dtype, t.data_ptr(), t.grad, t.requires_grad) for t in tensors],
                [(module.table, dict(module.tables), module.training) for module in modules],
                (torch.get_rng_state().tolist(), random.getstate(), torch.get_float32_matmul_precision()),
            )

        before = state()
        self.passes(*modules, x, weight_map=dict)
        self.assertEqual(state(), before)
        modules[0].norm.eps = 0.1
        self.fails("in norm", *modules, x, weight_map=dict)
        self.assertEqual(state(), before)

    def test_a_compiled_candidate_runs_compiled(self):
        def wrong_backend(graph, examples):
            return lambda *arguments: [output * 1.1 for output in graph(*arguments)]

        self.fails("output", torch.compile(lambda x: x.sin(), backend=wrong_backend), torch.sin, randn(8, 8))
