"""Goldens of format 3 open and pass. Neither this file nor its model may ever change."""

import hashlib
import unittest

import torch
from torch import nn

import goldens
from goldens.spec.lanes import DTYPES
from goldens.store.files import load
from suite.unit.store.test_format_1 import HERE

PATH = HERE / "as_written.h5"
DIGEST = "369bceafaf8d6a06dc4d57384c1d0f2e2a779ef8b4868049421add5bcce109c1"


class AsWritten(nn.Module):
    """Has all that the third rules add: a loaded weight, a small output, a write and another path under no_grad."""

    def __init__(self, slope):
        super().__init__()
        self.body, self.head = nn.Linear(16, 16, bias=False), nn.Linear(16, 64)
        self.body.load_state_dict({"weight": torch.eye(16).roll(1, 0) / 2})
        self.slope = slope

    def forward(self, x, counts):
        counts.add_(1)
        hidden = self.body(x)[None]
        logits = self.head(nn.functional.scaled_dot_product_attention(hidden, hidden, hidden)[0])
        if not torch.is_grad_enabled():
            logits = logits * (2 * self.slope)
        return {"logits": logits, "loss": logits.square().mean()}


def case(slope=1.0):
    return goldens.Case("AsWritten", lambda: AsWritten(slope), lambda: (torch.randn(20, 16)[4:], torch.arange(3)))


class Frozen(unittest.TestCase):
    def test_the_file_is_the_one_first_written_and_passes_in_every_lane(self):
        self.assertEqual(hashlib.sha256(PATH.read_bytes()).hexdigest(), DIGEST)
        for dtype in DTYPES.values():
            result = goldens.check(case(), PATH, dtype=dtype)
            self.assertTrue(result, str(result))

    def test_its_rules_open_whole(self):
        golden = load(PATH)
        self.assertEqual((golden.rules.kept, list(golden.writes)), ({"body.weight"}, ["1"]))
        self.assertGreater(golden.rules.upstream["loss"], 1)

    def test_its_truth_under_no_grad_still_serves(self):
        self.assertIn("only under torch.no_grad()", str(goldens.check(case(slope=1.001), PATH)))
