"""Summaries that are made on a CUDA device are the CPU's, and cost one read."""

import math
import random
import unittest
from unittest import mock

import numpy as np
import torch

from goldens.numerics.sketch import BLOCK
from goldens.numerics.summary import WHOLE, Request, summarise_all
from goldens.numerics.transfer import to_host
from suite.pretend_cuda.tools import counting, stand_in_only

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
OTHERS = (torch.complex64, torch.int64, torch.uint8, torch.bool, torch.float8_e4m3fn)


def random_request(seed):
    choose = random.Random(seed).choice
    dtype, size = choose(FLOATS * 2 + OTHERS), choose([0, 1, 300, 4097, 9000, BLOCK, BLOCK + 1, 3 * BLOCK + 5])
    values = torch.randn(size, generator=torch.Generator().manual_seed(seed)).mul(9).to(dtype)
    if dtype in FLOATS and size:
        for _ in range(choose([0, 0, 1, 5])):
            lowest = torch.finfo(dtype).min
            values[choose(range(size))] = choose([math.nan, math.inf, -math.inf, lowest, 0.99 * lowest])
    return Request(values, choose([WHOLE, 16, 256, 256]), choose([True, False]), choose([True, False]))


def on_device(requests, view=lambda tensor: tensor):
    return {key: request._replace(tensor=view(request.tensor.cuda())) for key, request in requests.items()}


class SummariesTest(unittest.TestCase):
    def assert_same(self, found, expected):
        self.assertEqual(list(found), list(expected))
        for key, summary in expected.items():
            for field in ("shape", "dtype", "buckets", "non_finite"):
                self.assertEqual(getattr(found[key], field), getattr(summary, field), (key, field))
            self.assertTrue(math.isclose(found[key].norm, summary.norm, rel_tol=1e-12), key)
            self.assertEqual(found[key].values.dtype, summary.values.dtype)
            exact = not summary.inexact or not summary.buckets
            allowed = 0 if exact else 1e-13 * np.abs(summary.values).max()
            np.testing.assert_allclose(found[key].values, summary.values, rtol=0, atol=allowed, err_msg=str(key))

    def test_random_tensors_get_the_cpus_summaries(self):
        requests = {seed: random_request(seed) for seed in range(120)}
        # Low stacks make tensors span several of them.
        with mock.patch("goldens.numerics.stacked._FEWEST_ROWS", 3):
            self.assert_same(summarise_all(on_device(requests)), summarise_all(requests))

    def test_strides_do_not_matter(self):
        requests = {b: Request(torch.arange(200_000.0).view(400, 500), b, norm=True) for b in (WHOLE, 256)}
        for view in (lambda t: t.T, lambda t: t[:, ::2], lambda t: t[:1].expand(300, 500), lambda t: t[3:4, 7]):
            expected = {key: request._replace(tensor=view(request.tensor)) for key, request in requests.items()}
            self.assert_same(summarise_all(on_device(requests, view)), summarise_all(expected))

    def test_the_tensors_are_left_as_they_were(self):
        values = torch.arange(9000.0, dtype=torch.float64).index_fill(0, torch.tensor(3), -1e308)
        requests = on_device({0: Request(values, 256, masks=True)})
        summarise_all(requests)
        self.assertTrue(torch.equal(requests[0].tensor.cpu(), values))

    @stand_in_only
    def test_many_tensors_take_one_read_and_non_finite_ones_a_second(self):
        requests = on_device({n: Request(torch.ones(n * 300), 256 * (n % 2), True, True) for n in range(60)})
        with counting() as counts:
            summarise_all(requests)
        self.assertEqual(counts.reads, 1)
        self.assertLess(counts.launches, len(requests))
        for request in list(requests.values())[1:]:
            request.tensor[0] = math.nan
        with counting() as counts:
            summarise_all(requests)
        self.assertEqual(counts.reads, 2)

    def test_reading_back_keeps_shapes_and_dtypes_across_groups(self):
        tensors = [torch.arange(n).to(dtype) for n in (0, 1, 7, 99) for dtype in FLOATS + OTHERS[:-1]]
        tensors.append(torch.tensor(2.5))
        with mock.patch("goldens.numerics.transfer._GROUP_BYTES", 100):
            found = to_host([tensor.cuda() if index % 5 else tensor for index, tensor in enumerate(tensors)])
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)
