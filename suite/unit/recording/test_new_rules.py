"""The rules that recording chooses for a model: eval mode, upstream factors and padding rows."""

import shutil

import numpy as np
import torch
from torch import nn

import goldens
from goldens.spec.rules import LATEST_RULES
from goldens.store.files import load
from suite.unit.store.test_format_1 import HERE
from suite.unit.store.test_format_2_frozen import model_case
from suite.unit.support.cases import CoreTest, Wired, applied, scaled_gradient
from suite.unit.support.folders import small_case


def normed(prepare):
    def build():
        model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.BatchNorm1d(8)), nn.Linear(8, 4))
        prepare(model)
        return model

    return small_case(build, train=True)


class EvalMode(CoreTest):
    def test_a_part_in_eval_mode_stays_there_and_is_named(self):
        self.record(normed(lambda model: model[1].eval()))
        self.assertIn("left in eval mode, where it stays: module 1\n", f"{self.recording}\n")
        self.verdict("math", normed(nn.Module.train))

    def test_a_whole_model_in_eval_mode_trains(self):
        self.record(normed(nn.Module.eval))
        self.passes(normed(nn.Module.train))


class SmallOutputs(CoreTest):
    def case(self, gain, reduce=torch.mean):
        def wiring(model, x):
            wide = model.layer(x)
            return wide, reduce(scaled_gradient(wide, gain).square())

        return small_case(lambda: Wired(wiring, layer=nn.Linear(8, 512)), lambda: torch.randn(64, 8), stepwise=False)

    def test_a_mean_beside_a_large_output_has_its_gradient_checked_in_half_precision(self):
        self.assertGreater(self.record(self.case(1), None).rules.upstream["1"], 16)
        for dtype in (torch.float16, torch.bfloat16):
            self.verdict("ok", self.case(1), dtype)
            self.verdict("math", self.case(0.7), dtype)
        self.record(self.case(1), None, force=True)
        self.assertNotIn("values changed", str(self.recording))

    def test_a_sum_needs_no_factor(self):
        self.assertEqual(self.record(self.case(1, torch.sum)).rules.upstream, {})


class PaddingRows(CoreTest):
    def case(self, depth):
        def build():
            blocks = [nn.Sequential(nn.RMSNorm(8, eps=1e-8), nn.Linear(8, 8, bias=False)) for _ in range(depth)]
            return nn.Sequential(nn.Embedding(12, 8, padding_idx=3), *blocks)

        return small_case(build, lambda: torch.arange(12))

    def test_the_row_stays_zero_unless_norms_blow_its_gradient_up(self):
        for depth, filled in ((0, False), (3, True)):
            golden = self.record(self.case(depth), None, force=True)
            self.assertEqual((golden.rules.fills_padding, len(golden.precisions)), (filled, 4))
            self.passes(self.case(depth), (torch.float64, torch.float16))


class HiddenRounding(CoreTest):
    def test_fp32_arithmetic_in_numpy_may_differ_in_its_last_bits(self):
        def case(sine):
            def through_numpy(x):
                return torch.from_numpy(sine(x.detach().float().numpy().astype(np.float32))).to(x.dtype)

            return applied(lambda x: x + through_numpy(x))

        self.record(case(np.sin))
        self.assertIn("outside torch rounds output to fp32", str(self.recording))
        self.passes(case(lambda x: 2 * np.sin(x / 2) * np.cos(x / 2)))
        self.verdict("math", case(lambda x: np.sin(x) * 1.001))

    def test_kinks_and_ties_are_not_taken_for_it(self):
        for function in (
            torch.relu,
            lambda x: x.round() + x,
            lambda x: x.topk(2).values,
            lambda x: (50 * x).softmax(1),
        ):
            self.record(applied(function), force=True)
            self.assertNotIn("outside torch", str(self.recording))


class OlderRules(CoreTest):
    def test_a_golden_keeps_them_until_forced_and_says_what_it_lacks(self):
        shutil.copy(HERE / "derived.h5", self.path)
        self.assertRegex(str(goldens.check(model_case(), self.path)), "ok; .*older rules.*force=True")
        self.assertEqual((self.record(model_case(), None).rules.version, self.recording.status), (2, "unchanged"))
        self.assertIn("older rules", str(self.recording))
        self.record(model_case(), None, force=True)
        self.assertEqual(load(self.path).rules.version, LATEST_RULES)
        self.assertNotIn("older rules", str(goldens.check(model_case(), self.path)))
