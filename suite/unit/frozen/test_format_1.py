"""Goldens written by the first release open and pass. Neither these files nor their models may ever change."""

import hashlib
import unittest
from pathlib import Path

import torch
from torch import nn

import goldens
from goldens.store.files import load

HERE = Path(__file__).parent


class Frozen(nn.Module):
    """Reaches all that the format fixes: each kind of draw, weight, value, key and sketch."""

    def __init__(self, slope=1.0):
        super().__init__()
        self.slope = slope
        self.table = nn.Embedding(3000, 24)
        self.head = nn.Linear(24, 3000, bias=False)
        self.head.weight = self.table.weight
        self.conv = nn.Conv1d(24, 24, 3, padding=1)
        self.norm = nn.BatchNorm1d(24)
        self.experts = nn.Parameter(nn.init.trunc_normal_(torch.empty(2, 24, 24), std=0.2))
        self.gate = nn.Parameter(torch.rand(()) + 0.5)
        self.unused = nn.Parameter(torch.randn(3))
        self.dropout = nn.Dropout(0.25)
        self.norm.register_forward_hook(lambda module, args, output: output * self.slope)

    def forward(self, tokens, noise, order):
        x = self.norm(self.conv((self.table(tokens) + noise).mT)).mT.tanh()
        x = self.dropout(x[:, order] @ self.experts) * self.gate
        scores = x[..., :8].masked_fill(tokens[..., None] % 3 == 0, float("-inf"))
        return {"logits": self.head(x), "a/b": (scores, None), "ids": tokens.repeat(1, 40), "size": len(tokens)}


def inputs():
    return {"tokens": torch.randint(0, 3000, (2, 12)), "noise": torch.randn(2, 12, 24) / 4, "order": torch.randperm(12)}


def case(weights, slope=1.0):
    return goldens.Case(
        "Frozen", lambda: Frozen(slope), inputs, train=True, weights=weights, budget=4000, autocast=True
    )


DIGESTS = {
    "seeded": "e7ab7dd527089620263e774a2026ee4125942fd4e68220cbb7c64c65b3364a0b",
    "keep": "08daa5c6ca17c2ef69f7fd374c954e24b7d06f8f39949988376d37548100276c",
}


class Format1(unittest.TestCase):
    def test_the_files_are_the_ones_first_written(self):
        for weights, digest in DIGESTS.items():
            self.assertEqual(hashlib.sha256((HERE / f"{weights}.h5").read_bytes()).hexdigest(), digest)

    def test_every_lane_passes(self):
        lanes = [(dtype, False) for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)]
        for weights in DIGESTS:
            for dtype, autocast in [*lanes, (torch.bfloat16, True)]:
                with self.subTest(weights=weights, dtype=dtype, autocast=autocast):
                    result = goldens.check(case(weights), HERE / f"{weights}.h5", dtype=dtype, autocast=autocast)
                    self.assertEqual((result.verdict, result.notes), ("ok", []), str(result))

    def test_their_traces_still_name_a_culprit(self):
        for weights in DIGESTS:
            result = goldens.check(case(weights, slope=1.001), HERE / f"{weights}.h5")
            self.assertEqual((result.verdict, result.culprit), ("math", "norm"))

    def test_calibrations_and_timings_open_too(self):
        golden = load(HERE / "seeded.h5")
        self.assertIn("cpu fp16", golden.bounds)
        self.assertEqual(golden.timings, {"Example CPU": {"cpu fp32 forward": [0.5, 0.49, 0.51]}})
