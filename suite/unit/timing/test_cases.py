import itertools
from unittest import mock

import torch

from goldens import Case
from goldens.spec.lanes import Lane
from goldens.timing.cases import FORWARD, STEP, check_timing, timed
from suite.unit.support.cases import CoreTest
from suite.unit.timing.test_ratio import FakeClock

LANE = Lane("cpu", "fp32")


class TimingCaseTest(CoreTest):
    def setUp(self):
        super().setUp()
        self.clock, self.hardware = FakeClock(), "this machine"
        for patch in (
            mock.patch("goldens.timing.ratio.perf_counter", self.clock),
            mock.patch("goldens.timing.cases.hardware_kind", lambda device: self.hardware),
        ):
            patch.start()
            self.addCleanup(patch.stop)

    def taking(self, forward, backward=1):
        seconds = itertools.cycle(forward if isinstance(forward, list) else [forward])

        def function(x):
            self.clock.now += next(seconds)
            y = x.sin()
            if y.requires_grad:
                y.register_hook(lambda _: self.clock.workload(backward)())
            return y

        return lambda: function

    def case(self, forward, backward=1, limit=None, **options):
        model, reference = self.taking(forward, backward), self.taking(1)
        return Case("Timed", model, lambda: torch.randn(20), reference=reference, timing={"cpu fp32": limit}, **options)

    def gives(self, verdict, words, case, golden, part=FORWARD):
        result = check_timing(case, golden, LANE, part)
        self.assertEqual(result.verdict, verdict, str(result))
        self.assertIn(words, str(result))

    def test_both_passes_are_timed_unless_there_are_no_gradients(self):
        self.assertEqual(timed(self.case(1)), [(LANE, FORWARD), (LANE, STEP)])
        self.assertEqual(timed(self.case(1, gradients="none")), [(LANE, FORWARD)])

    def test_a_stored_ratio_allows_ten_percent_on_its_own_hardware(self):
        golden = self.record(self.case(0.5), timings=True)
        ratios = {"cpu fp32 forward": [0.5] * 3, "cpu fp32 forward+backward": [0.75] * 3}
        self.assertEqual(golden.timings, {"this machine": ratios})
        self.gives("ok", "stored for this machine", self.case(0.54), golden)
        self.gives("slower", "--timings", self.case(0.56), golden)
        self.gives("ok", "stored", self.case(0.5, backward=2), golden)
        self.gives("slower", "stored", self.case(0.5, backward=2), golden, STEP)
        self.hardware = "another"
        self.gives("inconclusive", "no ratio is stored for another", self.case(9), golden)
        self.gives("inconclusive", "9.00x", self.case(9), golden)

    def test_a_declared_limit_applies_everywhere(self):
        golden = self.record(self.case(1), timings=True)
        for self.hardware in ("this machine", "another"):
            self.gives("ok", "declared limit", self.case(0.7, limit=0.8), golden)
            self.gives("slower", "declared limit", self.case(0.9, limit=0.8), golden)

    def test_ratios_are_measured_only_when_asked(self):
        self.assertEqual(self.record(self.case(1)).timings, {})
        stored = self.record(self.case(1), timings=True).timings
        self.assertEqual(self.record(self.case(2), force=True).timings, stored)
        self.hardware = "another"
        timings = self.record(self.case(2), timings=True).timings
        self.assertEqual((timings["this machine"], timings["another"]["cpu fp32 forward"][0]), (*stored.values(), 2))

    def test_noise_decides_nothing_and_is_not_stored(self):
        golden = self.record(self.case([0.5, 2]), timings=True)
        self.assertEqual(golden.timings, {})
        self.assertIn("too unsure", str(self.recording))
        self.gives("inconclusive", "declared limit", self.case([0.5, 2], limit=1), golden)
