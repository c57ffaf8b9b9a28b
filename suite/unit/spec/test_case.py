import math
import unittest
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from goldens import Case, GoldenError
from goldens.run.subject.builder import with_subject
from goldens.spec import keys
from goldens.spec.lanes import Lane
from suite.unit.support.cases import CoreTest, applied, scaled_gradient
from suite.unit.support.folders import small_case, small_net

BAD_VALUES = {
    "name": ["", " ", None],
    "model": [None, nn.Identity(), "Net"],
    "inputs": [None, torch.ones(2), (1,)],
    "train": [1, "False", None],
    "weights": ["kept", None, ["keep"]],
    "reference": [nn.Identity(), 3],
    "weight_map": [{}, lambda weights: weights],
    "outputs": ["logits"],
    "loss": [nn.MSELoss()],
    "cast": [torch.float16],
    "gradients": [False, None, "inputs"],
    "dtypes": [[], torch.float32, ["fp32"], [torch.int8]],
    "devices": ["cpu", [], [0]],
    "autocast": [torch.float16],
    "compile": [True],
    "timing": [True, {"cpu fp32": 1}, {"cpu fp8": 1}, {"cpu fp32": 0}],
    "widen": [2, {"output": 0.5}, {"output": math.inf}, {"output": True}, {1: 2}],
    "allow": ["nan", ["inf"]],
    "budget": [-1, 1.5, "1MB", True],
    "seed": [None, 1.0, "1"],
}


def built(case, precision):
    """The weights, buffers and inputs that a lane runs with."""

    def tensors(subject):
        named = [*subject.module.named_parameters(), *subject.module.named_buffers(), *enumerate(subject.inputs)]
        return {name: tensor.detach().clone() for name, tensor in named}

    return with_subject(case, Lane("cpu", precision), tensors)


def normed(momentum=0.1):
    model = nn.Sequential(nn.Linear(8, 400), nn.BatchNorm1d(400, momentum=momentum))
    model.register_buffer("table", torch.ones(3), persistent=False)
    model.register_buffer("phases", torch.ones(3, dtype=torch.complex64))
    return model


class DeclarationTest(unittest.TestCase):
    def test_a_bad_value_names_its_option(self):
        for option, values in BAD_VALUES.items():
            for value in values:
                with self.subTest(option=option, value=value), self.assertRaisesRegex(GoldenError, option):
                    small_case(**{option: value})

    def test_an_unknown_device_or_option_raises(self):
        self.assertRaisesRegex(GoldenError, "'gpu' is not a device", small_case, devices=["gpu"])
        self.assertRaisesRegex(TypeError, "trian", small_case, trian=True)


class WeightsTest(CoreTest):
    def test_seeded_weights_have_their_scales_and_are_exact_in_fp32(self):
        wide, narrow = built(small_case(normed), "fp64"), built(small_case(normed), "fp32")
        self.assertAlmostEqual(wide["0.weight"].std().item(), 8**-0.5, delta=0.01)
        for name, centre in (("0.bias", 0), ("1.weight", 1), ("1.running_mean", 0), ("1.running_var", 1)):
            self.assertAlmostEqual((wide[name] - centre).abs().max().item(), 0.1, delta=0.005)
            self.assertTrue(torch.equal(wide[name], narrow[name].double()))

    def test_seeded_weights_depend_on_name_and_seed_alone(self):
        def case(*names, **options):
            return small_case(lambda: nn.ModuleDict({name: nn.Linear(8, 8) for name in names}), **options)

        first = built(case("a", "b"), "fp32")
        torch.testing.assert_close(built(case("b", "a"), "fp32"), first, rtol=0, atol=0)
        self.assertFalse(torch.equal(first["a.weight"], first["b.weight"]))
        for name, tensor in built(case("a", "b", seed=1), "fp32").items():
            self.assertFalse(torch.equal(tensor, first[name]))

    def test_kept_weights_that_changed_are_setup(self):
        def shifted():
            model = small_net()
            model[0].weight.data[3, 3] += 0.01
            return model

        self.record(small_case(weights="keep"))
        self.passes(small_case(weights="keep"))
        self.assertIn("weight 0.weight", str(self.verdict("setup", small_case(shifted, weights="keep"))))

    def test_kept_statistics_are_those_from_before_the_run(self):
        self.record(small_case(normed, weights="keep", train=True), (torch.float32, torch.bfloat16))
        self.verdict("math", small_case(lambda: normed(momentum=0.2), weights="keep", train=True))

    def test_a_lane_leaves_tables_and_complex_buffers_alone(self):
        dtypes = {name: tensor.dtype for name, tensor in built(small_case(normed), "fp16").items()}
        self.assertEqual({dtypes[name] for name in (0, "0.weight", "1.running_var")}, {torch.float16})
        self.assertEqual((dtypes["table"], dtypes["phases"]), (torch.float32, torch.complex64))

    def test_a_table_that_a_kernel_insists_on_is_cast(self):
        class Projection(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("table", torch.randn(8, 8), persistent=False)

            def forward(self, x):
                return x @ self.table

        self.record(small_case(Projection), [torch.bfloat16])
        self.verdict("ok", small_case(Projection), torch.bfloat16)

    def test_cast(self):
        case = small_case(normed, cast=lambda key, dtype: torch.float32 if " 1." in key else dtype)
        tensors = built(case, "bf16")
        self.assertEqual((tensors["0.weight"].dtype, tensors["1.weight"].dtype), (torch.bfloat16, torch.float32))
        self.assertEqual(built(case, "fp64")["1.weight"].dtype, torch.float64)
        self.assertRaisesRegex(GoldenError, "Return a torch.dtype", built, small_case(cast=lambda *_: None), "fp32")


class RunOptionsTest(CoreTest):
    def test_only_training_mode_records_buffers(self):
        self.assertEqual(self.record(small_case(normed)).of_kind(keys.Kind.BUFFER), {})
        self.assertIn("buffer 1.num_batches_tracked", self.record(small_case(normed, train=True)).tensors)

    def test_outputs_can_mask_what_may_differ(self):
        def first_rows(output, inputs):
            return output[: len(inputs[0]) - 1]

        self.record(applied(lambda x: x, outputs=first_rows))
        self.passes(applied(lambda x: x * torch.tensor([[1], [1], [1], [9]]), outputs=first_rows))
        self.verdict("math", applied(lambda x: x * torch.tensor([[1], [1], [9], [1]]), outputs=first_rows))

    def test_a_loss_is_an_output_and_the_only_source_of_gradients(self):
        golden = self.record(applied(lambda x: x, loss=lambda output, inputs: output.sum()))
        self.assertEqual(set(golden.of_kind(keys.Kind.OUTPUT)), {"output", "output loss"})
        self.assertEqual(golden.tensors["grad linear.bias"].values.tolist(), [4] * 8)
        with self.assertRaisesRegex(GoldenError, "one element"):
            self.record(applied(lambda x: x, loss=lambda output, inputs: output))

    def test_gradients(self):
        for gradients, kinds in (("all", {"grad", "input_grad"}), ("parameters", {"grad"}), ("none", set())):
            golden = self.record(applied(torch.sin, gradients=gradients))
            self.assertEqual({key.kind for key in golden.of_kind(*keys.GRADIENTS)}, kinds)
        self.passes(applied(lambda x: scaled_gradient(x, 2).sin(), gradients="none"))

    def test_dtypes_and_autocast_choose_the_lanes(self):
        case = small_case(dtypes=[torch.float32], autocast=True, devices=["cpu"])
        golden = self.record(case, None)
        self.assertEqual(golden.precisions, ["fp32", "autocast_fp16", "autocast_bf16"])
        self.assertEqual(golden.output_dtypes["autocast_bf16"], {"output": "bfloat16"})
        self.verdict("ok", case, torch.bfloat16, autocast=True)
        self.verdict("math", replace(case, model=lambda: small_net(eps=1)), torch.bfloat16, autocast=True)

    def test_widen_reaches_only_the_tensors_it_names(self):
        def case(output=1, gradient=1):
            return applied(lambda x: scaled_gradient(x * output, gradient), widen={"grad *": 1e3, "input_grad*": 1e3})

        self.record(case())
        self.verdict("ok", case(gradient=1.0001))
        self.verdict("math", case(gradient=1.1))
        self.verdict("math", case(output=1.0001))
        with self.assertRaisesRegex(GoldenError, "Did you mean 'grad linear.bias'"):
            self.record(applied(torch.sin, widen={"grad linear.bais": 2}))

    def test_the_budget_goes_to_outputs_and_then_to_the_smallest(self):
        def sketched(budget):
            golden = self.record(small_case(lambda: nn.Linear(8, 300), budget=budget))
            return {key for key, summary in golden.of_kind(*keys.RESULTS).items() if summary.buckets}

        self.assertEqual(sketched(None), set())
        self.assertEqual(sketched(13_000), {"grad weight"})
        self.assertEqual(sketched(10_000), {"grad weight", "grad bias"})
        self.assertEqual(sketched(0), {"grad weight", "grad bias", "output"})

    def test_a_plain_function_with_keyword_inputs(self):
        def case(function):
            return Case("Kernel", lambda: function, lambda: {"x": torch.randn(4, 8), "dim": 1})

        self.assertIn("input_grad x", self.record(case(lambda x, dim: x.softmax(dim))).tensors)
        self.passes(case(lambda x, dim: x.log_softmax(dim).exp()))
        self.verdict("math", case(lambda x, dim: x.softmax(0)))

    def test_a_bound_method_brings_its_modules_weights(self):
        class Coder(nn.Sequential):
            def encode(self, x):
                return self[0](x)

        golden = self.record(small_case(lambda: Coder(nn.Linear(8, 4), nn.Linear(4, 8)).encode))
        self.assertEqual([golden.tensors[f"grad {index}.weight"].shape for index in (0, 1)], [(4, 8), None])

    def test_a_closure_or_a_partial_brings_its_modules_weights(self):
        def closure():
            net = small_net()
            return lambda x: net(x)

        def two():
            first, train = nn.Linear(8, 8), nn.Linear(8, 8)
            return lambda x: train(first(x))

        self.record(small_case())
        for build in (closure, lambda: partial(small_net()), lambda: partial(lambda net, x: net(x), small_net())):
            self.passes(small_case(build))
        self.assertLess(
            {"grad closure.first.bias", "grad closure.train_.bias"}, set(self.record(small_case(two)).tensors)
        )

    def test_inputs_keep_their_strides_and_identity(self):
        seen = set()

        def function(first, second):
            seen.add((first.stride(), first is second))
            return first * second

        self.record(Case("Strided", lambda: function, lambda: (torch.randn(4, 16)[:, ::2],) * 2))
        self.assertEqual(seen, {((16, 2), True)})
