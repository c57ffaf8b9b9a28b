"""What goes wrong only on a CUDA device gets an error that names the cause."""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from torch import nn

import goldens
from goldens.base.errors import ModelError
from suite.pretend_cuda.tools import stand_in_only
from suite.unit.support.cases import Applied, CoreTest, applied
from suite.unit.support.folders import small_case


class Masked(nn.Module):
    def __init__(self, used=True):
        super().__init__()
        self.used, self.mask, self.scale = used, torch.arange(8.0), torch.tensor(2.0)

    def forward(self, x):
        return x * self.mask * self.scale if self.used else x


class UnmovedTensorsTest(CoreTest):
    def message(self, case):
        self.record(case, force=True)
        with self.assertRaises(ModelError) as caught:
            goldens.check(case, self.path, "cuda")
        return str(caught.exception)

    def test_the_attribute_in_use_is_named_with_the_fix(self):
        message = self.message(small_case(lambda: nn.Sequential(Masked(False), nn.Linear(8, 8), Masked())))
        self.assertIn("stays on the CPU: 2.mask. Register it: self.register_buffer('mask', ...", message)

    def test_a_tensor_in_a_closure_or_a_partial_is_named(self):
        def closure():
            table = torch.arange(8.0)
            return lambda x: x * table

        self.assertIn("closure stays on the CPU: table.", self.message(small_case(closure)))
        self.assertIn("CPU: other.", self.message(small_case(lambda: partial(torch.mul, other=torch.arange(8.0)))))

    def test_a_tensor_that_forward_makes_gets_other_advice(self):
        self.assertIn("with device=x.device", self.message(applied(lambda x: x * torch.arange(8))))

    def test_a_default_device_follows_the_lane_and_is_put_back(self):
        case = applied(lambda x: x * torch.arange(8) + torch.randn(8))
        self.record(case)
        self.addCleanup(torch.set_default_device, None)
        torch.set_default_device("cuda")
        for device in ("cpu", "cuda"):
            self.verdict("ok", case, device=device)
        self.assertEqual(torch.get_default_device().type, "cuda")
        torch.set_default_device(None)
        sets_it = small_case(lambda: torch.set_default_device("cuda") or Applied(case.model().function))
        self.verdict("ok", sets_it, device="cuda")
        self.assertEqual(torch.get_default_device().type, "cpu")

    def test_a_lazy_model_that_runs_on_cuda_only(self):
        def model():
            return nn.Sequential(nn.LazyLinear(8), Applied(lambda x: x if x.is_cuda else 1 / 0))

        self.record(case := small_case(model, devices=["cuda"]))
        self.verdict("ok", case, device="cuda")


@stand_in_only  # A real crash would spoil every later test.
class LateErrorsTest(CoreTest):
    def failing_later(self, message, lasting, dtype=torch.float32):
        """A case whose kernel returns as usual. The next read raises, and if it is `lasting`, so does every wait."""
        stack, error = ExitStack(), RuntimeError(f"CUDA error: {message}\nCUDA kernel errors might be reported late")
        self.addCleanup(stack.close)

        def kernel(x):
            if x.is_cuda and x.dtype is dtype:
                stack.enter_context(mock.patch.object(torch.Tensor, "cpu", side_effect=error))
                if lasting:
                    stack.enter_context(mock.patch("torch.cuda.synchronize", side_effect=error))
            return x

        return kernel

    def test_a_crash_is_blamed_on_its_model_and_not_on_the_next(self):
        self.record(case := applied(self.failing_later("an illegal memory access was encountered", True)))
        words = "Applied: a kernel of the model crashed in cuda fp32.*illegal memory access.*CUDA_LAUNCH_BLOCKING=1"
        self.assertRaisesRegex(goldens.GoldenError, words, goldens.check, case, self.path, "cuda")
        with self.assertRaisesRegex(goldens.GoldenError, "earlier code in this process crashed cuda"):
            goldens.check(applied(lambda x: x), self.path, "cuda")

    def test_a_crash_is_never_stored_as_a_lane_that_cannot_run(self):
        case = applied(self.failing_later("device-side assert triggered", True, torch.float16), devices=["cuda"])
        self.assertRaisesRegex(goldens.GoldenError, "crashed in cuda fp16", self.record, case, None)
        self.assertFalse(self.path.exists())

    def test_a_launch_that_failed_unchecked_is_the_models_error(self):
        self.record(case := applied(self.failing_later("invalid configuration argument", False)))
        with self.assertRaisesRegex(ModelError, "a kernel of the model failed in cuda fp32.*invalid configuration"):
            goldens.check(case, self.path, "cuda")

    def test_without_triton_a_compiled_check_skips_with_the_reason(self):
        self.record(case := applied(torch.sin))
        with self.assertRaisesRegex(goldens.Unavailable, "needs Triton"):
            goldens.check(case, self.path, "cuda", compiled=True)
