import itertools
import math
from dataclasses import replace

import numpy as np
import torch
from torch import nn

import goldens
from goldens import Case
from goldens.base.errors import DamagedGolden, GoldenError, ImpossibleLane, Refused
from goldens.store.files import load, save
from suite.unit.support.cases import CoreTest, applied, lossy, scaled_gradient
from suite.unit.support.folders import WIDE, small_case

TIMINGS = {"another machine": {"cpu fp32 forward": [1.0, 0.9, 1.1]}}


class RefusalTest(CoreTest):
    def refuses(self, message, case, dtypes=WIDE):
        self.assertRaisesRegex(Refused, message, goldens.record, case, self.path, dtypes)
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_what_must_be_declared(self):
        for allow, function, message in (
            ("nan", lambda x: x.masked_fill(torch.arange(8) == 1, math.nan), "output holds NaN"),
            ("zeros", lambda x: x * 0, "every output is zero"),
            ("overflow", lambda x: (x, x.detach() * 1e6), "fp16 lane overflows"),
        ):
            with self.subTest(allow):
                self.refuses(message, applied(function), None)
                self.record(applied(function, allow=[allow]), None)
                self.passes(applied(function, allow=[allow]), (torch.float32, torch.float16))
                self.verdict("math", applied(lambda x, function=function: function(x.log()), allow=[allow]))
                self.path.unlink()

    def test_no_outputs(self):
        self.refuses("returned no values", applied(lambda x: None))

    def test_a_run_that_cannot_be_repeated(self):
        calls = itertools.count(1)
        self.refuses("two runs give different values", applied(lambda x: x * next(calls)))
        self.refuses("input 0", small_case(inputs=lambda: torch.from_numpy(np.random.default_rng().random((4, 8)))))

    def test_a_lane_that_can_judge_nothing(self):
        case = Case("Cancelling", lambda: lambda x: (x + 1e4) - 1e4, lambda: torch.randn(99), gradients="none")
        self.refuses("zeros would pass for every tensor", case, [torch.bfloat16])

    def test_tensors_that_a_lane_cannot_judge_are_counted(self):
        case = Case("Cancelling", lambda: lambda x: (x + 1e4) - 1e4, lambda: torch.randn(99))
        self.record(case, [torch.bfloat16])
        self.assertIn("bf16 cannot judge 1 of 2", str(self.recording))
        self.assertIn("zeros would pass for 1 of 2", str(self.verdict("ok", case, torch.bfloat16)))

    def test_a_half_lane_that_cannot_run_is_left_out_unless_it_was_asked_for(self):
        case = applied(lambda x: torch.linalg.inv(x[:, :4]))
        self.assertRaisesRegex(GoldenError, "cpu fp16", goldens.record, case, self.path, [torch.float16])
        self.assertEqual(self.record(case, None).precisions, ["fp64", "fp32"])
        self.assertRaisesRegex(ImpossibleLane, "no fp16 lane", goldens.check, case, self.path, dtype=torch.float16)
        self.record(case, None)
        self.assertEqual(self.recording.status, "unchanged")


class PolicyTest(CoreTest):
    def setUp(self):
        super().setUp()
        self.case = applied(torch.sigmoid)
        golden = self.record(self.case)
        self.assertEqual(self.recording.status, "new")
        bounds = golden.tolerances | {"cuda fp32": golden.tolerances["fp32"]}
        save(replace(golden, tolerances=bounds, timings=TIMINGS), self.path)
        self.before = self.path.read_bytes()

    def test_a_golden_that_still_passes_stays_byte_for_byte(self):
        for case in (self.case, applied(lambda x: 1 / (1 + torch.exp(-x)))):
            self.record(case)
            self.assertEqual((self.recording.status, self.path.read_bytes()), ("unchanged", self.before))

    def test_while_the_truth_stands_other_machines_measurements_stay(self):
        for reason, record in (
            ("forced", lambda: self.record(self.case, force=True)),
            ("the module calls differ", lambda: self.record(applied(nn.Sigmoid()))),
            ("the options differ", lambda: self.record(replace(self.case, budget=0))),
            ("the lanes differ", lambda: self.record(self.case, None)),
        ):
            self.path.write_bytes(self.before)
            golden = record()
            self.assertIn(reason, str(self.recording))
            self.assertEqual((golden.timings, "cuda fp32" in golden.tolerances), (TIMINGS, True))

    def test_a_new_truth_says_what_changed_and_what_was_dropped(self):
        golden = self.record(applied(torch.tanh))
        self.assertEqual(
            (self.recording.status, golden.timings, list(golden.tolerances)), ("changed", {}, ["fp64", "fp32"])
        )
        for words in ("values changed", "dropped the calibration of cuda.", "dropped the timings on another"):
            self.assertIn(words, str(self.recording))
        self.passes(applied(torch.tanh))

    def test_lost_precision_needs_its_own_flag(self):
        worse = applied(lambda x: lossy(x).sigmoid())
        for flags in ({}, {"force": True}):
            self.assertRaisesRegex(Refused, "accept_precision=True", self.record, worse, **flags)
        self.assertEqual(self.path.read_bytes(), self.before)
        self.record(worse, accept_precision=True)
        self.assertIn("WIDENED", str(self.recording))
        self.passes(worse)

    def test_losing_the_fp64_truth_needs_the_flag_too(self):
        def narrow(x):
            assert x.dtype is not torch.float64
            return x.sigmoid()

        self.assertRaisesRegex(Refused, "fp64 lane would be lost", self.record, applied(narrow))

    def test_a_dry_run_writes_nothing(self):
        self.record(applied(torch.tanh), dry_run=True)
        self.assertEqual((self.recording.status, self.path.read_bytes()), ("changed", self.before))
        self.assertEqual(goldens.record(self.case, self.folder / "new" / "a.h5", WIDE, dry_run=True).status, "new")
        self.assertEqual(list(self.folder.iterdir()), [self.path])

    def test_a_damaged_golden_is_replaced_only_by_force(self):
        self.path.write_bytes(self.before[:-1])
        self.assertRaises(DamagedGolden, self.record, self.case)
        self.record(self.case, force=True)
        self.passes(self.case)

    def test_a_model_that_raises_leaves_the_old_golden(self):
        self.assertRaises(GoldenError, self.record, applied(lambda x: 1 / 0), force=True)
        self.assertEqual(self.path.read_bytes(), self.before)


class CalibrationTest(CoreTest):
    def case(self, function):
        return replace(applied(function), reference=applied(torch.sin).model)

    def test_it_adds_a_devices_noise_without_touching_the_truth(self):
        def noisy_sine(x):
            return x.sin() + 25 * torch.finfo(x.dtype).eps * (x.detach() * 1e3).sin()

        noisy = self.case(noisy_sine)
        old = self.record(noisy)
        self.assertRegex(str(self.verdict("precision", noisy)), r"calibrate='cpu'\)$")
        new = self.record(noisy, calibrate="cpu")
        self.assertIn("WIDENED cpu fp32", str(self.recording))
        self.assertEqual(new.tolerances["fp32"], old.tolerances["fp32"])
        self.assertEqual(new.tensors["output"].values.tolist(), old.tensors["output"].values.tolist())
        self.passes(noisy)

    def test_a_bug_in_one_lane_is_absorbed_only_when_asked_twice(self):
        bugs = {
            torch.float32: lambda x: lossy(x).sin(),
            torch.float16: lambda x: scaled_gradient(x, 1.1 if x.dtype is torch.float16 else 1).sin(),
        }
        for dtype, function in bugs.items():
            with self.subTest(dtype):
                buggy, dtypes = self.case(function), (torch.float64, dtype)
                self.record(buggy, dtypes, force=True)
                before = self.path.read_bytes()
                self.assertIn("looks like a bug", str(self.verdict("precision", buggy, dtype)))
                with self.assertRaisesRegex(Refused, "looks like a bug.*calibrate='cpu', accept_precision=True"):
                    self.record(buggy, dtypes, calibrate="cpu")
                self.assertEqual(self.path.read_bytes(), before)
                self.record(buggy, dtypes, calibrate="cpu", accept_precision=True)
                self.passes(buggy, dtypes)

    def test_it_absorbs_no_change_of_the_math(self):
        self.record(self.case(torch.sin))
        self.assertRaisesRegex(Refused, "more than rounding", self.record, self.case(torch.tanh), calibrate="cpu")
        self.assertNotIn("cpu fp32", load(self.path).tolerances)

    def test_calibrating_again_changes_nothing(self):
        for _ in range(2):
            self.record(applied(torch.sin), calibrate="cpu")
        self.assertEqual(self.recording.status, "unchanged")
