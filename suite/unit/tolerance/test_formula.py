"""The tolerance formula, on numbers that are given by hand."""

import math
import random
import unittest

import torch

from goldens.numerics.segment_error import NO_ERROR, SegmentError
from goldens.numerics.summary import UNBOUNDED, Gap, Summary
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import BF16, FP32, FP64, Lane
from goldens.tolerance.results import LaneNoise, measured_tolerances, result_tolerance
from goldens.tolerance.segments import Response, segment_tolerance

EPS = torch.finfo(torch.float32).eps


def tensor(norm=10.0, size=100, dtype="float64"):
    return Summary((size,), dtype, norm=norm)


def allowed(errors, truth=None, precision=FP32, **noise):
    lane = Lane("cpu", precision)
    known = LaneNoise([Gap(error, 0.0) for error in errors], torch.finfo(lane.dtype).eps, **noise)
    return result_tolerance(truth or tensor(), known, lane)


class Results(unittest.TestCase):
    def test_it_is_four_times_the_worst_error_and_256_times_in_fp64(self):
        self.assertEqual(allowed([1e-4, 3e-4]).distance, 4 * 3e-4)
        self.assertEqual(allowed([1e-13], precision=FP64).distance, 256 * 1e-13)

    def test_a_lucky_run_still_gets_one_rounding(self):
        self.assertEqual(allowed([0.0]).distance, 4 * EPS / 2 * 10)

    def test_related_tensors_only_ever_widen_it(self):
        self.assertEqual(allowed([1e-4], expected=1e-3).distance, 4e-3)
        self.assertEqual(allowed([1e-4], expected=1e-6).distance, 4e-4)

    def test_a_zero_gradient_is_judged_on_the_scale_of_the_others(self):
        self.assertEqual(allowed([0.0], tensor(0.0), zero_beside=8.0).distance, 4 * EPS / 2 * 8)
        self.assertEqual(allowed([1e-3], tensor(0.0), zero_beside=8.0).distance, 4 * 16 * 1e-3)

    def test_a_wide_tolerance_still_limits_the_scale_unless_the_tensor_is_small(self):
        self.assertEqual(allowed([2.0], precision=BF16), Gap(8.0, 2.5))
        self.assertEqual(allowed([2.0], tensor(size=4), precision=BF16), Gap(8.0, math.inf))

    def test_a_tensor_that_came_and_went_is_not_judged(self):
        self.assertEqual(allowed([0.0, math.inf]), UNBOUNDED)

    def test_integers_are_exact_unless_a_run_changed_some(self):
        steady, flipping = Key(Kind.OUTPUT, "0"), Key(Kind.OUTPUT, "1")
        truth = dict.fromkeys([steady, flipping], tensor(dtype="int64"))
        found = measured_tolerances(truth, {steady: [Gap(0, 0)], flipping: [Gap(2, 0)]}, Lane("cpu", FP32), None)
        self.assertEqual([found[steady].distance, found[flipping].distance], [0, 8])

    def test_it_covers_every_measured_error_and_scales_with_the_tensor(self):
        rng = random.Random(0)
        for _ in range(200):
            norm, errors = 10 ** rng.uniform(-6, 6), [10 ** rng.uniform(-9, 0) for _ in range(3)]
            found = allowed([norm * error for error in errors], tensor(norm)).distance
            self.assertGreaterEqual(found, norm * max(errors))
            self.assertAlmostEqual(found / norm / allowed(errors, tensor(1.0)).distance, 1)


class Segments(unittest.TestCase):
    def test_an_exact_segment_gets_the_floor_and_a_small_one_four_times_that(self):
        self.assertEqual(segment_tolerance(NO_ERROR, None, Response(), 100), (1.5, 0.75, 12.0))
        self.assertEqual(segment_tolerance(NO_ERROR, None, Response(), 4), (6.0, 3.0, 48.0))

    def test_each_figure_is_twice_its_recorded_error_above_the_floor(self):
        self.assertEqual(segment_tolerance(SegmentError(2.0, 0.1, 7.0), None, Response(), 100), (4.0, 0.75, 14.0))

    def test_an_accurate_kernel_is_held_below_the_floor(self):
        own = SegmentError(0.2, 0.0, 0.5)
        self.assertEqual(segment_tolerance(NO_ERROR, own, Response(), 100), (0.6, 0.52, 6.0))

    def test_a_flip_widens_it_and_mere_curvature_does_not(self):
        smooth = SegmentError(1.0, 0.0, 1.0)
        curved, flipped = (Response(smooth, SegmentError(size, 0.0, size)) for size in (0.9, 30.0))
        self.assertEqual(segment_tolerance(NO_ERROR, None, curved, 100), (1.5, 0.75, 12.0))
        self.assertEqual(segment_tolerance(NO_ERROR, None, flipped, 100), (30.0, 30.0, 30.0))
