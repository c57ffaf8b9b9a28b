"""Lanes get their verdicts on a device that has no fp64, or no room for it."""

from dataclasses import replace

import torch
from torch import nn

import goldens
from goldens.base.errors import GoldenError, ImpossibleLane
from goldens.qualify.trials import SPECIMENS
from suite.pretend_cuda.tools import stand_in_only, with_free_memory, without_fp64
from suite.unit.support.cases import CoreTest

FP64, FP32, FP16 = torch.float64, torch.float32, torch.float16


def with_fault(case, site, size, dtype=None):
    """The case with one module's output too large: on the device, in `dtype` alone, or else everywhere."""

    def hook(module, args, output):
        return output * (1 + size) if dtype is None or (output.is_cuda and output.dtype is dtype) else output

    def model():
        built = case.model()
        built.get_submodule(site).register_forward_hook(hook)
        return built

    return replace(case, model=model)


@stand_in_only
class WithoutFp64Test(CoreTest):
    def run(self, result=None):
        with without_fp64():
            return super().run(result)

    def test_a_model_with_dropout(self):
        case = replace(SPECIMENS["dropout"].case, autocast=False)
        self.record(case, [FP64, FP32, FP16])
        self.verdict("ok", case, FP32, device="cuda")
        self.assertTrue(self.verdict("ok", case, FP16, device="cuda").segmented)
        lossy = self.verdict("precision", with_fault(case, "up", 0.004, FP16), FP16, device="cuda")
        self.assertEqual(lossy.culprit, "up")
        self.assertIn("made on the CPU", str(lossy))
        wrong = self.verdict("math", with_fault(case, "down", 0.001), FP32, device="cuda")
        self.assertEqual((wrong.culprit, wrong.operation), ("down", "mul"))
        self.assertRaisesRegex(ImpossibleLane, "has no fp64", goldens.check, case, self.path, "cuda", FP64)
        goldens.record(replace(case, dtypes=[FP64, FP32, FP16]), self.path, calibrate="cuda")
        self.verdict("ok", case, FP16, device="cuda")

    def test_a_loop(self):
        case = SPECIMENS["fused_adamw"].case
        self.record(case, [FP32, FP16])
        for dtype in (FP32, FP16):
            self.verdict("ok", case, dtype, device="cuda")
        self.assertEqual(self.verdict("math", with_fault(case, "up", 0.001), device="cuda").culprit, "up")

    def test_a_decoder(self):
        case = replace(SPECIMENS["decoder"].case, autocast=False)
        self.record(case, [FP32, FP16])
        for dtype in (FP32, FP16):
            self.verdict("ok", case, dtype, device="cuda")
        self.verdict("math", with_fault(case, "scores.head", 0.001), device="cuda")


@stand_in_only
class WithoutRoomTest(CoreTest):
    def assert_judged_within(self, size, case):
        self.record(case, [FP64, FP16])
        with with_free_memory(size):
            self.assertTrue(self.verdict("ok", case, FP16, device="cuda").segmented)
            self.assertEqual(
                self.verdict("precision", with_fault(case, "1", 0.004, FP16), FP16, device="cuda").culprit, "1"
            )
            self.assertRaisesRegex(GoldenError, "out of memory", goldens.check, case, self.path, "cuda", FP64)

    def test_weights_that_fit_in_half_precision_only(self):
        def model():
            return nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 32))

        self.assert_judged_within(7 * 2**20, goldens.Case("Wide", model, lambda: torch.randn(16, 1024)))

    def test_activations_that_fit_only_if_none_is_kept(self):
        def model():
            return nn.Sequential(*(nn.Linear(64, 64) for _ in range(24)))

        case = goldens.Case("Long", model, lambda: torch.randn(2048, 64), gradients="none")
        self.assert_judged_within(3 * 2**20, case)
