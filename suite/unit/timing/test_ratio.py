import itertools
import math
import random
import unittest
from unittest import mock

import torch

from goldens.base.errors import Unavailable
from goldens.timing.crowding import ThreadTimes
from goldens.timing.gate import gate
from goldens.timing.ratio import Sample, TimeRatio, median_interval, ratio_of_timers, time_ratio


class FakeClock:
    """Time passes only when a workload runs, or when the clock is read."""

    def __init__(self):
        self.now = 0.0
        self.reading_cost = 0.0

    def __call__(self):
        self.now += self.reading_cost
        return self.now

    def workload(self, seconds, first=()):
        costs = itertools.chain(first, itertools.repeat(seconds))

        def run():
            self.now += next(costs)

        return run


def noisy(seconds, rng):
    """A timer on a busy machine: some jitter, and one sample in five loses a time slice."""
    return lambda: seconds * rng.lognormvariate(0, 0.05) + (0.004 if rng.random() < 0.2 else 0)


class TimeRatioTest(unittest.TestCase):
    def setUp(self):
        self.clock = FakeClock()
        patch = mock.patch.multiple("goldens.timing.ratio", perf_counter=self.clock, thread_times=dict)
        patch.start()
        self.addCleanup(patch.stop)

    def test_ratio_is_candidate_over_baseline(self):
        result = time_ratio(self.clock.workload(0.375), self.clock.workload(0.25))
        self.assertEqual(result, TimeRatio(1.5, 1.5, 1.5, 12))
        self.assertEqual(str(result), "1.50x the baseline's time (1.50 to 1.50, 12 pairs)")

    def test_compilation_and_warm_up_stay_out(self):
        result = time_ratio(self.clock.workload(0.125, first=(32, 2, 2)), self.clock.workload(0.25))
        self.assertEqual(result, TimeRatio(0.5, 0.5, 0.5, 12))

    def test_short_calls_are_batched_past_the_clocks_own_cost(self):
        self.clock.reading_cost = 1e-6
        for first in ((), (0, 0.004)):  # An interruption must not pass for a long call.
            result = time_ratio(self.clock.workload(2e-6, first), self.clock.workload(1e-6, first))
            self.assertAlmostEqual(result.ratio, 2, delta=0.01)

    def test_a_fast_side_does_not_batch_the_slow_one(self):
        time_ratio(self.clock.workload(1e-6), self.clock.workload(2))
        self.assertLessEqual(self.clock.now, 16 * 2.001)

    def test_time_spent_waiting_for_cores_is_no_slowdown(self):
        waited = 0.0

        def held_up():
            nonlocal waited
            self.clock.now += 1.0
            waited += 0.75

        def two_threads():
            return {"1": ThreadTimes(self.clock.now, 0), "2": ThreadTimes(self.clock.now - waited, waited)}

        with mock.patch("goldens.timing.ratio.thread_times", two_threads):
            result = time_ratio(held_up, self.clock.workload(0.25), limit=1.1)
        self.assertEqual(result, TimeRatio(4, 1, 4, 12, crowded=True))
        self.assertEqual(gate(result, stored=1.0), "inconclusive")
        self.assertIn("threads waited for cores, so stop other work or set OMP_NUM_THREADS=1", str(result))

    def test_cuda_is_timed_with_events_around_finished_work(self):
        queued = []
        clock = self.clock

        class Event:
            def __init__(self, enable_timing):
                self.enable_timing = enable_timing

            def record(self, stream):
                self.time = clock.now

            def synchronize(self):
                self.finished = True

            def elapsed_time(self, end):
                assert self.enable_timing and end.finished
                return 1000 * (end.time - self.time)

        def synchronize(device):
            self.assertEqual(device, torch.device("cuda:1"))
            while queued:
                clock.now += queued.pop()

        fakes = {"Event": Event, "synchronize": synchronize, "is_available": lambda: True, "current_stream": str}
        with mock.patch.multiple(torch.cuda, **fakes), mock.patch("goldens.timing.ratio.perf_counter", None):
            result = time_ratio(lambda: queued.append(0.5), lambda: queued.append(0.25), device="cuda:1")
        self.assertEqual(result, TimeRatio(2, 2, 2, 12))

    def test_bad_arguments_are_named(self):
        work = self.clock.workload(1)
        with self.assertRaisesRegex(TypeError, "baseline must be a callable"):
            time_ratio(work, torch.ones(1))
        for limit in (0, -1, math.nan):
            with self.assertRaisesRegex(ValueError, "limit"):
                time_ratio(work, work, limit=limit)
        with mock.patch("torch.cuda.is_available", lambda: False), self.assertRaisesRegex(Unavailable, "CUDA"):
            time_ratio(work, work, device="cuda")
        self.assertEqual(self.clock.now, 0)


class RatioOfTimersTest(unittest.TestCase):
    def test_the_advantage_of_going_second_cancels(self):
        costs = itertools.cycle((0.0013, 0.001))
        result = ratio_of_timers(costs.__next__, costs.__next__, limit=1.1)
        self.assertLess(result.low, 1)
        self.assertAlmostEqual(result.ratio, 1, delta=0.04)

    def test_stops_as_soon_as_the_limit_is_decided(self):
        rng = random.Random(0)
        far, near = (ratio_of_timers(noisy(0.001, rng), noisy(0.001, rng), limit=limit) for limit in (10, 1.03))
        self.assertEqual(far.pairs, 12)
        self.assertGreater(near.pairs, 12)
        self.assertLessEqual(near.high, 1.03)

    def test_gives_up_when_the_time_or_the_pairs_run_out(self):
        for seconds, pairs in ((100, 12), (0.25, 20), (1e-4, 1000)):
            samples = itertools.cycle((seconds / 2, seconds * 1.5))
            result = ratio_of_timers(samples.__next__, lambda seconds=seconds: seconds)
            self.assertEqual(result.pairs, pairs)
            self.assertGreater(result.high / result.low, 2)

    def test_a_larger_budget_buys_more_pairs(self):
        samples = itertools.cycle((0.125, 0.375))
        self.assertEqual(ratio_of_timers(samples.__next__, lambda: 0.25, budget_seconds=30).pairs, 60)

    def test_a_busy_machine_hides_no_slowdown_and_fakes_none(self):
        rng = random.Random(0)
        for _ in range(100):
            self.assertLessEqual(ratio_of_timers(noisy(0.001, rng), noisy(0.001, rng), limit=1.1).high, 1.1)
            self.assertGreater(ratio_of_timers(noisy(0.00125, rng), noisy(0.001, rng), limit=1.1).low, 1.1)

    def test_a_baseline_that_waited_for_cores_hides_no_slowdown(self):
        for lost, high in ((0.75, 2), (1, math.inf)):
            result = ratio_of_timers(lambda: 0.5, lambda lost=lost: Sample(1, lost), limit=1.1)
            self.assertEqual((result.low, result.high, result.crowded), (0.5, high, True))

    def test_a_slowdown_beyond_what_waiting_explains_is_decided(self):
        result = ratio_of_timers(lambda: Sample(4, 1), lambda: Sample(1, 0.25), limit=1.1)
        self.assertEqual(gate(result, stored=1.0), "slower")

    def test_impossible_times_are_refused(self):
        for seconds in (0, -1, math.nan, math.inf):
            with self.assertRaisesRegex(ValueError, "positive time"):
                ratio_of_timers(lambda: 1, lambda seconds=seconds: seconds)


class MedianIntervalTest(unittest.TestCase):
    def test_known_ranks(self):
        self.assertEqual(median_interval(range(10)), (-math.inf, math.inf))
        self.assertEqual(median_interval(range(12)), (0, 11))
        self.assertEqual(median_interval(range(40, -1, -1)), (9, 31))

    def test_the_exact_chance_of_ever_missing_the_median_is_under_one_percent(self):
        covered = [1.0]  # By the count of samples below the median, over the runs that have not missed it yet.
        for n in range(1, 1001):
            low, high = median_interval(range(n))
            spread = [(a + b) / 2 for a, b in zip([0, *covered], [*covered, 0], strict=True)]
            covered = [chance if low < below <= high else 0 for below, chance in enumerate(spread)]
        self.assertTrue(0.002 < 1 - sum(covered) < 0.01, 1 - sum(covered))
