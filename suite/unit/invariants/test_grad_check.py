"""GradCheck, by itself and at recording."""

from unittest import mock

import torch
from torch import nn

import goldens
from goldens.invariants import GradCheck
from goldens.numerics.sketch import add_spread, sketch
from suite.unit.invariants.test_invariants import line_of
from suite.unit.support.cases import CoreTest, Wired


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, errors):
        ctx.save_for_backward(x, weight)
        ctx.errors = errors
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight * (1 + ctx.errors[0]), (gradient * x).sum(0) * (1 + ctx.errors[1]), None


def with_middle(wiring, inputs=lambda: torch.randn(6, 8), **options):
    def model():
        middle = Wired(wiring, weight=nn.Parameter(torch.ones(8)))
        return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), middle, nn.Linear(8, 8), nn.Tanh())

    return goldens.Case("Net", model, inputs, **options)


def by_hand(*errors, **options):
    return with_middle(lambda m, x: Scale.apply(x, m.weight, errors), **options)


def padded():
    """The padding row takes a gradient from the head, and none from the lookup."""
    net = nn.Sequential(nn.Embedding(9, 8, padding_idx=2), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 9))
    net[3].weight = net[0].weight
    return net


class GradCheckTest(CoreTest):
    def test_kinks_ties_and_frozen_weights_pass(self):
        def frozen():
            net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
            net[0].requires_grad_(False)
            return net

        cases = {
            "by hand": by_hand(0, 0),
            "top-k of tied zeros": with_middle(lambda m, x: x * x.topk(7).values.sum(-1, keepdim=True)),
            "exactly on a kink": with_middle(
                lambda m, x: (x - x.roll(1, 0)).abs(), lambda: torch.randn(1, 8).repeat(6, 1)
            ),
            "a mask": goldens.Case(
                "Net", lambda: lambda x, m: x.masked_fill(m == 0, 0), lambda: (torch.randn(9), torch.arange(9.0))
            ),
            "padding": goldens.Case("Net", padded, lambda: torch.arange(9)),
            "frozen": goldens.Case("Net", frozen, lambda: torch.randn(6, 8), train=True),
            "complex": goldens.Case("Net", lambda: torch.fft.fft, lambda: torch.randn(6, 8, dtype=torch.complex64)),
            "a loss": by_hand(0, 0, loss=lambda output, inputs: output.square().mean()),
        }
        for name, case in cases.items():
            with self.subTest(name):
                result = GradCheck().check(case)
                self.assertTrue(result.ok, str(result))

    def test_a_wrong_gradient_of_an_argument_or_of_a_weight_is_placed(self):
        for errors in ((1e-4, 0), (0, 1e-3)):
            for seed in range(3):
                result = GradCheck().check(by_hand(*errors, seed=seed))
                self.assertEqual((result.ok, result.culprit), (False, "2"), str(result))
                self.assertIn("return gradient * weight", line_of(result))

    def test_a_row_that_is_masked_entirely_is_no_alarm_and_hides_no_bug(self):
        def attention(error):
            def run(m, x):
                mask = torch.full((6, 6), torch.finfo(x.dtype).min, dtype=x.dtype).triu()
                return (Scale.apply(x, m.weight, (error, 0)) @ x.T + mask).softmax(-1) @ x

            return with_middle(run)

        self.assertTrue(GradCheck().check(attention(0)).ok)
        self.assertIn("return gradient * weight", line_of(GradCheck().check(attention(1e-2))))

    def test_a_detach_is_placed(self):
        result = GradCheck().check(with_middle(lambda m, x: x * m.weight / x.detach().sum()))
        self.assertEqual((result.culprit, result.operation), ("2", "detach"))

    def test_it_never_passes_with_nothing_to_check(self):
        with self.assertRaisesRegex(goldens.GoldenError, "nothing to check"):
            GradCheck().check(by_hand(0, 0, gradients="none"))

    def test_recording_names_a_mismatch_and_goes_on(self):
        self.record(with_middle(lambda m, x: x + (x.round() - x).detach()))
        self.assertRegex(str(self.recording), r"Net: new(?s:.*)does not agree with the forward pass in module 2")

    def test_recording_a_right_model_takes_two_more_runs(self):
        def calls():
            wiring = mock.Mock(side_effect=lambda m, x: x * m.weight)
            self.path.unlink(missing_ok=True)
            self.record(with_middle(wiring))
            return wiring.call_count

        with mock.patch("goldens.recording.models.backward_remark", return_value=None):
            without = calls()
        self.assertEqual(calls() - without, 2)
        self.assertNotIn("does not agree", str(self.recording))

    def test_the_direction_is_the_adjoint_of_the_sketch(self):
        generator = torch.Generator().manual_seed(0)
        for count in (5, 65_536, 200_001):
            values, per_bucket = (torch.randn(n, dtype=torch.float64, generator=generator) for n in (count, 16))
            direction = torch.zeros_like(values)
            add_spread(direction, per_bucket)
            torch.testing.assert_close(values @ direction, sketch(values, 16) @ per_bucket)
