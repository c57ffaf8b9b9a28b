"""A passing check costs a GPU little more than running the model does."""

import torch
from torch import nn

import goldens
from suite.pretend_cuda.tools import counting, stand_in_only
from suite.unit.support.cases import CoreTest

WIDTH = 48


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.drop = nn.RMSNorm(WIDTH, eps=1e-5), nn.Linear(WIDTH, 3 * WIDTH), nn.Dropout(0.1)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.SiLU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.drop(nn.functional.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1)))
        return x + self.mlp(self.norm(x))


def build():
    return nn.Sequential(nn.Embedding(2000, WIDTH), *(Block() for _ in range(8)), nn.Linear(WIDTH, 2000))


def tokens():
    return torch.randint(0, 2000, (2, 8))


def bare_run(dtype, train=False):
    with counting() as counts:
        output = build().to(dtype).cuda().train(train)(tokens().cuda())
        output.backward(torch.ones_like(output))
    return counts


@stand_in_only
class StallsTest(CoreTest):
    def test_reads_and_launches(self):
        for train in (False, True):
            case = goldens.Case("Stack", build, tokens, train=train)
            self.record(case, force=True)
            for dtype in (torch.float32, torch.float64):
                with self.subTest(train=train, dtype=dtype):
                    bare = bare_run(dtype, train)
                    with counting() as checked:
                        self.verdict("ok", case, dtype, device="cuda")
                    self.assertIn(checked.reads - bare.reads, (1, 2))
                    self.assertLessEqual(checked.launches, 2 * bare.launches)

    def test_a_half_lane_reads_little_and_launches_much_only_for_its_steps(self):
        self.record(goldens.Case("Stack", build, tokens), [torch.float16])
        bare, in_fp64 = bare_run(torch.float16), bare_run(torch.float64)
        with counting() as stepped:
            steps = self.verdict("ok", goldens.Case("Stack", build, tokens), torch.float16, device="cuda").segmented
        with counting() as end_to_end:
            self.verdict("ok", goldens.Case("Stack", build, tokens, stepwise=False), torch.float16, device="cuda")
        self.assertLessEqual(stepped.reads - bare.reads, 10)
        self.assertLessEqual(end_to_end.launches, 2 * bare.launches)
        without_grad = bare.launches // 2  # A model in eval mode also runs its forward pass under no_grad.
        self.assertLessEqual(stepped.launches, 2 * (bare.launches + in_fp64.launches) + without_grad)
        self.assertEqual(steps, self.verdict("ok", goldens.Case("Stack", build, tokens), torch.float16).segmented)
