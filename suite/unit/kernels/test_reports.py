"""The verdict on a wrong kernel, and where its report says that the errors are."""

import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import goldens
from goldens import assert_matches
from suite.unit.kernels.test_assertion import DTYPES, AssertionTest, double, randn


def outside_torch(function):
    """A kernel that takes any dtype, and computes in NumPy's fp32."""
    return lambda x: torch.from_numpy(function(x.float().numpy()).astype(np.float32)).to(x.dtype)


def scaling_backend(factor):
    return lambda graph, examples: lambda *inputs: [output * factor for output in graph(*inputs)]


class VerdictTest(AssertionTest):
    def test_a_kernel_that_computes_in_less_than_fp64_is_called_math_only_for_wrong_math(self):
        in_half = outside_torch(lambda x: x.astype(np.float16).cumsum(-1)[:, -1])
        one_short = outside_torch(lambda x: x[:, 8:].sum(-1))
        for dtype in DTYPES[:2]:
            for x in (torch.randn(32, 600), torch.rand(32, 600), torch.rand(32, 9000)):
                with self.subTest(dtype=dtype, shape=x.shape):
                    arguments = (lambda x: x.sum(-1), x.to(dtype))
                    self.fails("the numbers changed.*computes in less.*narrow dtype", in_half, *arguments)
        self.fails("the math changed", one_short, lambda x: x.sum(-1), torch.rand(32, 600).half())

    def test_a_kernel_with_no_fp64_form_is_tried_in_fp32(self):
        def scaled(x, nonsense):
            assert nonsense or x.dtype is not torch.float64
            return x * (1000 if x.dtype is torch.float64 else 2.1)

        def running_sum(x):
            return sum(x.unbind()) * (1000 if x.dtype is torch.float64 else 1)

        for dtype in DTYPES:
            for nonsense in (False, True):
                self.fails("the math changed", scaled, lambda x, _: x * 2, (randn(8, 8, dtype=dtype), nonsense))
        self.fails("the numbers changed.*narrow dtype", running_sum, lambda x: x.sum(0), randn(256, 64))

    def test_a_miscompiled_result_is_wrong_math(self):
        self.addCleanup(torch.compiler.reset)
        for dtype, factor in {torch.float32: 1.00002, torch.bfloat16: 1.02}.items():
            right, wrong = (torch.compile(lambda x: x.sin(), backend=scaling_backend(f)) for f in (1, factor))
            x = randn(16, 16, dtype=dtype).detach()
            self.passes(right, torch.sin, x)
            self.fails(r"compiled\]: the math changed.*eager passes", wrong, torch.sin, x)


class RegionsTest(AssertionTest):
    def test_the_report_says_where_the_errors_lie(self):
        everything = slice(None)
        for words, shape, place in [
            (r"\[:, 64:75\] of \[6, 75\]: the last partial block of columns", (6, 75), (everything, slice(64, None))),
            (r"\[1:6, :\].*every row after the first", (6, 75), slice(1, None)),
            (r"\[:, 2, :, :\].*one head", (2, 4, 9, 8), (everything, 2)),
            (r"\[:, :, 3, :\].*one head", (2, 9, 4, 8), (everything, everything, 3)),
            ("every column after the first block of 32", (6, 96), (everything, slice(32, None))),
            ("one column in every 2", (6, 16), (everything, slice(1, None, 2))),
            ("the last batch; the first row", (3, 5, 8), (2, 0)),
        ]:
            wrong = torch.zeros(shape, dtype=torch.bool)
            wrong[place] = True
            with self.subTest(words):
                self.fails(words, lambda x, wrong=wrong: x * 2 + wrong, double, randn(*shape))

    def test_an_error_throughout_names_no_region(self):
        with self.assertRaises(AssertionError) as caught:
            assert_matches(lambda x: x * 2.1, double, randn(6, 75))
        self.assertNotIn("only in", str(caught.exception))

    def test_an_exception_is_placed_in_the_kernel_and_not_in_triton(self):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "__init__.py")
            file.write_text(
                "class InterpreterError(Exception): ...\n"
                "def arange(): raise ValueError('not a power of 2')\n"
                "def launch(kernel):\n"
                "    try: kernel()\n"
                "    except Exception as error: raise InterpreterError(repr(error)) from error\n"
            )
            triton = SimpleNamespace(**runpy.run_path(str(file), run_name="triton.runtime"))

        def kernel():
            triton.arange()

        place = rf"raised ValueError: not a power of 2 \(test_reports.py, line {kernel.__code__.co_firstlineno + 1}\)"
        with mock.patch.dict(sys.modules, triton=triton), self.assertRaisesRegex(goldens.GoldenError, place):
            assert_matches(lambda x: triton.launch(kernel), double, randn(8))
