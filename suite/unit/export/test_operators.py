"""Every operator, run in C and in WebGPU, against eager torch and its fp64 result."""

import math
import unittest

import torch
from torch.nn import functional as F

from goldens.export import WebGPU
from suite.unit.export.support import STRICT_C, assert_as_accurate, normal, run, widened

UNARY = "abs neg sign floor ceil trunc round sqrt rsqrt reciprocal exp expm1 log log1p log2 log10 sin cos tanh erf"
UNARY += " sigmoid relu isnan isinf logical_not"
BINARY = "add sub mul div fmod remainder floor_divide maximum minimum eq ne lt le gt ge logical_and logical_xor"
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -1.5, 2.5, 2.0, -3.0, 0.1, math.inf, -math.inf, math.nan]


def functions(x):
    return {name: getattr(torch, name)(x) for name in UNARY.split()}


def arithmetic(a, b):
    results = {name: getattr(torch, name)(a, b) for name in BINARY.split()}
    return results | {"trunc division": torch.div(a, b, rounding_mode="trunc")}


def activations(x, y):
    return {
        "gelu": F.gelu(x),
        "tanh gelu": F.gelu(x, approximate="tanh"),
        "silu": F.silu(x),
        "selu": F.selu(x),
        "leaky_relu": F.leaky_relu(x, 0.2),
        "relu6": F.relu6(x * 4),
        "hardswish": F.hardswish(x),
        "softplus": F.softplus(x),
        "clamp": x.clamp(min=y),
        "alpha": torch.sub(x, y, alpha=3),
        "masked_fill": x.masked_fill(y > 0, -math.inf),
        "rotary table": 10000**x,
        "tensor power": x.abs() ** y,
        **{f"power {exponent}": x**exponent for exponent in (0, 3, 7, -2, 0.5, -0.5, 1.7)},
    }


def integers(a, b):
    results = arithmetic(a, b) | {"and": a & b, "or": a | b, "not": ~a, "abs": a.abs(), "cube": a**3}
    results |= {"sum": a.sum(), "max": a.amax(), "matmul": b[None] @ b[:, None], "mixed": a + b.to(torch.int16)}
    return results | {f"to {dtype}": a.to(dtype) for dtype in (torch.bool, torch.uint8, torch.int8, torch.uint32)}


def layout(x, positions):
    overwritten = x.clone()
    overwritten[:, 1:4:2] = 7
    overwritten[0] = x[1]
    overwritten[x > 1] = -1
    return {
        "view after permute": x.permute(2, 0, 1).reshape(5, -1),
        "slice": x[1:, ::2, -3:],
        "empty": x[:, :0].exp(),
        "diagonal": x.diagonal(1, 1, 2),
        "unfold": x.unfold(2, 3, 2),
        "as_strided": (x.transpose(0, 2) * 2).as_strided((3, 4), (5, 2), 1),
        "split": x.split([1, 3], 1)[1],
        "flip": x.flip(0, -1),
        "roll": x.roll(2, 2),
        "repeat": x.repeat(2, 1, 2, 1),
        "cat": torch.cat([x, x[:, :0], x[:, :2].int()], -2),
        "stack of twelve": torch.stack([x[0, 0] + n for n in range(12)], 1),
        "tril": x.tril(-1),
        "arange": torch.arange(-3, 3, 0.25),
        "to int": (x * 50).int(),
        "overwritten": overwritten,
        "pad and crop": F.pad(x, (2, -1, 0, 3), value=0.5),
        **{f"1-D pad {mode}": F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate")},
        **{f"3-D pad {mode}": F.pad(x[None], (2, 1, 1, 3, 0, 2), mode) for mode in ("reflect", "replicate")},
        "select_scatter": x.select_scatter(x[:, 0] * 2, 1, -2),
        **{f"pad {mode}": F.pad(x, (2, 1, 1, 3), mode) for mode in ("reflect", "replicate", "circular")},
        "embedding": F.embedding(positions, x[0]),
        "gather": x[0].gather(1, positions),
        "index_select": x.index_select(-1, positions[0]),
        "negative index": x[:, -positions],
        "adjacent indices": x[:, positions, positions[0]],
        "separated indices": x[positions % 3, :, positions[0]],
    }


def reductions(x, long):
    ties, heads = x.round(), x.view(2, 5, 3, 7).transpose(1, 2)
    attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return {
        "sum": x.sum((0, -1), keepdim=True),
        "long sum": long.sum(1),
        "empty sum": x[:, :0].sum(1),
        "scalar": x[0, 0, 0].sum(0),
        "mean": x.mean(1),
        "prod": x.prod(1),
        "min": x.min(),
        "argmax of ties": ties.argmax(-1),
        "flat argmin": ties.argmin(),
        "max with NaN": x.log().max(0).values,
        "argmax with NaN": x.log().max(0).indices,
        "all": (x > -1).all(1),
        "variance of an offset": (ties + 64).var(0),
        "std": x.std((0, 1), correction=0),
        **{f"norm {order}": torch.linalg.vector_norm(x, order, -1) for order in (0, 1, 2, 3, math.inf)},
        "cumsum": x.cumsum(1),
        "softmax": (ties * 40).softmax(1),
        "log_softmax": x.log_softmax(-1),
        "layer_norm": F.layer_norm(x, x.shape[1:], x[0], x[1]),
        "group_norm": F.group_norm(x, 2, x[0, :, 0], x[1, :, 0]),
        "instance_norm": F.instance_norm(x),
        "batch_norm": F.batch_norm(x, x[0, :, 0], x[1, :, 0].abs(), x[2, :, 0], x[3, :, 0]),
        "attention": attended.transpose(1, 2).contiguous().view(10, 21),
    }


def products(a, b):
    return {
        "ragged tiles": a @ b,
        "transposed": b.T @ a.T,
        "gram": a @ a.T,
        "vector": a @ b[:, 0],
        "batched": a.reshape(13, 3, 100) @ b[:100],
        "no depth": a[:, :0] @ b[:0],
        "addmm": torch.addmm(b[0], a, b, beta=0.5, alpha=2),
    }


def windows(x, w):
    ties = x.round()
    return {
        "conv": F.conv2d(x, w, w[:, 0, 0, 0], stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
        "grouped conv": F.conv2d(x, w[:, :2], groups=2),
        "depthwise conv": F.conv2d(x, w[:4, :1], groups=4, padding="same"),
        "conv1d": F.conv1d(x[:, :, 0], w[:, :, 0], stride=2),
        "conv3d": F.conv3d(x[:, None], w[:, None]),
        "transposed conv": F.conv_transpose2d(x, w[:4], None, (2, 3), 1, (1, 0), 2, (1, 2)),
        "max_pool": F.max_pool2d(x - 9, 3, 2, 1, ceil_mode=True),
        "max_pool indices": F.max_pool2d(ties, (3, 2), 1, 1, (1, 2), return_indices=True)[1],
        "max_pool1d": F.max_pool1d(x[0], 2),
        "avg_pool": F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        "avg_pool without padding": F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        "avg_pool with divisor": F.avg_pool2d(x, 2, divisor_override=3),
        "adaptive": F.adaptive_avg_pool2d(x, (4, 11)),
        "global": F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1),
        "nearest": F.interpolate(x, scale_factor=(2, 1.7)),
        "bilinear": F.interpolate(x, (5, 13), mode="bilinear"),
        "aligned bilinear": F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    }


class Operators:
    def agree(self, family, *inputs, each_element=False):
        """One export for a whole family of results, since tracing is what takes the time."""
        results = run(self.backend, lambda *args: list(family(*args).values()), *inputs)
        eager, truth = family(*inputs), family(*widened(inputs))
        for name, actual in zip(eager, results, strict=True):
            with self.subTest(name):
                assert_as_accurate(self, actual, eager[name], truth[name])
                if each_element:
                    torch.testing.assert_close(actual, eager[name], rtol=5e-7, atol=1e-37, equal_nan=True)

    def test_functions_keep_their_accuracy_at_every_scale(self):
        scales = [normal(200, seed=n) * scale for n, scale in enumerate((1e-20, 1e-3, 1, 3, 20, 1e4, 1e30))]
        self.agree(functions, torch.cat([*scales, torch.tensor(SPECIAL)]), each_element=True)

    def test_arithmetic_on_every_pair_of_special_values(self):
        values = torch.tensor(SPECIAL)
        self.agree(lambda a, b: arithmetic(a, b) | {"pow": a**b}, values[:, None], values, each_element=True)

    def test_activations(self):
        self.agree(activations, normal(20, 30), normal(30))

    def test_integers_wrap_and_round_as_in_torch(self):
        values = torch.tensor([-128, -7, -1, 1, 2, 7, 100, 127])
        for dtype in (torch.int8, torch.uint8, torch.int64):
            self.agree(integers, values.to(dtype)[:, None], values.to(dtype))

    def test_layout(self):
        self.agree(layout, normal(3, 4, 5), torch.tensor([[3, 0, 1], [2, 2, 0]]))

    def test_reductions(self):
        self.agree(reductions, normal(5, 6, 7), normal(8, 20000).abs())

    def test_products(self):
        self.agree(products, normal(13, 300), normal(300, 71))

    def test_windows(self):
        self.agree(windows, normal(2, 4, 9, 8), normal(6, 4, 3, 3))


class InC(Operators, unittest.TestCase):
    backend = STRICT_C

    def test_float64(self):
        x = torch.full((2, 5000), 0.1, dtype=torch.float64)
        total, product = run(self.backend, lambda x: (x.sum(1), x.exp() @ x.T), x)
        self.assertEqual(total.tolist(), [math.fsum(x[0].tolist())] * 2)
        torch.testing.assert_close(product, x.exp() @ x.T, rtol=1e-13, atol=0)


class InWebGPU(Operators, unittest.TestCase):
    backend = WebGPU()

    def test_more_elements_than_one_row_of_workgroups(self):
        x = torch.arange(2050, dtype=torch.int32)
        (result,) = run(self.backend, lambda x: x[:, None] * 2050 + x, x)
        self.assertTrue(result.flatten().equal(torch.arange(2050**2, dtype=torch.int32)))
