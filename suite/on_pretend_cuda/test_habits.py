"""Correct models pass where a GPU's kernels differ from the CPU's by design, and faults beside them still fail."""

import os
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

import goldens
from goldens.base.errors import ImpossibleLane
from goldens.half.shadows import Shadows
from goldens.numerics import stacked
from goldens.numerics.sketch import bucket_table, sign_table
from goldens.numerics.summary import identical, summarise
from goldens.qualify.trials import SPECIMENS, Ending, qualify
from goldens.run.dispatch import disturbance
from goldens.run.dispatch.gpu_habits import OPERATORS, Habit, looking_for_habits, watched_habits
from goldens.run.subject import lane_dtypes
from goldens.spec.lanes import Lane, Precision
from suite.pretend_cuda.tools import playing, stand_in_only, surviving_asserts
from suite.unit.support.cases import CoreTest, applied

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def no_second_look():
    return mock.patch("goldens.run.execution.watched_habits", lambda *_: nullcontext())


def flash_in_fp64():
    return mock.patch("goldens.run.execution.math_attention", nullcontext)


def undisturbed_kernels():
    return mock.patch.object(disturbance.DisturbedKernels, "handle", lambda self, *call: self.mode.call(*call))


@stand_in_only
class QualifyTest(CoreTest):
    def assert_needs(self, name, precision, *undone, count=None):
        """The model's first `count` trials qualify. With the remedy undone, it has an alarm or an error."""

        def trials():
            return islice(qualify(SPECIMENS[name], "cuda", [Precision(precision)]), count)

        self.assertEqual([each for each in trials() if each.ending not in (Ending.PASSED, Ending.CAUGHT)], [])
        with ExitStack() as stack:
            for context in undone:
                stack.enter_context(context)
            self.assertTrue(any(each.ending in (Ending.ALARM, Ending.ERROR) for each in trials()))

    def test_attention(self):
        self.assert_needs("deep_bert", "fp16", flash_in_fp64(), undisturbed_kernels(), count=1)

    def test_fused_adamw(self):
        self.assert_needs("fused_adamw", "fp32", no_second_look())

    def test_capturable_adamw(self):
        self.assert_needs("capturable_adamw", "fp32", no_second_look())

    def test_an_fp64_loop(self):
        def by_atomics(stack, values, buckets):
            columns = torch.arange(values.shape[1], device=values.device)
            signs = sign_table(values.device)[stack.windows[:, None] + columns]
            places = bucket_table(buckets, values.device)[stack.offsets[:, None] + columns]
            return values.new_zeros(len(values), buckets).scatter_add_(1, places, values * signs)

        self.assert_needs("sgd", "fp64", mock.patch.object(stacked._Stack, "sketch", by_atomics), count=2)

    def test_what_autocast_bans(self):
        with mock.patch("goldens.checking.checker.skipping_what_autocast_bans", lambda *_: nullcontext()):
            first = next(qualify(SPECIMENS["probabilities"], "cuda", [Precision.AUTOCAST_BF16]))
        self.assertEqual(first.ending, Ending.ERROR)

    def test_upsampling(self):
        self.assert_needs("upsampling", "bf16", no_second_look())

    def test_running_sum(self):
        self.assert_needs("running_sum", "fp16", no_second_look())

    def test_long_recurrence(self):
        self.assert_needs("long_recurrence", "fp16", no_second_look(), count=1)

    def test_the_encoders_gelu(self):
        self.assert_needs("encoder", "fp32", no_second_look())

    def test_masked_rows(self):
        self.assert_needs("masked_rows", "fp32", no_second_look())

    def test_a_float_mask(self):
        self.assert_needs("float_mask", "fp16", mock.patch.object(lane_dtypes, "_loses_nothing", return_value=False))

    def test_probabilities(self):
        def run(shadows, keep=(), disturbance=None, probes=(), early=False):
            return shadows.run_on(shadows.lane.device, keep, disturbance, probes, early)

        on_device = mock.patch.object(Shadows, "run", run)
        past_one = mock.patch.object(disturbance, "_SHARE_OF_GAP", 1e9)
        with surviving_asserts():
            self.assert_needs("probabilities", "bf16", on_device, past_one, undisturbed_kernels())


def pooled(x):
    places = torch.zeros(len(x), dtype=torch.int64, device=x.device)
    return x.new_zeros(1, x.shape[1]).index_add(0, places, x)


@stand_in_only
class SecondLookTest(CoreTest):
    def test_a_sum_that_the_device_ruins_fails_and_is_named(self):
        case = goldens.Case("Total", lambda: partial(torch.cumsum, dim=0), lambda: torch.rand(2048, 16))
        self.record(case, [BF16])
        self.assertIn("cumsum keeps its running total", str(self.verdict("precision", case, BF16, device="cuda")))

    def test_a_golden_that_was_calibrated_on_the_device_gets_no_second_look(self):
        def case(wide):
            def total(x):
                return (x.float() if wide and x.element_size() == 2 else x).cumsum(0).to(x.dtype)

            return goldens.Case("Total", lambda: total, lambda: torch.randn(1024, 16), dtypes=[FP16])

        self.record(case(wide=True), [FP16])
        self.assertIn("Apart from that", str(self.verdict("ok", case(wide=False), FP16, device="cuda")))
        goldens.record(case(wide=True), self.path, calibrate="cuda")
        self.verdict("precision", case(wide=False), FP16, device="cuda")

    def test_a_golden_with_the_errors_of_flash_attention_in_fp64_passes(self):
        case = replace(SPECIMENS["deep_bert"].case, autocast=False)
        with flash_in_fp64():
            self.record(case, [FP16])
        self.assertTrue(self.verdict("ok", case, FP16, device="cuda").segmented)

    def test_every_operator_in_the_table_exists(self):
        self.assertEqual([n for n in OPERATORS if not any(hasattr(torch.ops.aten, n + end) for end in ("", "_"))], [])

    def test_avoiding_a_habit_keeps_each_result_and_each_write(self):
        def results(x):
            image, written = x.view(2, 2, 4, 4), x.clone()
            written.index_put_((torch.tensor([0, 0], device=x.device),), x, accumulate=True)
            values = [
                pooled(x),
                written,
                x.cumsum(0),
                x.cumsum(0, dtype=FP32),
                x.logcumsumexp(0),
                x.clone().cumprod_(0),
            ]
            values += [functional.interpolate(image, scale_factor=2, mode=mode) for mode in ("bilinear", "bicubic")]
            values += [functional.pad(image, [1] * 4, "reflect"), functional.adaptive_avg_pool2d(image, 3)]
            return [*values, *torch.autograd.grad(sum(value.float().sum() for value in values), x)]

        x = torch.rand(2, 32, generator=torch.Generator().manual_seed(0)).to("cuda", FP16).requires_grad_()
        with looking_for_habits(frozenset(Habit)) as habits, watched_habits(nn.Identity(), Lane.of("cuda", FP16)):
            avoided = results(x)
        self.assertEqual(set(habits.met), {Habit.ATOMICS, Habit.SCAN})
        for found, expected in zip(avoided, results(x), strict=True):
            torch.testing.assert_close(found.cpu(), expected.cpu(), rtol=0.01, atol=0.01)


class ByDesignTest(CoreTest):
    def test_a_lane_that_cuda_autocast_bans_is_skipped_with_the_remedy(self):
        def loss(x):
            return functional.binary_cross_entropy(x.sigmoid(), torch.ones_like(x), reduction="none")

        case = applied(loss, autocast=True)
        self.record(case, [BF16])
        with self.assertRaisesRegex(ImpossibleLane, "binary_cross_entropy_with_logits"):
            goldens.check(case, self.path, "cuda", BF16, autocast=True)
        self.verdict("ok", case, BF16, device="cuda")

    def test_triton_multiplies_in_fp32_during_a_run_only(self):
        seen = set()
        with mock.patch.dict(os.environ, TRITON_F32_DEFAULT="tf32"):
            self.record(applied(lambda x: seen.add(os.environ["TRITON_F32_DEFAULT"]) or x.tanh()))
            self.assertEqual((seen, os.environ["TRITON_F32_DEFAULT"]), ({"ieee"}, "tf32"))

    def test_a_sketch_has_the_same_bits_in_every_call(self):
        values = torch.randn(300_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).cuda()
        for buckets in (16, 256):
            self.assertTrue(identical(summarise(values, buckets), summarise(values, buckets)))

    @stand_in_only
    def test_a_fault_in_a_kernel_that_is_not_in_the_table_gets_no_excuse(self):
        case = applied(lambda x: x.cumsum(0).tanh())
        self.record(case, [FP16])
        with playing({"tanh": lambda x: (x.cpu().tanh() * (1.02 if x.dtype is FP16 else 1)).cuda()}):
            self.assertIn("That is not the cause", str(self.verdict("precision", case, FP16, device="cuda")))
