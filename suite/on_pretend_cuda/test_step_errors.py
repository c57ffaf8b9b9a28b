"""Steps that are measured together on a CUDA device get the errors that the CPU gives each alone."""

import math
import random
import unittest
from unittest import mock

import torch

from goldens.numerics.row_norms import RowMeter
from goldens.numerics.segment_error import segment_error, segment_errors


def random_pair(seed):
    choose = random.Random(seed).choice
    shape = choose([(), (5,), (9, 16), (40, 16), (3, 4, 5), (2, 30, 20)])
    truth = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    found = (truth * choose([1, 1.01])).to(choose([torch.float16, torch.float32]))
    if shape:
        truth.view(-1)[1], found.view(-1)[1] = choose([(1, 1), (-1e300, -6e4), (2, math.inf), (math.nan, 0)])
    return (truth.mT, found.mT) if len(shape) > 1 and choose([True, False]) else (truth, found)


class StepErrorsTest(unittest.TestCase):
    def test_batches_of_any_size_give_the_cpus_errors_in_order(self):
        pairs = {seed: random_pair(seed) for seed in range(60)}
        expected = [segment_error(truth, found, torch.float16) for truth, found in pairs.values()]
        for block in (700, 2**21):
            meter = RowMeter()
            with mock.patch("goldens.numerics.row_norms._BLOCK", block):
                for seed, (truth, found) in pairs.items():
                    on_device = truth.cuda()
                    meter.add(seed, on_device, found.cuda())
                    on_device.zero_()  # As the fp64 run does, when it takes the lane's values.
                errors = segment_errors(meter.norms(), torch.float16)
            self.assertEqual(list(errors), list(pairs))
            torch.testing.assert_close(list(errors.values()), expected, rtol=1e-6, atol=1e-6)
