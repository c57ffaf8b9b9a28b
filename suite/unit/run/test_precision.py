import copy
import importlib.util
import unittest

import torch
from torch.nn import functional as F

from goldens import Case, GoldenError
from goldens.run.dispatch.precision import grouped_product, true_fp64
from suite.unit.support.cases import CoreTest, applied, lossy
from suite.unit.support.folders import small_case, small_net

X = torch.linspace(0.1, 2, 32, dtype=torch.float64).view(4, 8)


@torch.library.custom_op("goldens_test::narrowing", mutates_args=())
def narrowing(x: torch.Tensor) -> torch.Tensor:
    return x.float().sin()


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x.float() @ torch.eye(8, dtype=torch.float32)).sin()


def refusing_fp64(x):
    if x.dtype is torch.float64:
        raise TypeError("no kernel for double")
    return x.sin()


class WideningTest(unittest.TestCase):
    def test_nothing_is_rounded_on_the_way(self):
        routes = {
            "float": lambda x: x.float().sin(),
            "half": lambda x: x.half().sin().to(torch.bfloat16),
            "type_as": lambda x: x.type_as(torch.ones(1, dtype=torch.float16)).sin(),
            "factory": lambda x: torch.zeros(4, 8, dtype=torch.float32).add_(x).sin(),
            "literal": lambda x: torch.tensor([0.0], dtype=torch.float32).repeat(4, 8).add_(x).sin(),
            "default dtype": lambda x: torch.tensor(x.tolist()).sin(),
            "dtype argument": lambda x: x[None].sum(0, dtype=torch.float32).sin(),
            "complex": lambda x: x.to(torch.complex64).real.sin(),
            "autocast": under_autocast,
            "inference_mode": torch.inference_mode()(lambda x: x.float().sin()),
            "custom operator": narrowing,
        }
        for name, route in routes.items():
            with self.subTest(name):
                with true_fp64() as mode:
                    result = route(X)
                self.assertEqual(mode.narrow, [])
                torch.testing.assert_close(result, X.sin(), rtol=0, atol=1e-15)

    def test_what_cannot_be_wide_is_named(self):
        narrow = torch.zeros(4, 8)
        routes = (("int32", lambda: X.float().view(torch.int32)), ("add_", lambda: narrow.add_(X)))
        for name, route in (*routes, ("sin.out", lambda: torch.sin(X, out=narrow))):
            with true_fp64() as mode:
                route()
            self.assertIn(name, mode.narrow[0])

    @unittest.skipUnless(hasattr(F, "grouped_mm"), "this torch has no grouped_mm")
    def test_grouped_mm_matches_the_real_kernel_forward_and_backward(self):
        generator, ends = torch.Generator().manual_seed(0), torch.tensor([8, 8, 16], dtype=torch.int32)
        shapes = (((16, 8), (3, 8, 8)), ((8, 16), (16, 8)), ((3, 8, 8), (8, 16)), ((3, 8, 8), (3, 8, 8)))

        def run(operands):
            operands = [operand.clone().requires_grad_() for operand in operands]
            result = F.grouped_mm(*operands, offs=None if all(o.dim() == 3 for o in operands) else ends)
            return [result, *torch.autograd.grad(result, operands, result.detach().cos())]

        for pair in shapes:
            operands = [torch.randn(shape, generator=generator) for shape in pair]
            wide = [operand.double() for operand in operands]
            with true_fp64():
                found = run(wide)
            torch.testing.assert_close(found, [tensor.double() for tensor in run(operands)], rtol=1e-4, atol=1e-4)

    def test_rows_past_the_last_group_are_zero(self):
        result = grouped_product(torch.ones(3, 2), torch.ones(1, 2, 2), torch.tensor([2]))
        self.assertEqual(result.tolist(), [[2, 2], [2, 2], [0, 0]])


class TruthTest(CoreTest):
    def test_a_cast_inside_the_model_leaves_the_noise_at_fp64s(self):
        golden = self.record(applied(lambda x: x.float().softmax(-1).to(x.dtype)))
        self.assertLess(golden.tolerances["fp64"]["output"].distance, 1e-12 * golden.tensors["output"].norm)

    def loads_exactly(self, load):
        saved = small_net()
        self.record(small_case(lambda: load(saved), weights="keep"))
        self.assertEqual(str(self.recording), "Small: new")
        self.passes(small_case(lambda: saved, weights="keep"))

    def test_deepcopy_inside_model(self):
        self.loads_exactly(copy.deepcopy)

    def test_torch_load_inside_model(self):
        def load(saved):
            model = small_net()
            model.load_state_dict(torch.load(self.folder / "weights.pt"))
            return model

        saved = small_net()
        torch.save(saved.state_dict(), self.folder / "weights.pt")
        self.record(small_case(lambda: load(saved), weights="keep"))
        self.passes(small_case(lambda: saved, weights="keep"))

    @unittest.skipUnless(importlib.util.find_spec("safetensors"), "needs safetensors")
    def test_safetensors_inside_model(self):
        from safetensors.torch import load_file, save_file

        def load():
            model = small_net()
            model.load_state_dict(load_file(self.folder / "weights.safetensors"), assign=True)
            return model

        saved = small_net()
        save_file(saved.state_dict(), self.folder / "weights.safetensors")
        self.record(small_case(load, weights="keep"))
        self.passes(small_case(lambda: saved, weights="keep"))

    def test_torch_compile_inside_the_model_runs_eagerly_in_fp64_and_compiled_in_fp32(self):
        graphs = []

        def backend(graph, inputs):
            return lambda *args: graphs.append(args[0].dtype) or graph(*args)

        case = applied(torch.compile(lambda x: x.float().sin(), backend=backend))
        self.assertEqual(self.record(case).truth, "fp64")
        graphs.clear()
        self.passes(case)
        self.assertEqual(graphs, [torch.float32] * 2)  # With gradients, and under no_grad.

    def test_flex_attention_is_recorded(self):
        from torch.nn.attention.flex_attention import flex_attention

        case = applied(lambda x: flex_attention(*[x.repeat(1, 2)[None, None]] * 3), gradients="none")
        self.record(case)
        self.assertNotIn(b" at 0x", self.path.read_bytes())
        self.passes(case, [torch.float32])
        plain = applied(lambda x: F.scaled_dot_product_attention(*[x.repeat(1, 2)[None, None]] * 3), gradients="none")
        self.passes(plain, [torch.float32])

    def test_without_fp64_the_truth_is_fp32_and_recording_says_so(self):
        def truncated(x):
            return x + (x.detach().float().view(torch.int32) & -(2**31)).view(torch.float32)

        for function, cause in ((refusing_fp64, "no kernel for double"), (truncated, "view(torch.int32)")):
            self.path.unlink(missing_ok=True)
            self.assertEqual(self.record(applied(function)).truth, "fp32")
            self.assertIn("the truth is the fp32 run", str(self.recording))
            self.assertIn(cause, str(self.recording))
            self.verdict("ok", applied(function))
            with self.assertRaisesRegex(GoldenError, "has no fp64 lane"):
                self.verdict("ok", applied(function), torch.float64)

    def test_fp32_far_from_the_truth_is_remarked_on(self):
        self.record(Case("Lossy", lambda: lambda x: lossy(x * x), lambda: torch.randn(99), gradients="none"))
        self.assertIn("from the truth", str(self.recording))
