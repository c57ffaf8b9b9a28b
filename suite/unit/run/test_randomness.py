import math
import random
import unittest

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from goldens import Case
from suite.unit.support.cases import CoreTest, applied, portable
from suite.unit.support.folders import small_case

N = 20_000
# Each draw with its mean and standard deviation.
DRAWS = {
    "rand": (lambda: torch.rand(N), 0.5, 12**-0.5),
    "rand_like": (lambda: torch.rand_like(torch.empty(N)), 0.5, 12**-0.5),
    "rand out=": (lambda: torch.rand(N, out=torch.empty(0)), 0.5, 12**-0.5),
    "uniform_": (lambda: torch.empty(N).uniform_(-3, 1), -1, 4 * 12**-0.5),
    "randn": (lambda: torch.randn(N), 0, 1),
    "randn_like": (lambda: torch.randn_like(torch.empty(N)), 0, 1),
    "complex randn": (lambda: torch.randn(N, dtype=torch.complex64).imag, 0, 0.5**0.5),
    "normal_": (lambda: torch.empty(N).normal_(2, 3), 2, 3),
    "normal": (lambda: torch.normal(2, 3, (N,)), 2, 3),
    "normal of means": (lambda: torch.normal(torch.full((N,), 2.0), 3), 2, 3),
    "normal of stds": (lambda: torch.normal(2, torch.full((N,), 3.0)), 2, 3),
    "randint": (lambda: torch.randint(-2, 4, (N,)), 0.5, (35 / 12) ** 0.5),
    "randint_like": (lambda: torch.randint_like(torch.empty(N), 6), 2.5, (35 / 12) ** 0.5),
    "random_": (lambda: torch.empty(N, dtype=torch.uint8).random_(), 127.5, 73.9),
    "bernoulli": (lambda: torch.bernoulli(torch.full((N,), 0.2)), 0.2, 0.4),
    "bernoulli_": (lambda: torch.empty(N).bernoulli_(0.2), 0.2, 0.4),
    "default bernoulli_": (lambda: torch.zeros(N).bernoulli_(), 0.5, 0.5),
    "dropout": (lambda: F.dropout(torch.ones(N), 0.2), 1, 0.5),
    "randperm": (lambda: torch.randperm(N), N / 2, N * 12**-0.5),
    "exponential_": (lambda: torch.empty(N).exponential_(4), 0.25, 0.25),
    "multinomial": (lambda: torch.multinomial(torch.tensor([4.0, 1, 0]), N, True), 0.2, 0.4),
    "first of multinomial": (lambda: torch.multinomial(torch.tensor([4.0, 1, 0]).expand(N, 3), 2)[:, 0], 0.2, 0.4),
    "kaiming_normal_": (lambda: nn.init.kaiming_normal_(torch.empty(N // 50, 50)), 0, 0.2),
    "trunc_normal_": (lambda: nn.init.trunc_normal_(torch.empty(N), 1, 2, -3, 5), 1, 2 * 0.8796),
}


def drawn(draw, seed=0):
    with portable(seed):
        return draw()


class RandomFunctionTest(unittest.TestCase):
    def test_distributions(self):
        for name, (draw, mean, std) in DRAWS.items():
            with self.subTest(name):
                with portable() as mode:
                    values = draw().double()
                self.assertEqual(mode.uncovered, set())
                self.assertAlmostEqual(values.mean().item(), mean, delta=4 * std / math.sqrt(N))
                self.assertAlmostEqual(values.std().item(), std, delta=0.04 * std)

    def test_manual_seed_decides_every_draw(self):
        for name, (draw, _, _) in DRAWS.items():
            with self.subTest(name):
                self.assertTrue(torch.equal(drawn(draw), drawn(draw)))
                self.assertFalse(torch.equal(drawn(draw), drawn(draw, seed=1)))
                self.assertFalse(torch.equal(*drawn(lambda draw=draw: (draw(), draw()))))

    def test_inference_mode_draws_the_same(self):
        for name, (draw, _, _) in DRAWS.items():
            with self.subTest(name):
                self.assertTrue(torch.equal(drawn(torch.inference_mode()(draw)), drawn(draw)))

    def test_dtype_and_strides_do_not_change_the_values(self):
        fills = (
            lambda t: t.uniform_(-1, 0.3),
            lambda t: t.normal_(),
            lambda t: t.random_(100),
            lambda t: t.bernoulli_(0.3),
            lambda t: nn.init.trunc_normal_(t),
            lambda t: F.dropout(t.fill_(1), 0.5),
        )
        for index, fill in enumerate(fills):
            with portable():
                expected = fill(torch.empty(5, 7))
            halves = (torch.empty(5, 7, dtype=dtype) for dtype in (torch.float64, torch.float16, torch.bfloat16))
            for target in (torch.empty(7, 5).T, torch.empty(5, 14)[:, ::2], *halves):
                with self.subTest(index=index, dtype=target.dtype, strides=target.stride()), portable():
                    self.assertTrue(torch.equal(fill(target), expected.to(target.dtype)))

    def test_half_precision_never_reaches_the_upper_end(self):
        self.assertLess(drawn(lambda: torch.rand(N, dtype=torch.bfloat16)).max(), 1)

    def test_an_explicit_generator_is_the_only_one_used(self):
        def draw():
            before = torch.get_rng_state()
            values = torch.randn(9, generator=torch.Generator().manual_seed(5))
            self.assertTrue(torch.equal(torch.get_rng_state(), before))
            return values

        self.assertTrue(torch.equal(drawn(draw, seed=1), drawn(lambda: torch.randn(9), seed=5)))

    def test_cudas_fused_dropout_gets_the_cpus_mask(self):
        x = torch.arange(1.0, 201).view(10, 20).T
        fused, mask = drawn(lambda: torch.native_dropout(x, 0.3, True))
        plain = drawn(lambda: F.dropout(x, 0.3))
        self.assertTrue(torch.equal(mask, plain != 0))
        torch.testing.assert_close(fused, plain)

    def test_checkpointing_replays_the_mask(self):
        for reentrant in (False, True):
            x = torch.ones(99, requires_grad=True)
            with self.subTest(reentrant=reentrant), portable():
                y = checkpoint(F.dropout, x, use_reentrant=reentrant)
                torch.rand(3)
                y.sum().backward()
                self.assertTrue(torch.equal(x.grad, y))

    def test_trunc_normal_keeps_its_bounds_and_its_shape_far_in_a_tail(self):
        values = drawn(lambda: nn.init.trunc_normal_(torch.empty(N), 0, 1, 1, 2))
        self.assertTrue(1 <= values.min() < values.max() <= 2)
        self.assertAlmostEqual(values.mean().item(), 1.383, delta=0.01)

    def test_bad_arguments_still_raise(self):
        for draw in (lambda: torch.empty(3).normal_(0, -1), lambda: torch.randint(3, 3, (2,))):
            with self.assertRaises(RuntimeError):
                drawn(draw)

    def test_idle_dropout_is_no_draw(self):
        x = torch.ones(1, 1, 4, 4)
        with portable() as mode:
            F.dropout(x, 0.5, training=False), F.dropout(x, 0.0), F.scaled_dot_product_attention(x, x, x), F.rrelu(x)
        self.assertFalse(mode.drew)


class RandomCaseTest(CoreTest):
    def test_an_uncovered_function_is_named(self):
        self.record(small_case(inputs=lambda: torch.poisson(torch.full((4, 8), 3.0))))
        self.assertIn("poisson: not portable", str(self.recording))

    def test_dropout_has_one_mask_in_every_lane(self):
        def attend(x):
            return F.scaled_dot_product_attention(*[F.dropout(x, 0.2)[None, None]] * 3, dropout_p=0.3)

        golden = self.record(applied(attend), None)
        self.assertEqual((golden.draws, golden.notes), (True, []))
        self.assertLess(golden.tolerances["bf16"]["output"].distance, 0.1 * golden.tensors["output"].norm)
        self.passes(applied(attend), (torch.float32, torch.bfloat16))

    def test_pythons_and_numpys_generators_are_seeded(self):
        case = applied(lambda x: x * random.random() + np.random.rand())
        self.record(case)
        random.random(), np.random.rand()
        self.passes(case)

    def test_a_further_draw_while_building_moves_nothing_else(self):
        def build(extra):
            torch.rand(extra), [torch.rand(1) for _ in range(extra)]
            return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5))

        self.record(Case("Net", lambda: build(0), lambda: torch.randn(4, 8), train=True))
        self.passes(Case("Net", lambda: build(3), lambda: torch.randn(4, 8), train=True))
