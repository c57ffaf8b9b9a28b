import itertools
import math
import unittest
from unittest import mock

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from goldens.base.torch_private import addmm_relu
from goldens.models import MLP
from goldens.models import mlp as mlp_module

SIZES = [12, 24, 16, 5]
ACTIVATIONS = {"none": nn.Identity, "relu": nn.ReLU, "sigmoid": nn.Sigmoid}
HALVES = (torch.float16, torch.bfloat16)


def pair(sizes=SIZES, bias=True, activation="relu", dtype=torch.float32):
    """The fused MLP, and nn.Sequential with the same weights."""
    torch.manual_seed(0)
    fused = MLP(sizes, bias, activation)
    layers = [(nn.Linear(*widths, bias), ACTIVATIONS[activation]()) for widths in itertools.pairwise(sizes)]
    plain = nn.Sequential(*itertools.chain(*layers))
    plain.load_state_dict(dict(zip(plain.state_dict(), fused.parameters(), strict=True)))
    return fused.to(dtype), plain.to(dtype)


def results(model, x):
    """The output, then the gradient of the input and of each parameter that asks for one."""
    y = model(x)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    leaves = [leaf for leaf in (x, *model.parameters()) if leaf.requires_grad]
    return [y, *torch.autograd.grad(y, leaves, upstream)]


def with_half_matmul(*dtypes):
    return mock.patch.object(mlp_module, "_CPU_HALF_MATMUL", dtypes)


class MLPTest(unittest.TestCase):
    def assert_same(self, actual, expected, dtype=torch.float32):
        for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            self.assertEqual((got.shape, got.dtype), (wanted.shape, wanted.dtype))
            # Strict and relative to the norm, so neither zeros nor a reference that a ReLU closed can pass.
            allowed = (2 if dtype in HALVES else 32) * torch.finfo(dtype).eps * wanted.double().norm()
            self.assertLess((got.double() - wanted.double()).norm(), allowed, f"result {index}")

    def assert_matches(self, fused, plain, x):
        self.assert_same(results(fused, x), results(plain, x), x.dtype)

    def test_output_and_every_gradient_match_sequential(self):
        dtypes = (torch.float64, torch.float32, *HALVES)
        for bias, activation, dtype, native in itertools.product((True, False), ACTIVATIONS, dtypes, ((), HALVES)):
            with self.subTest(str((bias, activation, dtype, native))), with_half_matmul(*native):
                fused, plain = pair(SIZES, bias, activation, dtype)
                self.assert_matches(fused, plain, torch.randn(32, 12).to(dtype).requires_grad_())

    def test_standard_size_with_the_last_relu_half_open(self):
        fused, plain = pair([480, 1024, 1024, 512, 256, 1], dtype=torch.float64)
        x = torch.randn(1024, 480, dtype=torch.float64, requires_grad=True)
        with torch.no_grad():
            plain[-2].bias -= plain[:-1](x).quantile(0.5)
            fused.biases[-1].copy_(plain[-2].bias)
        actual = results(fused, x)
        self.assertEqual(actual[0].count_nonzero(), 512)
        self.assert_same(actual, results(plain, x), torch.float64)

    def test_the_comparison_notices_any_zeroed_or_halved_gradient(self):
        fused, _ = pair(dtype=torch.bfloat16)
        expected = results(fused, torch.randn(32, 12).bfloat16().requires_grad_())
        self.assertEqual(len(expected), 8)
        for tensor, factor in itertools.product(expected, (0, 0.5)):
            with self.assertRaises(AssertionError):
                self.assert_same([tensor * factor], [tensor], torch.bfloat16)

    def test_any_leading_dimensions_and_strides(self):
        fused, plain = pair()
        for x in (torch.randn(12), torch.randn(2, 3, 12), torch.randn(12, 7).T, torch.randn(4, 3, 24)[:, 1:, ::2]):
            with self.subTest(shape=list(x.shape)):
                self.assert_matches(fused, plain, x.requires_grad_())
        self.assertEqual(fused(torch.empty(2, 0, 12)).shape, (2, 0, 5))

    def test_any_subset_of_gradients_costs_only_its_products(self):
        fused, plain = pair([6, 9, 4])
        for wanted in list(itertools.product((False, True), repeat=5))[1:]:
            x, outcomes, flops = torch.randn(8, 6), [], []
            for model in (fused, plain):
                for leaf, needed in zip((x, *model.parameters()), wanted, strict=True):
                    leaf.requires_grad_(needed)
                with FlopCounterMode(display=False) as counter:
                    model(x).backward(torch.ones(8, 4))
                flops.append(counter.get_total_flops())
                outcomes.append(results(model, x))
            with self.subTest(wanted=wanted):
                self.assert_same(*outcomes)
                self.assertEqual(*flops)

    def test_one_node_saves_one_tensor_a_layer(self):
        fused, _ = pair()
        y = fused(torch.randn(7, 12))
        kept = [tuple(tensor.shape) for tensor in y.grad_fn.saved_tensors if not isinstance(tensor, nn.Parameter)]
        self.assertEqual(kept, [(7, width) for width in SIZES])

    def test_backward_can_be_repeated_and_leaves_the_upstream_gradient_alone(self):
        fused, _ = pair()
        y, upstream = fused(torch.randn(7, 12)), torch.ones(7, 5)
        first, second = (torch.autograd.grad(y, fused.weights, upstream, retain_graph=True) for _ in range(2))
        self.assert_same(first, second)
        self.assertTrue(upstream.eq(1).all())

    def test_second_derivatives_are_refused(self):
        fused, _ = pair(activation="sigmoid")
        x = torch.randn(7, 12, requires_grad=True)
        with self.assertRaisesRegex(RuntimeError, "create_graph"):
            torch.autograd.grad(fused(x).sum(), x, create_graph=True)

    def test_autocast(self):
        for dtype, native in itertools.product(HALVES, ((), HALVES)):
            fused, plain = pair()
            x = torch.randn(32, 12, requires_grad=True)
            with self.subTest(str((dtype, native))), with_half_matmul(*native), torch.autocast("cpu", dtype):
                self.assert_same(results(fused, x), results(plain, x), dtype)

    def test_multiplies_in_fp32_only_without_half_matmul(self):
        def choices(device="cpu"):
            return [mlp_module.matmul_dtype(torch.empty(0, dtype=dtype, device=device)) for dtype in HALVES]

        with with_half_matmul(torch.bfloat16):
            self.assertEqual(choices(), [torch.float32, torch.bfloat16])
            self.assertEqual(choices("meta"), list(HALVES))
            with mock.patch.object(torch.backends, "mkldnn", mock.Mock(enabled=False)):
                self.assertEqual(choices(), [torch.float32, torch.float32])

    def test_the_epilogue_kernel_is_addmm_then_relu(self):
        bias, left, right = torch.randn(5), torch.randn(9, 4), torch.randn(5, 4).T
        self.assert_same([addmm_relu(bias, left, right)], [(left @ right + bias).relu()])

    def test_compiles_whole_and_exports(self):
        fused, plain = pair()
        x = torch.randn(7, 12, requires_grad=True)
        self.assert_matches(torch.compile(fused, fullgraph=True, backend="aot_eager"), plain, x)
        exported = torch.export.export(fused, (torch.zeros(7, 12),)).module()
        self.assert_same([exported(x.detach())], [plain(x)])

    def test_attributes_follow_replaced_parameters(self):
        model = MLP([3, 4, 2])
        self.assertEqual((model.num_layers, model.mlp_sizes), (2, [3, 4, 2]))
        self.assertEqual(list(model.state_dict()), ["weight_0", "bias_0", "weight_1", "bias_1"])
        model.load_state_dict({key: torch.ones_like(value) for key, value in model.state_dict().items()}, assign=True)
        self.assertIs(model.weights[1], model.weight_1)
        self.assertEqual(model(torch.ones(3)).tolist(), [17, 17])
        self.assertEqual(list(MLP([3, 4], bias=False).state_dict()), ["weight_0"])

    def test_initial_spread(self):
        model, _ = pair([100, 4000])
        self.assertAlmostEqual(model.weights[0].std().item() / math.sqrt(2 / 4100), 1, delta=0.01)
        self.assertAlmostEqual(model.biases[0].std().item() / math.sqrt(1 / 4000), 1, delta=0.05)

    def test_bad_arguments_are_named(self):
        with self.assertRaisesRegex(TypeError, "'gelu'"):
            MLP(SIZES, activation="gelu")
        for sizes in ([4], [4, 0]):
            with self.assertRaisesRegex(ValueError, "mlp_sizes"):
                MLP(sizes)
        with self.assertRaisesRegex(ValueError, "must be 12"):
            MLP(SIZES)(torch.randn(2, 2, 6))
        with self.assertRaisesRegex(TypeError, "float16"):
            MLP(SIZES)(torch.randn(2, 12).half())
