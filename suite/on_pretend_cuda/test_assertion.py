"""assert_matches with inputs on a CUDA device."""

import torch
from torch import nn

from suite.pretend_cuda.tools import stand_in_only, without_fp64
from suite.unit.kernels import test_assertion as on_cpu
from suite.unit.kernels.test_assertion_modules import network


def randn(*shape, dtype=torch.float16):
    return on_cpu.randn(*shape, dtype=dtype).detach().cuda().requires_grad_()


class CudaAssertionTest(on_cpu.AssertionTest):
    def test_modules_pass_and_fail_on_the_device(self):
        for dtype in on_cpu.DTYPES:
            x, reference = randn(24, 16, dtype=dtype), network(nn.functional.silu, dtype).cuda()
            self.passes(network(lambda x: x * x.sigmoid(), dtype).cuda(), reference, x, weight_map=dict, stress=True)
            self.fails(
                r"\[cuda .*in module 1", network(nn.functional.gelu, dtype).cuda(), reference, x, weight_map=dict
            )

    def test_the_truth_comes_from_the_cpu_if_the_device_has_no_fp64(self):
        devices = set()

        def reference(x):
            if x.dtype is torch.float64:
                assert not x.is_cuda
                devices.add(x.device.type)
            return on_cpu.norm(x)

        self.passes(on_cpu.norm, reference, randn(9, 33))
        self.fails("missing epsilon", lambda x: on_cpu.norm(x, 0), reference, randn(9, 33), stress=True)
        self.assertEqual(devices, {"cpu"})

    @stand_in_only
    def test_a_device_that_cannot_hold_fp64_is_measured_on_the_cpu(self):
        def chosen(x):
            return x.softmax(-1).topk(2).indices

        with without_fp64():
            for dtype in on_cpu.DTYPES[:2]:
                x, reference = randn(24, 16, dtype=dtype), network(nn.functional.silu, dtype).cuda()
                right, wrong = (network(f, dtype).cuda() for f in (lambda x: x * x.sigmoid(), nn.functional.gelu))
                self.tells_apart(right, wrong, reference, x, weight_map=dict, stress=True)
                self.tells_apart(lambda x: chosen(x.float()), lambda x: chosen(-x), chosen, x)

    def test_the_devices_generator_is_left_as_it_was(self):
        x, before = randn(16, 16), torch.cuda.get_rng_state()
        self.passes(lambda x: nn.functional.dropout(x) * 2, lambda x: nn.functional.dropout(x * 2), x)
        self.assertTrue(torch.equal(torch.cuda.get_rng_state(), before))

    def test_a_result_on_another_device_fails(self):
        self.fails("has device cpu", lambda x: x.cpu() * 2, on_cpu.double, randn(4, 4))
