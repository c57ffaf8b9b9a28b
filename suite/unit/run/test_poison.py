"""Reading memory that nothing has written fails every time."""

import torch
from torch import nn

import goldens
from suite.unit.support.cases import CoreTest, Wired, applied
from suite.unit.support.folders import small_case

ALLOCATORS = [
    torch.empty_like,
    lambda x: x.new_empty(x.shape),
    lambda x: torch.empty(x.shape, dtype=x.dtype),
    lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype),
]


def filling(allocate, rows):
    """Copies some rows into new memory. Multiplying the rest by zero hides whatever they held, but for NaN."""

    def run(x):
        out = allocate(x)
        out[:rows] = x[:rows]
        return out * (torch.arange(4) < 3)[:, None]

    return run


@torch.library.custom_op("suite::copy_rows", mutates_args=())
def copy_rows(x: torch.Tensor, rows: int) -> torch.Tensor:
    return filling(torch.empty_like, rows)(x)


class Poison(CoreTest):
    def test_each_allocator_in_each_lane(self):
        self.record(applied(filling(torch.zeros_like, 3)), None)
        for index, allocate in enumerate(ALLOCATORS):
            for dtype in (torch.float64, torch.float32, torch.bfloat16):
                with self.subTest(index=index, dtype=dtype):
                    self.verdict("ok", applied(filling(allocate, 4)), dtype)
                    self.assertIn("8 NaN", str(self.verdict("math", applied(filling(allocate, 3)), dtype)))

    def test_inside_a_custom_operator_and_under_inference_mode(self):
        for kernel in (copy_rows, torch.inference_mode()(lambda x, rows: filling(torch.empty_like, rows)(x))):
            right, wrong = (applied(lambda x, k=kernel, n=rows: k(x, n), gradients="none") for rows in (4, 3))
            self.record(right, force=True)
            self.verdict("math", wrong, torch.float64)

    def test_a_buffer_that_model_never_fills(self):
        def case(allocate):
            return small_case(lambda: Wired(lambda m, x: x + 0 * m.total, total=nn.Buffer(allocate(8))))

        self.record(case(torch.zeros))
        self.verdict("math", case(torch.empty))

    def test_an_operator_that_refuses_dispatch_modes_still_runs(self):
        def case(gain):
            return applied(
                lambda x: torch.cond(x.sum() > 0, lambda x: x.sin() * gain, torch.cos, (x.abs(),)), gradients="none"
            )

        self.record(case(1), [torch.float32])
        self.verdict("ok", case(1))
        self.assertFalse(goldens.check(case(2), self.path))
