"""Goldens written by the first release open and pass. Neither these files nor their models may ever change."""

import hashlib
import unittest
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

import goldens
from goldens.store.files import load

HERE = Path(__file__).parent / "frozen"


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


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.norm = nn.Linear(8, 16), nn.Linear(8, 16), nn.BatchNorm1d(16)

    def forward(self, x):
        return self.norm(self.up(x) * self.gate(x).sigmoid())


class FusedGated(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.both, self.norm = nn.Linear(8, 32), nn.BatchNorm1d(16)
        self.both.register_forward_hook(lambda module, args, output: output * slope)

    def forward(self, x):
        return self.norm(nn.functional.glu(self.both(x)))


def reference_case(slope=1.0):
    def weight_map(weights):
        return {
            f"both.{part}": torch.cat([weights[f"up.{part}"], weights[f"gate.{part}"]]) for part in ("weight", "bias")
        }

    return goldens.Case(
        "Fused", lambda: FusedGated(slope), lambda: torch.randn(12, 8), True, reference=Gated, weight_map=weight_map
    )


class Magnitude(nn.Module):
    """Clears the sign bit of a copy, which has no fp64 form."""

    def forward(self, x):
        bits = x.detach().float().contiguous().view(torch.int32) & 0x7FFFFFFF
        return x * bits.view(torch.float32).to(x.dtype)


def fp32_truth_case(slope=1.0):
    def model():
        net = nn.Sequential(nn.Linear(8, 16), Magnitude(), nn.Linear(16, 16))
        net[0].register_forward_hook(lambda module, args, output: output * slope)
        return net

    return goldens.Case("Bits", model, lambda: torch.randn(12, 8))


DIGESTS = {
    "seeded": "e7ab7dd527089620263e774a2026ee4125942fd4e68220cbb7c64c65b3364a0b",
    "keep": "08daa5c6ca17c2ef69f7fd374c954e24b7d06f8f39949988376d37548100276c",
    "reference": "566f0ae528112a3dfd29ad6143424003258c058875d7cb68035625732cd4d4f2",
    "fp32_truth": "c6106818f2ba13c1b4d23168dbedf4e663ca467a23e026badc286f903950fd1b",
}
CASES = {
    "seeded": (partial(case, "seeded"), "math", "norm"),
    "keep": (partial(case, "keep"), "math", "norm"),
    "reference": (reference_case, "math", "both"),
    "fp32_truth": (fp32_truth_case, "changed", "0"),
}
"""For each file: its case, and the verdict and culprit of a wrong slope."""


class Format1(unittest.TestCase):
    def test_the_files_are_the_ones_first_written(self):
        for weights, digest in DIGESTS.items():
            self.assertEqual(hashlib.sha256((HERE / f"{weights}.h5").read_bytes()).hexdigest(), digest)

    def test_every_lane_passes(self):
        for name, (build, _, _) in CASES.items():
            lanes = [(dtype, False) for dtype in (torch.float32, torch.float16, torch.bfloat16)]
            lanes += [(torch.float64, False)] * (name != "fp32_truth") + [(torch.bfloat16, True)] * build().autocast
            for dtype, autocast in lanes:
                with self.subTest(name, dtype=dtype, autocast=autocast):
                    result = goldens.check(build(), HERE / f"{name}.h5", dtype=dtype, autocast=autocast)
                    self.assertEqual((result.verdict, len(result.notes)), ("ok", 1), str(result))
                    self.assertRegex(result.notes[0], "older rules.* To add them: .*force=True")

    def test_their_traces_still_name_a_culprit(self):
        for name, (build, verdict, culprit) in CASES.items():
            with self.subTest(name):
                result = goldens.check(build(slope=1.001), HERE / f"{name}.h5")
                self.assertEqual((result.verdict, result.culprit), (verdict, culprit))

    def test_they_tell_whether_the_numbers_changed_with_the_structure(self):
        def upgraded(slope):
            def build():
                model = Frozen(slope)
                model.register_forward_hook(lambda module, args, output: output | {"new": module.gate * 2})
                return model

            return replace(case("seeded"), model=build)

        same, changed = (goldens.check(upgraded(slope), HERE / "seeded.h5") for slope in (1.0, 1.001))
        self.assertEqual((same.numbers, changed.numbers, changed.culprit), ("same", "changed", "norm"))
        self.assertIn("too old to give the line", str(changed))

    def test_calibrations_and_timings_open_too(self):
        golden = load(HERE / "seeded.h5")
        self.assertIn("cpu fp16", golden.tolerances)
        self.assertEqual(golden.timings, {"Example CPU": {"cpu fp32 forward": [0.5, 0.49, 0.51]}})
