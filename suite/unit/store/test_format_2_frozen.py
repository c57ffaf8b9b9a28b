"""Goldens of format 2 open and pass. Neither these files nor their models may ever change."""

import hashlib
import unittest

import torch
from torch import nn

import goldens
from goldens.spec.lanes import DTYPES
from suite.unit.store.test_format_1 import HERE


class Derived(nn.Module):
    """Has each kind of state that the second seeding rules derive."""

    def __init__(self, slope):
        super().__init__()
        self.table = nn.Embedding(20, 32, padding_idx=0)
        self.register_buffer("features", torch.randn(32, 32) / 6)
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(32, 16))
        self.slope = slope

    def forward(self, tokens):
        hidden = self.table(tokens) @ self.features
        return self.head((hidden * self.slope).tanh())


def model_case(slope=1.0):
    return goldens.Case("Derived", lambda: Derived(slope), lambda: torch.arange(20))


def loop_case(rate=0.01):
    def loop(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
        for x in torch.randn(3, 16, 8):
            loss = (model(x) - x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield {"loss": loss}

    return goldens.Case("Loop", lambda: nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)), loop=loop)


FILES = {
    "derived.h5": (model_case, "16a64af36c42ffcaedc0b1cf33755ed4b0e69218cb7645a6b5687025af802ab1"),
    "loop.h5": (loop_case, "829b8efd958d46766341bec36f8b0227a5fbdf9e9de90052e6ffe037d61fa8e5"),
}


class Frozen(unittest.TestCase):
    def test_the_files_are_the_ones_first_written_and_pass_in_every_lane(self):
        for name, (build, digest) in FILES.items():
            self.assertEqual(hashlib.sha256((HERE / name).read_bytes()).hexdigest(), digest)
            for dtype in DTYPES.values():
                result = goldens.check(build(), HERE / name, dtype=dtype)
                self.assertTrue(result, str(result))

    def test_their_steps_and_fingerprints_still_serve(self):
        self.assertTrue(goldens.check(model_case(), HERE / "derived.h5", dtype=torch.float16).segmented)
        result = goldens.check(model_case(slope=1.001), HERE / "derived.h5")
        self.assertEqual((result.verdict, result.operation), ("math", "mul"))
        result = goldens.check(loop_case(rate=0.02), HERE / "loop.h5")
        self.assertEqual((result.step, result.stage), (0, "hyperparameters"))
