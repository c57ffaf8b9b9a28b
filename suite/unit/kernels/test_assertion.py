"""What assert_matches passes, what it fails, and what it says."""

import collections
import doctest
import unittest
import warnings

import torch
from torch import nn
from torch.nn import functional

import goldens
from goldens import assert_matches
from suite.unit.support.warned import warns

HALF = (torch.float16, torch.bfloat16)
DTYPES = (torch.float32, *HALF)


def randn(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).requires_grad_()


def norm(x, epsilon=1e-6):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()).to(x.dtype)


def double(x):
    return x * 2


def doubling(backward):
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

    Doubling.backward = staticmethod(lambda ctx, upstream: backward(upstream))
    return Doubling.apply


class AssertionTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def passes(self, *arguments, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            self.assertIsNone(assert_matches(*arguments, **options))

    def fails(self, pattern, *arguments, **options):
        with self.assertRaisesRegex(AssertionError, f"(?s){pattern}") as caught:
            assert_matches(*arguments, **options)
        self.assertNotIn("record", str(caught.exception))
        self.assertLessEqual(len(str(caught.exception).splitlines()), 25)

    def tells_apart(self, right, wrong, *arguments, **options):
        self.passes(right, *arguments, **options)
        self.fails("the (math|numbers) changed|precision was lost", wrong, *arguments, **options)


class ValuesTest(AssertionTest):
    def test_the_docstrings_example_runs(self):
        scope = {"torch": torch, "goldens": goldens}
        (examples,), report = doctest.DocTestFinder().find(assert_matches, globs=scope), []
        doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(examples, out=report.append)
        self.assertEqual("".join(report), "")

    def test_a_formula_matches_the_fused_operator_at_any_shape(self):
        def formula(x, weight):
            centred = x - x.mean(-1, keepdim=True)
            return centred * (centred.square().mean(-1, keepdim=True) + 1e-2).rsqrt() * weight

        def fused(x, weight):
            return functional.layer_norm(x, weight.shape, weight, eps=1e-2)

        for seed, shape in enumerate([(1, 1), (3,), (4, 2), (2, 5), (7, 33), (3, 5, 130)]):
            for dtype in (torch.float64, *DTYPES):
                inputs = (randn(*shape, dtype=dtype, seed=seed), randn(shape[-1], dtype=dtype, seed=seed + 9))
                with self.subTest(shape=shape, dtype=dtype):
                    self.passes(fused, formula, inputs)
                    self.passes(formula, fused, inputs)

    def test_a_wrong_scale_fails_in_every_dtype(self):
        for dtype, error in {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 1e-3, HALF[1]: 6e-3}.items():

            def scaled(x, error=error):
                return (x.double().sin() * (1 + error)).to(x.dtype)

            with self.subTest(dtype):
                self.fails("the math changed.*output", scaled, torch.sin, randn(64, 64, dtype=dtype))

    def test_one_wrong_element_in_a_long_vector_is_found(self):
        wrong = torch.arange(70_000) == 69_999
        self.fails(r"worst row.*at \[69999\]", lambda x: x + wrong, torch.clone, randn(70_000))

    def test_a_sum_in_half_precision_is_lost_precision(self):
        def running_sum(x):
            return sum(x.unbind())

        self.fails("precision was lost.*narrow dtype", running_sum, lambda x: x.sum(0), randn(256, 64))
        self.passes(running_sum, lambda x: x.sum(0), randn(1024, 64, dtype=torch.float32))

    def test_a_candidate_may_refuse_other_dtypes(self):
        def half_only(x, factor):
            assert x.dtype is torch.bfloat16
            return x * factor

        self.passes(lambda x: half_only(x, 2), double, randn(8, 8), stress=True)
        self.fails("the numbers changed", lambda x: half_only(x, 2.1), double, randn(8, 8))

    def test_wrong_and_missing_gradients_fail_unless_gradients_are_off(self):
        x = randn(8, 8)
        for pattern, candidate in {
            r"\(backward only\)": doubling(lambda upstream: upstream * 2.1),
            "only the reference gives input_grad 0.*no_grad": lambda x: x.detach() * 2,
            "upstream gradient is not contiguous": doubling(lambda upstream: upstream.as_strided((8, 8), (8, 1)) * 2),
        }.items():
            self.fails(pattern, candidate, double, x)
            self.passes(candidate, double, x.detach())
            with torch.no_grad():
                self.passes(candidate, double, x)

    def test_nan_infinity_and_masks_must_be_in_the_same_places(self):
        x = randn(8, 8)
        self.fails("NaN", lambda x: x.masked_fill(x > 1, torch.nan), torch.clone, x)
        for fill in (lambda x: -torch.inf, lambda x: torch.finfo(x.dtype).min):

            def masked(x, fill=fill):
                return x.masked_fill(x > 1, fill(x))

            self.passes(masked, masked, x)
            self.fails("should be", lambda x: x.masked_fill(x > 1, 0), masked, x)

    def test_integer_complex_and_float8_results_are_compared(self):
        x = randn(32, 16, dtype=torch.float32)
        for right, wrong in [
            (lambda x: x.argmax(1), lambda x: x.argmin(1)),
            (torch.fft.fft, lambda x: torch.fft.fft(x).conj()),
            (lambda x: x.detach().to(torch.float8_e4m3fn), lambda x: (1.5 * x.detach()).to(torch.float8_e4m3fn)),
        ]:
            self.passes(right, right, x)
            self.fails("output", wrong, right, x)

    def test_shapes_and_dtypes_must_agree_unless_outputs_says_how(self):
        x = randn(8, 8)
        self.fails(r"shape \[64\].*outputs=", torch.flatten, torch.clone, x)
        self.fails("dtype torch.float32", lambda x: x.float(), torch.clone, x)
        self.passes(torch.flatten, torch.clone, {"input": x}, outputs=lambda output, inputs: output.view(8, 8))

    def test_a_named_tuple_matches_a_plain_one(self):
        pair = collections.namedtuple("Pair", "sine cosine")
        self.passes(lambda x: (x.sin(), x.cos()), lambda x: pair(x.sin(), x.cos()), randn(8, 8))

    def test_dropout_draws_the_same_mask_on_both_sides(self):
        self.passes(lambda x: functional.dropout(x) * 2, lambda x: functional.dropout(x * 2), randn(16, 16))
        self.fails("output", lambda x: functional.dropout(x, 0.4), functional.dropout, randn(16, 16))

    def test_an_active_autocast_is_the_lane(self):
        inputs = (randn(16, 16, dtype=torch.float32), randn(16, 16, dtype=torch.float32, seed=1))
        with torch.autocast("cpu", torch.bfloat16):
            self.passes(lambda a, b: (b.T @ a.T).T, torch.mm, inputs)
            self.fails("autocast_bf16", lambda a, b: a @ b * 1.05, torch.mm, inputs)

    def test_the_candidate_gets_the_strides_that_were_given(self):
        for x in (randn(4, 8).T, randn(4, 8)[:, ::2], randn(1, 8).expand(4, 8)):
            strides = set()
            self.passes(lambda x, strides=strides: strides.add(x.stride()) or x * 2, double, x)
            self.assertEqual(strides, {x.stride()})


class WritesTest(AssertionTest):
    def test_a_write_to_an_input_fails_even_behind_autograds_back(self):
        def scribbling(x):
            y = x * 2
            x.data.zero_()
            return y

        x = randn(8, 8)
        self.fails("writes to input 0", scribbling, double, x)
        self.passes(scribbling, scribbling, x)
        self.assertTrue(torch.equal(x, randn(8, 8)))

    def test_a_write_to_the_upstream_gradient_fails(self):
        candidate = doubling(lambda upstream: upstream.contiguous().mul_(2))
        self.fails("writes to the upstream gradient of output", candidate, double, randn(8, 8))
        self.passes(candidate, candidate, randn(8, 8))

    def test_a_write_that_only_the_reference_makes_is_named(self):
        with warns(UserWarning, "only the reference writes to input 0"):
            assert_matches(torch.relu, torch.relu_, randn(8, 8))

    def test_what_an_in_place_kernel_writes_is_compared(self):
        def scale(factor):
            return lambda x: (x.mul_(factor), None)[1]

        x = randn(8, 8).detach()
        self.passes(scale(3), scale(3), x)
        self.fails("input 0", scale(3.5), scale(3), x)
        self.fails("the candidate does not", scale(1), scale(3), x)


class StressTest(AssertionTest):
    def test_it_finds_what_randn_does_not_show(self):
        def early_square(x):
            return (x * ((x * x).float().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)

        def bare_softmax(x):
            return (x.float().exp() / x.float().exp().sum(-1, keepdim=True)).to(x.dtype)

        faults = [(lambda x: norm(x, 0), norm, dtype, "missing epsilon") for dtype in HALF]
        faults += [(bare_softmax, lambda x: x.softmax(-1), dtype, "its maximum") for dtype in DTYPES]
        faults += [(early_square, norm, torch.float16, "multiplied by")]
        faults += [(lambda x: x.view(-1).view(x.shape) * 2, double, HALF[0], "raised.*not contiguous")]
        faults += [(lambda x: x.as_strided(x.shape, (33, 1)) * 2, double, HALF[0], "follow their strides")]
        for candidate, reference, dtype, pattern in faults:
            with self.subTest(pattern, dtype=dtype):
                self.passes(candidate, reference, randn(9, 33, dtype=dtype))
                self.fails(pattern, candidate, reference, randn(9, 33, dtype=dtype), stress=True)

    def test_it_leaves_out_inputs_that_the_reference_cannot_take(self):
        for dtype in DTYPES:
            x = randn(9, 33, dtype=dtype)
            self.passes(lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, keepdim=True), x, stress=True)
            self.passes(lambda x: x.view(-1) * 2, lambda x: (x * 2).view(-1), x.flatten()[:1], stress=True)


class BadInputTest(AssertionTest):
    def test_each_mistake_names_its_fix(self):
        x = randn(8, 8)
        for pattern, arguments in {
            "not its result": (x, double, x),
            r"Pass Linear\(\.\.\.\)": (double, nn.Linear, x),
            "inputs is a list": (double, double, [x]),
            "on 'meta'": (double, double, x.to("meta")),
            "returned no values": (double, lambda x: None, x),
            "every output of the reference is NaN": (double, lambda x: x * torch.nan, x),
            "the candidate.*ZeroDivisionError": (lambda x: 1 / 0, double, x),
            r"move both: \.to\('cpu', torch.bfloat16\)": (nn.Linear(8, 8), nn.Linear(8, 8), x),
            "no fp64 run": (double, lambda x: x.view(torch.int32).float(), x.detach().float()),
        }.items():
            with self.subTest(pattern), self.assertRaisesRegex(goldens.GoldenError, pattern):
                assert_matches(*arguments)
