import math
import unittest
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import torch

from goldens.numerics import stream
from goldens.numerics.scratch import _scratch
from goldens.numerics.sketch import BLOCK, sketch
from goldens.numerics.summary import UNBOUNDED, WHOLE, gap, summarise
from suite.unit.numerics.test_stream import digest, splitmix64


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def distance(first, second, buckets=256):
    return gap(summarise(first, buckets), summarise(second, buckets)).distance


def documented_sketch(values, buckets):
    """docs/methods/format.md, word for word."""
    signs, bucket_of, starts = (
        list(splitmix64(stream.key_of("sketch", part), count))
        for part, count in (("signs", 2 * BLOCK), ("buckets", 2 * BLOCK), ("offsets", 8))
    )
    result = [0] * buckets
    for index, value in enumerate(values):
        block, place = divmod(index, BLOCK)
        window, offset = (starts[2 * block] % BLOCK, starts[2 * block + 1] % BLOCK) if len(values) > BLOCK else (0, 0)
        result[bucket_of[offset + place] % buckets] += value if signs[window + place] >> 63 else -value
    return result


class SketchTest(unittest.TestCase):
    def test_a_small_tensor_has_the_same_summary_by_the_short_way(self):
        for seed, dtype in enumerate([torch.float64, torch.float32, torch.float16, torch.bfloat16] * 4):
            tensor = noise(1 + 7 * seed, 1 + seed, seed=seed).to(dtype).T
            summary = summarise(tensor, 16, masks=True, norm=True)
            self.assertEqual(summary.values.tolist(), sketch(tensor, 16).tolist())
            self.assertAlmostEqual(summary.norm, float(tensor.double().norm()))
            self.assertEqual(summarise(tensor, WHOLE).values.tolist(), tensor.tolist())

    def test_it_is_what_the_format_defines(self):
        for count, buckets in ((BLOCK, 16), (2 * BLOCK + 5, 256)):
            values = torch.arange(count) % 1001
            self.assertEqual(sketch(values.double(), buckets).tolist(), documented_sketch(values.tolist(), buckets))

    def test_a_tensor_that_is_mostly_zeros_has_the_same_sketch_by_the_short_way(self):
        for seed, dtype in enumerate([torch.float64, torch.float32, torch.float16, torch.bfloat16] * 2):
            values = torch.zeros(17 * BLOCK + 100 * seed, dtype=dtype)
            places = (noise(30 * seed, seed=seed) * 1e9).long() % len(values)
            values[places] = (noise(len(places)) * 20).round().to(dtype)
            values[-1] = seed
            with mock.patch("goldens.numerics.sketch._nonzero_runs", return_value=None):
                expected = sketch(values, 256)
            with mock.patch("goldens.numerics.sketch.blocks", side_effect=AssertionError):
                self.assertEqual(sketch(values, 256).tolist(), expected.tolist())
            values[BLOCK + 7] = math.nan
            self.assertEqual(summarise(values, 256).non_finite.nan, 1)

    def test_it_is_pinned(self):
        self.assertEqual(
            sketch(torch.arange(40.0), 16).tolist(),
            [-69, -16, -55, -3, 6, -6, -27, 45, -4, -19, 0, -34, -43, 7, -19, 51],
        )
        self.assertEqual(digest(sketch(torch.arange(200_000.0), 256)), "28539a7106f3")
        self.assertEqual(digest(summarise(torch.arange(-500, 500), 256).values), "32418c23266d")
        odd = torch.tensor([0, math.nan, math.inf, 1, -math.inf, math.inf])
        self.assertEqual(summarise(odd, WHOLE).non_finite, (1, 2, 1, 766069201))

    def test_it_is_linear(self):
        a, b = noise(3 * BLOCK + 1), noise(3 * BLOCK + 1, seed=1)
        torch.testing.assert_close(sketch(2 * a - b, 256), 2 * sketch(a, 256) - sketch(b, 256), rtol=0, atol=1e-10)

    def test_it_estimates_a_distance_within_15_percent(self):
        errors = [noise(size, seed=seed) for size in (300, 5000, 150_000) for seed in range(8)]
        errors += [torch.ones(300_000), torch.arange(100_000.0), noise(256).repeat(1024), torch.eye(512)]
        for error in errors:
            self.assertAlmostEqual(sketch(error, 256).norm().item() / error.norm().item(), 1, delta=0.15)

    def test_one_changed_element_is_seen_in_full(self):
        values = noise(2 * BLOCK + 7).float()
        for index in (0, BLOCK - 1, BLOCK, -1):
            changed = values.clone()
            changed[index] = torch.nextafter(values[index], torch.tensor(9.0))
            self.assertAlmostEqual(distance(values, changed) / (changed - values).max().item(), 1, delta=1e-4)

    def test_swapped_rows_are_seen(self):
        for rows, width in ((8, 256), (64, 4096), (4, BLOCK)):
            values = noise(rows, width)
            for other in (1, 2, rows // 2, rows - 1):
                swapped = values.clone()
                swapped[[0, other]] = values[[other, 0]]
                self.assertAlmostEqual(distance(values, swapped) / (values - swapped).norm().item(), 1, delta=0.2)

    def test_strides_do_not_matter(self):
        views = (noise(300, 500).T, noise(600_000, 2).T, noise(400_001)[::2], noise(1, 999).expand(200, 999))
        for view in (*views, noise(2, BLOCK).T, noise(2, 300, 3, 300).permute(0, 2, 3, 1)):
            self.assertTrue(torch.equal(sketch(view, 256), sketch(view.contiguous(), 256)), view.shape)

    def test_integers_are_compared_exactly_whatever_their_size(self):
        for values in (torch.arange(100_000) + 2**62, torch.zeros(1000, dtype=torch.uint8), torch.ones(999).bool()):
            changed = values.clone()
            changed[77] ^= True
            self.assertEqual(distance(values, values.clone()), 0)
            self.assertEqual(distance(values, changed, WHOLE), 1)
            self.assertIn(distance(values, changed), range(1, 7))

    def test_non_finite_values_must_stay_in_place_and_hide_nothing(self):
        for buckets in (WHOLE, 256):
            for odd in (math.nan, math.inf, -math.inf):
                values = torch.zeros(1000).index_fill(0, torch.tensor(5), odd)
                self.assertEqual(distance(values, values.clone(), buckets), 0)
                self.assertEqual(distance(values, values.roll(1), buckets), math.inf)
                self.assertEqual(distance(values, values.index_fill(0, torch.tensor(9), 3), buckets), 3)

    def test_a_wrong_scale_shows_along_the_truth(self):
        truth = noise(5000)
        found = gap(summarise(truth, 256), summarise(1.5 * truth, 256))
        self.assertAlmostEqual(found.along, found.distance)
        self.assertEqual(gap(summarise(truth, 256), summarise(truth[1:], 256)), UNBOUNDED)


class SharedBuffersTest(unittest.TestCase):
    def test_threads_do_not_disturb_each_other(self):
        tensors = [noise(size, seed=seed) for seed in range(4) for size in (BLOCK, 5 * BLOCK)] * 5
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(partial(sketch, buckets=16), tensors))
        torch.testing.assert_close(together, [sketch(tensor, 16) for tensor in tensors], rtol=0, atol=0)

    def test_a_first_use_in_inference_mode_spoils_no_later_one(self):
        _scratch.cache_clear()
        with torch.inference_mode():
            first = sketch(noise(2 * BLOCK), 16)
        self.assertTrue(torch.equal(first, sketch(noise(2 * BLOCK), 16)))
