"""Random values are the same on a CUDA device as on the CPU."""

import unittest
from unittest import mock

import torch
from torch import nn

from goldens.run.dispatch.precision import true_fp64
from suite.pretend_cuda.tools import counting, stand_in_only
from suite.unit.support.cases import portable

DRAWS = {
    "rand": lambda **on: torch.rand(999, **on),
    "half rand": lambda **on: torch.rand(9999, dtype=torch.float16, **on),
    "uniform_": lambda **on: torch.empty(33, 31, **on).T.uniform_(-0.3, 0.7),
    "randn": lambda **on: torch.randn(70_001, **on),
    "complex randn": lambda **on: torch.randn(99, dtype=torch.complex64, **on),
    "normal_": lambda **on: torch.empty(999, **on).normal_(0.1, 0.02),
    "randint": lambda **on: torch.randint(-5, 50_000, (999,), **on),
    "random_": lambda **on: torch.empty(999, dtype=torch.int64, **on).random_(),
    "randperm": lambda **on: torch.randperm(999, **on),
    "bernoulli": lambda **on: torch.full((999,), 0.3, **on).bernoulli(),
    "dropout": lambda **on: nn.functional.dropout(torch.ones(999, **on), 0.5),
    "exponential_": lambda **on: torch.empty(999, **on).exponential_(3),
    "multinomial": lambda **on: torch.multinomial(torch.arange(1.0, 51, **on), 20),
    "with replacement": lambda **on: torch.multinomial(torch.arange(1.0, 51, **on), 99, replacement=True),
    "trunc_normal_": lambda **on: nn.init.trunc_normal_(torch.empty(999, **on), std=0.5, a=-1, b=1),
}


def drawn(draw, device):
    with portable():
        return draw(device=device).cpu()


class DrawsTest(unittest.TestCase):
    def test_every_draw_has_the_cpus_bits(self):
        for name, draw in DRAWS.items():
            with self.subTest(name), mock.patch("goldens.numerics.draws.DEVICE_BLOCK", 777):
                self.assertTrue(torch.equal(drawn(draw, "cuda"), drawn(draw, "cpu")))

    def test_promoting_to_fp64_does_not_reach_into_the_stream(self):
        for name in ("uniform_", "normal_", "trunc_normal_"):
            with self.subTest(name):
                with portable(), true_fp64():
                    wide = DRAWS[name](device="cuda")
                self.assertEqual(wide.dtype, torch.float64)
                self.assertEqual(wide.tolist(), drawn(DRAWS[name], "cpu").tolist())

    @stand_in_only
    def test_nothing_is_read_back_and_dropout_uploads_nothing(self):
        for name, draw in DRAWS.items():
            with self.subTest(name), portable():
                with counting() as counts:
                    draw(device="cuda")
                self.assertEqual(counts.reads, 0)
        with portable(), counting() as counts:
            nn.functional.dropout(torch.ones(300_000, device="cuda"), 0.5)
        self.assertEqual(counts.uploads, 0)
        self.assertLess(counts.launches, 40)

    def test_a_generator_on_the_device_gives_what_one_on_the_cpu_gives(self):
        def draw(device):
            generator = torch.Generator(device).manual_seed(2**40 + 7)
            values = [torch.randn(3, device=device, generator=generator) for _ in range(9)]
            state = generator.get_state()
            values.append(torch.empty(3, device=device).uniform_(generator=generator))
            generator.set_state(state)
            values.append(torch.rand(3, device=device, generator=generator))
            values.append(nn.init.trunc_normal_(torch.empty(3, device=device), generator=generator))
            values.append(torch.randn(3, device=device, generator=generator.manual_seed(2**40 + 7)))
            return torch.stack(values)

        values = drawn(draw, "cuda")
        self.assertEqual(values.tolist(), drawn(draw, "cpu").tolist())
        self.assertEqual(len(values.unique(dim=0)), 11)
