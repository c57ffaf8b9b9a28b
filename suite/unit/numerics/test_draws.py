"""The stream in torch's int64, which a GPU uses, has the bits of the stream in NumPy."""

import random
import unittest

import numpy as np
import torch

from goldens.numerics import stream
from goldens.numerics.draws import DeviceDraws, HostDraws, float32, words_on_device

CPU = torch.device("cpu")

RECIPES = {
    "uniform": lambda draws: draws.uniform() * float32(0.7) + float32(-0.3),
    "signed": lambda draws: draws.signed() * float32(0.1) + 1.0,
    "open uniform": lambda draws: draws.open_uniform(),
    "mask": lambda draws: draws.uniform() < float32(0.9),
    "upstream": lambda draws: draws.away_from_zero(),
    "normal": lambda draws: draws.normal_quantile(draws.open_uniform()),
    "scaled normal": lambda draws: draws.float32(draws.normal_quantile(draws.open_uniform()) * 0.02 + 0.1),
}


def spans(count):
    generator = random.Random(0)
    for key in (0, 2**63 - 1, 2**63, 2**64 - 1, *(generator.getrandbits(64) for _ in range(count))):
        yield key, generator.getrandbits(generator.randrange(1, 45)), generator.randrange(1, 2000)


class DeviceDrawsTest(unittest.TestCase):
    def assert_same(self, recipe, span):
        found, expected = recipe(DeviceDraws(*span, CPU)).numpy(), recipe(HostDraws(*span))
        self.assertEqual((found.dtype, found.tobytes()), (expected.dtype, expected.tobytes()), span)

    def test_words(self):
        for span in spans(100):
            self.assertTrue(np.array_equal(words_on_device(*span, CPU).numpy().view(np.uint64), stream.words(*span)))

    def test_floating_values(self):
        for name, recipe in RECIPES.items():
            with self.subTest(name):
                for span in spans(30):
                    self.assert_same(recipe, span)

    def test_integers_in_any_range(self):
        generator = random.Random(1)
        ranges = [(0, 1), (0, 2), (-3, 10), (0, 2**63 - 1), (0, 2**63), (-(2**63), 2**63), (-(2**63), -1)]
        for bits in range(1, 64):
            low = -generator.getrandbits(62)
            ranges.append((low, low + 1 + generator.getrandbits(bits)))
        for ends, span in zip(ranges, spans(100), strict=False):
            self.assert_same(lambda draws, ends=ends: draws.integers(*ends), span)
