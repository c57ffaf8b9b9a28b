"""The stream is part of the file format: if a literal here must change, every released golden breaks."""

import hashlib
import unittest
from functools import partial
from statistics import NormalDist

import numpy as np
import torch
from torch import nn

from goldens.numerics import stream
from goldens.run.executors.eager import upstream_gradient
from goldens.run.subject.weights import seed_tensor
from suite.unit.support.cases import portable


def splitmix64(state, count):
    for _ in range(count):
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def digest(values):
    return hashlib.sha256(np.asarray(values, dtype="<f8").tobytes()).hexdigest()[:12]


def seeded(name, *shape):
    tensor = torch.empty(shape)
    seed_tensor(tensor, name, 0)
    return tensor


PINNED = {
    "rand": (lambda: torch.rand(999), "eeee822a2fdc"),
    "uniform_": (lambda: torch.empty(999).uniform_(-0.3, 0.7), "61c5fd348592"),
    "randn": (lambda: torch.randn(70_001), "6b1612ec9658"),
    "normal_": (lambda: torch.empty(999).normal_(0.1, 0.02), "799cf7851df8"),
    "randint": (lambda: torch.randint(-5, 50_000, (999,)), "a634a3d38865"),
    "randperm": (lambda: torch.randperm(999), "74c7f2ff8ddb"),
    "dropout": (lambda: nn.functional.dropout(torch.ones(999), 0.5), "ec19a6ff41f3"),
    "exponential_": (lambda: torch.empty(999).exponential_(2), "9aa7774bbcc7"),
    "multinomial": (lambda: torch.multinomial(torch.arange(1.0, 51), 20), "a2e9a1e62db9"),
    "trunc_normal_": (lambda: nn.init.trunc_normal_(torch.empty(999), std=0.5, a=-1, b=1), "21e4e5398278"),
    "matrix": (lambda: seeded("fc.weight", 30, 20), "12d2dd1bfbd8"),
    "kernel": (lambda: seeded("conv.weight", 4, 3, 5, 5), "7e6a31a34953"),
    "experts": (lambda: seeded("moe.up", 4, 6, 10), "805e70bfc870"),
    "gain": (lambda: seeded("norm.weight", 99), "dc0638d583a1"),
    "bias": (lambda: seeded("fc.bias", 99), "acfff57262d9"),
    "upstream": (lambda: upstream_gradient("logits", torch.empty(9, 99), 0), "c1de2cd739b1"),
}


class StreamTest(unittest.TestCase):
    def test_words_are_splitmix64(self):
        self.assertEqual(stream.words(0, 0, 2).tolist(), [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4])
        for key in (1, 1234567, 2**63, 2**64 - 1):
            self.assertEqual(stream.words(key, 0, 100).tolist(), list(splitmix64(key, 100)))

    def test_a_key_is_the_start_of_a_sha256(self):
        self.assertEqual(stream.key_of("abc"), 0xEACF018FBF1678BA)
        self.assertEqual(stream.key_of("a", 1), stream.key_of("a\x001"))

    def test_derived_values_follow_their_definitions(self):
        words = list(splitmix64(7, 50))
        halves = [half for word in words for half in (word % 2**32, word >> 32)]
        self.assertEqual(stream.uniform(7, 0, 100).tolist(), [(half >> 8) / 2**24 for half in halves])
        self.assertEqual(stream.signed(7, 0, 100).tolist(), [((half >> 8) / 2**23 + 1) % 2 - 1 for half in halves])
        self.assertEqual(stream.open_uniform(7, 0, 100).tolist(), [(half + 0.5) / 2**32 for half in halves])
        self.assertEqual(stream.integers(7, 0, 50, -3, 10).tolist(), [word % 13 - 3 for word in words])

    def test_a_value_depends_only_on_its_position(self):
        for values in (stream.words, stream.uniform, stream.signed, partial(stream.integers, low=0, high=99)):
            for start in (1, 2, 7):
                self.assertEqual(values(3, start, 5).tolist(), values(3, 0, 12)[start : start + 5].tolist())

    def test_fill_crosses_blocks_in_logical_order(self):
        filled = stream.fill(torch.empty(301, 299).T, partial(stream.uniform, 5))
        self.assertTrue(np.array_equal(filled.reshape(-1), stream.uniform(5, 0, 301 * 299)))

    def test_another_c_library_would_round_the_normal_knots_alike(self):
        scaled = stream.exact_normal_knots() * stream.KNOT_GRID
        clearance = np.abs(scaled - np.floor(scaled) - 0.5) / np.spacing(np.abs(scaled).clip(1))
        self.assertGreater(clearance.min(), 1000)
        self.assertEqual(digest(np.round(scaled)), "431641fe85fe")

    def test_the_table_follows_the_normal_distribution(self):
        points = np.linspace(0.01, 0.99, 99)
        exact = [NormalDist().inv_cdf(point) for point in points]
        self.assertLess(np.abs(stream.normal_quantile(points) - exact).max(), 1e-3)

    def test_draws_and_weights_are_pinned(self):
        for name, (draw, expected) in PINNED.items():
            with portable():
                values = draw()
            with self.subTest(name):
                self.assertEqual(digest(values.tolist()), expected)
