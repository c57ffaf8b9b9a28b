"""Goldens of format 4 open and pass. Neither these files nor their models may ever change."""

import hashlib
import unittest

import torch
from torch import nn

import goldens
from goldens.spec.lanes import DTYPES
from goldens.store.files import load
from suite.unit.store.test_format_1 import HERE
from suite.unit.support.cases import scaled_gradient

DIGESTS = {
    "two_outputs": "2871f934248f9a6d671a5317966ebe3805ac4bd922d082ed4e87a4624786a97b",
    "checkpoint": "457bed7c3227b3735638c04d4f31a61bd55321e51b34c3fca0f67e40461ac746",
}


class TwoOutputs(nn.Module):
    def __init__(self, gives_both, factor):
        super().__init__()
        self.body, self.head = nn.Linear(16, 16), nn.Linear(16, 4)
        self.gives_both, self.factor = gives_both, factor

    def forward(self, x):
        hidden = scaled_gradient(self.body(x), self.factor).tanh()
        return {"logits": self.head(hidden)} | ({"hidden": hidden} if self.gives_both else {})


def two_outputs(gives_both=True, factor=1.0):
    return goldens.Case("TwoOutputs", lambda: TwoOutputs(gives_both, factor), lambda: torch.randn(12, 16))


def checkpoint(slope=0.1):
    """It was recorded as if it were large, and its first weight is big enough to have no fingerprint."""

    def model():
        return nn.Sequential(nn.Linear(256, 256), nn.LeakyReLU(slope), nn.Linear(256, 4))

    return goldens.Case("Checkpoint", model, lambda: torch.randn(4, 256), budget=0)


class Frozen(unittest.TestCase):
    def test_the_files_are_the_ones_first_written_and_pass_in_every_lane(self):
        for name, case in (("two_outputs", two_outputs()), ("checkpoint", checkpoint())):
            self.assertEqual(hashlib.sha256((HERE / f"{name}.h5").read_bytes()).hexdigest(), DIGESTS[name])
            for dtype in DTYPES.values():
                result = goldens.check(case, HERE / f"{name}.h5", dtype=dtype)
                self.assertTrue(result, str(result))

    def test_the_main_outputs_gradients_still_serve(self):
        results = [goldens.check(two_outputs(False, factor), HERE / "two_outputs.h5") for factor in (1.0, 1.001)]
        self.assertEqual([result.numbers for result in results], ["same", "changed"])

    def test_a_checkpoints_fingerprints_still_serve(self):
        self.assertTrue(load(HERE / "checkpoint.h5").rules.checkpoint)
        result = goldens.check(checkpoint(0.11), HERE / "checkpoint.h5")
        self.assertEqual((result.culprit, result.operation), ("1", "leaky_relu"))
