"""Training loops and decoders that were recorded on the CPU, in the CUDA lanes."""

from dataclasses import replace

import torch

import goldens
from goldens.spec.lanes import DTYPES
from suite.unit.decoding.test_decoding import decoder, top_p
from suite.unit.support.cases import CoreTest
from suite.unit.support.loops import OWN_AUTOCAST, WITH_DROPOUT

ALL = list(DTYPES.values())


class TrainingTest(CoreTest):
    def test_a_loop_with_dropout_and_a_scaler_passes_and_its_bugs_are_placed(self):
        right = replace(WITH_DROPOUT, steps=3)
        self.record(right.case(), ALL)
        for dtype in ALL:
            for optimiser in ("plain", "fused"):
                form = replace(right, optimiser=optimiser, checkpointing=True).case(same_as=right.case())
                self.assertEqual(self.verdict("ok", form, dtype, device="cuda").blind, 0)
        for bug, place in {
            "clipping before unscaling": (0, "gradients", None),
            "a repeated batch": (2, "data", None),
            "a norm's epsilon": (0, "forward", "norm"),
        }.items():
            result = goldens.check(replace(right, bug=bug).case(), self.path, "cuda", torch.float16)
            self.assertEqual((result.step, result.stage, result.culprit), place, result)

    def test_own_autocast_and_calibration(self):
        right = replace(OWN_AUTOCAST, steps=2)
        self.record(right.case(), [torch.float16], calibrate="cuda")
        self.verdict("ok", right.case(), torch.float16, device="cuda")
        result = self.verdict("structure", replace(right, bug="autocast is off").case(), torch.float16, device="cuda")
        self.assertIn("no longer runs under autocast", str(result))


class DecodingTest(CoreTest):
    def test_sampling_chooses_the_cpus_tokens(self):
        self.record(decoder(top_p), ALL)
        for dtype in ALL:
            self.verdict("ok", decoder(top_p), dtype, device="cuda")
        self.assertEqual(self.verdict("math", decoder(top_p, eps=1e-3), device="cuda").culprit, "norm")
