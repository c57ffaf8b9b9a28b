import math
import random
import unittest
from unittest import mock

import torch

from goldens.numerics.row_norms import RowMeter, comparable, without_masks
from goldens.numerics.segment_error import segment_error

EPS = torch.finfo(torch.float16).eps


def error_of(truth, found):
    return segment_error(truth, found, torch.float16)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


class StepErrors(unittest.TestCase):
    def test_one_rounding_is_a_fifth_of_an_epsilon_and_never_along_the_truth(self):
        choices = random.Random(0)
        for seed in range(20):
            truth = normal(choices.randint(2, 9), choices.randint(9, 40), choices.randint(3, 70), seed=seed)
            error = error_of(truth, truth.half())
            self.assertAlmostEqual(error.distance, 0.21, delta=0.05)
            self.assertLess(error.along, 0.02)
            self.assertLessEqual(error.row, 0.5)

    def test_a_wrong_scale_is_all_along_the_truth(self):
        truth = normal(64, 32)
        for figure in error_of(truth, truth * (1 + 3 * EPS)):
            self.assertAlmostEqual(figure, 3, places=3)

    def test_masks_and_underflow_are_not_errors(self):
        truth = normal(16, 16)
        found = truth.half()
        truth[0, 0], found[0, 0] = torch.finfo(torch.float64).min, torch.finfo(torch.float16).min
        truth[1, 1], found[1, 1] = -1e9, -math.inf
        self.assertLess(error_of(truth, found).distance, 0.3)
        self.assertLess(error_of(normal(16, 16) * 1e-7, (normal(16, 16) * 1e-7).half()).distance, 0.5)

    def test_the_size_of_the_blocks_changes_nothing(self):
        truth = normal(300, 20)
        with mock.patch.multiple("goldens.numerics.row_norms", _CPU_BLOCK=100, _FEW_ELEMENTS=0):
            in_blocks = error_of(truth, truth.half())
        torch.testing.assert_close(in_blocks, error_of(truth, truth.half()))

    def test_a_run_goes_on_with_exactly_the_values_that_can_be_compared(self):
        choices = random.Random(0)
        for seed in range(40):
            truth = normal(3, 5, seed=seed)
            found = truth.half()
            for tensor, odd in ((truth, (-1e300, 1e30, math.nan)), (found, (math.inf, -math.inf, math.nan))):
                for _ in range(choices.randrange(3)):
                    tensor[choices.randrange(3), choices.randrange(5)] = choices.choice(odd)
            self.assertTrue(torch.equal(comparable(truth, found), (truth.abs() < 1e30) & found.isfinite()))
            expected = torch.where(comparable(truth, found), found, truth)
            torch.testing.assert_close(without_masks(truth, found), expected, rtol=0, atol=0, equal_nan=True)
            self.assertEqual(RowMeter().add(0, truth, found), bool(comparable(truth, found).all()))

    def test_an_error_in_the_one_large_row_is_not_a_wrong_scale(self):
        truth = torch.full((32, 1), 1e-3, dtype=torch.float64)
        truth[5] = 1
        found = truth.clone()
        found[5] *= 1.01
        distance, along, _ = error_of(truth, found)
        self.assertGreater(distance, 10)
        self.assertEqual(along, 0)
