"""Kernels as people write them: a device need not run fp64 or fp32, and its fp64 need not be true."""

from functools import partial
from unittest import mock

import torch
from torch import nn

import goldens
from goldens import GoldenError
from goldens.base.errors import ImpossibleLane
from suite.unit.support.cases import CoreTest

FP64, FP32, FP16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16


class Kernel(nn.Module):
    """tanh, with a CUDA path that takes only some dtypes."""

    def __init__(self, dtypes=(FP32, FP16, BF16), on_cpu=True, half_scale=1.0):
        super().__init__()
        self.dtypes, self.on_cpu, self.half_scale = dtypes, on_cpu, half_scale

    def forward(self, x):
        if not (x.dtype in self.dtypes if x.is_cuda else self.on_cpu):
            raise NotImplementedError(f"no kernel for {x.dtype} on {x.device.type}")
        return x.tanh() * (self.half_scale if x.is_cuda and x.dtype is FP16 else 1)


class LikeTriton(Kernel):
    """Takes fp64 tensors and computes in fp32, out of torch's sight."""

    def forward(self, x):
        y = super().forward(x)
        if x.is_cuda and x.dtype is FP64:
            rounded = y.detach().cpu().numpy().astype("float32").astype("float64")
            y = y + (torch.from_numpy(rounded).to(y.device) - y.detach())
        return y


def net(kernel):
    return nn.Sequential(nn.Linear(8, 16), kernel(), nn.Linear(16, 16))


def case_of(kernel, **options):
    return goldens.Case("Net", partial(net, kernel), lambda: torch.randn(24, 8), **options)


def cuda_only(dtypes=(FP32, FP16, BF16), **options):
    return case_of(partial(Kernel, dtypes, False, **options), reference=partial(net, nn.Tanh), devices=["cuda"])


def without_gpu():
    return mock.patch("torch.cuda.is_available", return_value=False)


class LanesThatCanRun(CoreTest):
    def assert_skips(self, case, dtype):
        with self.assertRaisesRegex(ImpossibleLane, "no kernel for"):
            goldens.check(case, self.path, "cuda", dtype)

    def test_a_cuda_path_without_fp64_is_calibrated(self):
        for dtypes in ([FP32, FP16], None):
            golden = self.record(case_of(Kernel), dtypes, calibrate="cuda", force=True)
            self.assertLessEqual({"cuda fp32", "cuda fp16"}, golden.tolerances.keys())
            self.verdict("ok", case_of(Kernel), FP16, device="cuda")
        self.assert_skips(case_of(Kernel), FP64)
        self.verdict("ok", case_of(Kernel), FP64)

    def test_its_fp64_lane_skips_without_calibration_too(self):
        self.record(case_of(Kernel), None)
        self.assert_skips(case_of(Kernel), FP64)

    def test_a_lane_that_must_run_never_skips(self):
        self.record(case_of(Kernel), None)
        for case, dtype in (
            (case_of(partial(Kernel, ())), FP64),
            (case_of(partial(Kernel, (FP16,))), FP32),
            (case_of(partial(Kernel, (FP32, BF16))), FP16),
            (case_of(Kernel, dtypes=[FP64, FP32]), FP64),
        ):
            with self.assertRaisesRegex(GoldenError, "no kernel for") as caught:
                goldens.check(case, self.path, "cuda", dtype)
            self.assertNotIsInstance(caught.exception, ImpossibleLane)

    def test_a_half_only_kernel_records_with_and_without_the_device(self):
        case = cuda_only([FP16, BF16])
        for has_device in (False, True):
            for dtypes in ([FP16], None):
                with self.subTest(has_device=has_device, dtypes=dtypes):
                    self.path.unlink(missing_ok=True)
                    with mock.patch("torch.cuda.is_available", return_value=has_device):
                        self.record(case, dtypes)
                    self.assertTrue(self.verdict("ok", case, FP16, device="cuda").segmented)
                    faulty = self.verdict("changed", cuda_only([FP16], half_scale=1.02), FP16, device="cuda")
                    self.assertEqual(faulty.culprit, "1")
            self.assert_skips(case, FP64)
            self.assert_skips(case, FP32)

    def test_a_golden_from_a_gpu_is_up_to_date_on_a_laptop(self):
        with without_gpu():
            self.record(cuda_only(), None)
        self.assert_skips(cuda_only(), FP64)
        self.assertTrue(self.record(cuda_only(), None).model_ran)
        with without_gpu():
            self.record(cuda_only(), None)
        self.assertEqual(self.recording.status, "unchanged")

    def test_fp64_that_is_only_fp32_is_never_math(self):
        every = (FP64, FP32, FP16)
        for dtypes in (every, (FP64, FP16)):
            self.record(case_of(partial(LikeTriton, every)), dtypes)
            result = self.verdict("ok", case_of(partial(LikeTriton, every)), FP64, device="cuda")
            self.assertIn("only as accurate as fp32", str(result))
            faulty = case_of(partial(LikeTriton, every, half_scale=1.02))
            self.assertEqual(self.verdict("precision", faulty, FP16, device="cuda").culprit, "1")
            self.assertEqual(self.verdict("math", case_of(nn.Sigmoid), FP64, device="cuda").culprit, "1")
