from dataclasses import replace
from unittest import mock

import torch
from torch import nn

import goldens
from goldens import Case, GoldenError
from suite.unit.run.test_precision import refusing_fp64
from suite.unit.support.cases import CoreTest, applied, lossy, scaled_gradient
from suite.unit.support.folders import small_case, small_net


def altered(change):
    def build():
        model = small_net()
        change(model)
        return model

    return small_case(build)


class VerdictTest(CoreTest):
    def test_other_rounding_is_ok_in_every_lane(self):
        self.record(applied(torch.sigmoid), None)
        dtypes = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
        self.passes(applied(lambda x: 1 / (1 + torch.exp(-x))), dtypes)

    def test_math(self):
        self.record(small_case())
        result = self.verdict("math", small_case(lambda: small_net(eps=1e-6)), torch.float64)
        self.assertEqual((result.ok, bool(result), result.culprit), (False, False, "1"))
        self.assertTrue(str(result).endswith(f"If this is intended: goldens.record(case, {str(self.path)!r})"))

    def test_precision_says_how_large_the_error_is(self):
        self.record(applied(torch.sin))
        self.verdict("ok", applied(lambda x: lossy(x).sin()), torch.float64)
        self.assertIn("times the tolerance", str(self.verdict("precision", applied(lambda x: lossy(x).sin()))))

    def test_an_overflow_is_a_loss_of_precision(self):
        self.record(applied(lambda x: x.softmax(-1)))
        naive = applied(lambda x: (x + 100).exp() / (x + 100).exp().sum(-1, keepdim=True))
        self.assertIn("NaN", str(self.verdict("precision", naive)))

    def test_changed(self):
        self.record(applied(refusing_fp64))
        self.assertIn("no fp64 run", str(self.verdict("changed", applied(lambda x: refusing_fp64(x) * 1.01))))

    def test_structure(self):
        self.record(applied(lambda x: {"y": x}))
        for function, change in (
            (lambda x: {"z": x}, "output y is now output z"),
            (lambda x: {"y": x, "z": x}, "output z is new"),
            (lambda x: {"y": x.T}, "had shape [4, 8], now shape [8, 4]"),
            (lambda x: {"y": x.double()}, "was float32, now float64"),
            (lambda x: {"y": x.long()}, "now int64"),
            (lambda x: {"y": None}, "now None"),
            (lambda x: {"y": x.detach()}, "grad linear.bias had shape [8], now None"),
        ):
            self.assertIn(change, str(self.verdict("structure", applied(function))))

    def test_changed_weights_and_ties_are_structure(self):
        self.record(small_case())
        tied = altered(lambda model: setattr(model[3], "bias", model[0].bias))
        self.assertIn("0.bias and 3.bias are now tied", str(self.verdict("structure", tied)))
        self.verdict("structure", altered(lambda model: model[0].bias.requires_grad_(False)))
        self.verdict("structure", altered(lambda model: model.append(nn.Linear(16, 16))))
        self.record(tied)
        self.assertIn("no longer tied", str(self.verdict("structure", small_case())))

    def test_setup(self):
        self.record(small_case())
        for inputs in (lambda: torch.randn(4, 8) * 1.001, lambda: torch.randn(5, 8)):
            self.assertIn("input 0", str(self.verdict("setup", small_case(inputs=inputs))))
        for option in ({"train": True}, {"seed": 1}, {"weights": "keep"}, {"widen": {"output": 9}}):
            self.assertIn(f"option {next(iter(option))}", str(self.verdict("setup", small_case(**option))))

    def test_inputs_that_differ_by_fp32_rounding_are_the_same_inputs(self):
        self.record(small_case())
        nudged = small_case(inputs=lambda: torch.nextafter(torch.randn(4, 8), torch.tensor(9.0)))
        self.verdict("ok", nudged)
        self.assertIn("fp32 rounding", str(self.verdict("ok", nudged, torch.float64)))
        self.verdict("math", replace(nudged, model=lambda: small_net(eps=1e-3)), torch.float64)

    def test_there_is_no_absolute_floor(self):
        self.record(applied(lambda x: x * 1e-12))
        self.assertIn("backward only", str(self.verdict("math", applied(lambda x: scaled_gradient(x, 0.99) * 1e-12))))

    def test_the_upstream_gradient_sees_what_a_sum_would_hide(self):
        self.record(applied(lambda x: x))
        self.verdict("math", applied(lambda x: x.detach() + (x - x.detach()).flip(0)))

    def test_a_gradient_that_is_mathematically_zero_raises_no_alarm(self):
        def centred(mean):
            return applied(lambda x: x - mean(x))

        self.record(centred(lambda x: x.mean(0)), None)
        self.passes(centred(lambda x: (x / 3).sum(0) * 0.75), (torch.float64, torch.float32, torch.bfloat16))

    def test_a_large_failure_stays_short(self):
        def deep(last, width=8):
            return small_case(lambda: nn.Sequential(*(nn.Linear(8, 8) for _ in range(20)), last, nn.Linear(8, width)))

        self.record(deep(nn.Tanh()))
        self.assertIn("more", str(self.verdict("math", deep(nn.Sigmoid()))))
        self.assertIn("more", str(self.verdict("structure", small_case(lambda: nn.Linear(8, 8)))))

    def test_a_passing_check_installs_no_hooks_and_writes_nothing(self):
        self.record(small_case())
        before = self.path.stat().st_mtime_ns, list(self.folder.iterdir())
        with (
            mock.patch.object(nn.Module, "register_forward_hook", side_effect=AssertionError),
            mock.patch.object(nn.Module, "register_forward_pre_hook", side_effect=AssertionError),
            mock.patch.object(torch.Tensor, "register_hook", side_effect=AssertionError),
        ):
            self.passes(small_case())
        self.assertEqual((self.path.stat().st_mtime_ns, list(self.folder.iterdir())), before)


class CannotCompareTest(CoreTest):
    def test_a_missing_golden_gives_the_command_and_is_not_recorded(self):
        with self.assertRaisesRegex(GoldenError, r"My net has no golden .* goldens\.record\(case, "):
            goldens.check(small_case(name="My net"), self.path)
        self.assertFalse(self.path.exists())

    def test_lanes_that_do_not_exist(self):
        self.record(small_case())
        for lane, message in (
            ({"dtype": torch.float16}, "fp16 was never recorded"),
            ({"dtype": torch.int32}, "not a lane's dtype"),
            ({"dtype": "fp32"}, "not a lane's dtype"),
            ({"device": "gpu"}, "not a device"),
            ({"autocast": True}, "autocast lanes exist in"),
        ):
            with self.assertRaisesRegex(GoldenError, message):
                goldens.check(small_case(), self.path, **lane)

    def test_the_users_errors_are_short_and_say_where(self):
        self.record(small_case())
        for case, message in (
            (small_case(lambda: 1 / 0), r"model\(\) raised ZeroDivisionError.*test_checking.py, line"),
            (small_case(inputs=lambda: 1 / 0), r"inputs\(\) raised ZeroDivisionError"),
            (applied(lambda x: x.view(7)), "forward pass in cpu fp32 raised RuntimeError"),
            (applied(lambda x: x.exp().add_(1)), "backward pass in cpu fp32 raised"),
            (small_case(lambda: None), r"model\(\) returned a NoneType\. Return the module"),
            (small_case(inputs=lambda: [torch.ones(8)]), r"inputs\(\) returned a list"),
            (Case("Meta", lambda: nn.Linear(8, 8, device="meta"), lambda: torch.ones(8)), "has no values yet"),
        ):
            with self.assertRaisesRegex(GoldenError, message) as caught:
                goldens.check(case, self.path)
            self.assertNotIn("\n", str(caught.exception))
