"""The fp64 lane is true fp64 on CUDA, though some of torch's CUDA kernels are not."""

from unittest import mock

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import goldens
from goldens.run.dispatch.cuda_fp64 import FORMULAS
from goldens.run.dispatch.precision import true_fp64
from suite.pretend_cuda import is_active
from suite.pretend_cuda.tools import playing
from suite.unit.support.cases import CoreTest
from suite.unit.support.folders import small_case

SIXTH = torch.tensor(1 / 6, dtype=torch.float32).item()


def hardsigmoid(x):
    return (x + 3).clamp(0, 6) * SIXTH


def weight_norm_with_sqrtf(v, g, dim=0):
    norms = torch.norm_except_dim(v, 2, dim).float().to(v.dtype)
    return v * g / norms, norms


AS_ON_A_GPU = {
    "hardsigmoid": hardsigmoid,
    "hardsigmoid_": lambda x: x.copy_(hardsigmoid(x)),
    "hardsigmoid_backward": lambda grad, x: grad * (x.abs() < 3) * SIXTH,
    "hardswish": lambda x: x * hardsigmoid(x),
    "hardswish_": lambda x: x.mul_(hardsigmoid(x)),
    "_weight_norm_interface": weight_norm_with_sqrtf,
}

LAYERS = {
    "hardswish": nn.Hardswish,
    "hardswish_": lambda: nn.Hardswish(inplace=True),
    "hardsigmoid": nn.Hardsigmoid,
    "hardsigmoid_": lambda: nn.Hardsigmoid(inplace=True),
    "weight norm": lambda: weight_norm(nn.Linear(8, 6)),
    "weight norm on the last dimension": lambda: weight_norm(nn.Conv1d(4, 4, 3), dim=2),
}


class Fp64Test(CoreTest):
    def test_kernels_with_fp32_steps_keep_fp64s_tolerances(self):
        for name, layer in LAYERS.items():
            case = small_case(
                lambda layer=layer: nn.Sequential(nn.Linear(8, 8), layer()), lambda: 3 * torch.randn(4, 8)
            )
            self.record(case, force=True)
            with self.subTest(name), playing(AS_ON_A_GPU if is_active() else {}):
                result = self.verdict("ok", case, torch.float64, device="cuda")
                self.assertLess(max(finding.error for finding in result.findings), 1e-14)
                if is_active():
                    with mock.patch.dict(FORMULAS, clear=True):
                        result = goldens.check(case, self.path, "cuda", torch.float64)
                    self.assertGreater(max(finding.error for finding in result.findings), 1e-9)

    def test_an_out_argument_is_written(self):
        x = torch.linspace(-4, 4, 9, dtype=torch.float64)
        out = x.new_empty(9, device="cuda")
        with true_fp64():
            self.assertIs(torch.ops.aten.hardswish.out(x.cuda(), out=out), out)
        torch.testing.assert_close(out.cpu(), nn.functional.hardswish(x), rtol=1e-15, atol=0)
