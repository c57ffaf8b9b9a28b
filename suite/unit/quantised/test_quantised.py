"""Models whose weights are tensor subclasses: torchao's, and one that is written here."""

import importlib.util
import math
import re
import unittest
from functools import partial

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import goldens
from goldens.spec.rules import Rules
from suite.unit.support.cases import CoreTest
from suite.unit.support.lean import all_large

LANES = [torch.float64, torch.float32, torch.bfloat16]
aten = torch.ops.aten


def net():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64), nn.LayerNorm(64), nn.Linear(64, 32))


def case_of(model, **options):
    return goldens.Case("Net", model, lambda: torch.randn(16, 64), **options)


class Scaled(torch.Tensor):
    """Integers and one scale. It has no dequantize(). `error` spoils its products in bf16."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, integers, scale, error=0.0):
        return cls._make_wrapper_subclass(cls, integers.shape, dtype=scale.dtype)

    def __init__(self, integers, scale, error=0.0):
        self.integers, self.scale, self.error = integers, scale, error

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        first = args[0]
        if func in (aten.detach.default, aten.clone.default, aten.t.default):
            return cls(func(first.integers), first.scale, first.error)
        if func is aten._to_copy.default:
            return cls(first.integers, func(first.scale, **kwargs), first.error)

        def values(weight):
            return weight.integers * weight.scale * (1 + weight.error * (weight.dtype is torch.bfloat16))

        return func(*tree_map_only(cls, values, args), **kwargs or {})


def scaled(step=2**-10, error=0.0, trains=False):
    model = net()
    integers = (model[2].weight.detach() / 2**-10).round().to(torch.int8)
    model[2].weight = nn.Parameter(Scaled(integers, torch.tensor(step), error), requires_grad=trains)
    return model


class SubclassTest(CoreTest):
    def test_it_records_and_a_fault_of_its_values_or_its_kernel_is_placed(self):
        for trains in (False, True):
            with self.subTest(trains=trains):
                self.path.unlink(missing_ok=True)
                model = partial(scaled, trains=trains)
                golden = self.record(case_of(model), LANES)
                self.assertEqual((golden.truth, golden.precisions), ("fp64", ["fp64", "fp32", "bf16"]))
                self.passes(case_of(model), LANES)
                self.assertEqual(self.verdict("setup", case_of(partial(model, step=1.001 * 2**-10))).culprit, "2")
                wrong = case_of(partial(model, error=0.03))
                self.assertEqual(self.verdict("precision", wrong, torch.bfloat16).culprit, "2")

    def test_a_model_that_the_user_holds_keeps_its_weight(self):
        held = scaled()
        weight, integers = held[2].weight, held[2].weight.integers.clone()
        self.record(case_of(lambda: held), LANES)
        self.assertIs(held[2].weight, weight)
        self.assertTrue(torch.equal(weight.integers, integers))
        self.assertEqual((weight.dtype, weight.scale.dtype), (torch.float32, torch.float32))

    def test_a_weight_whose_values_cannot_be_read_is_named(self):
        class Sealed(Scaled):
            @classmethod
            def __torch_dispatch__(cls, func, types, args, kwargs=None):
                if func not in (aten.detach.default, aten.clone.default):
                    raise NotImplementedError
                return super().__torch_dispatch__(func, types, args, kwargs)

        def sealed():
            model = net()
            model[2].weight = nn.Parameter(Sealed(torch.ones(64, 128), torch.tensor(1.0)), requires_grad=False)
            return model

        with self.assertRaisesRegex(goldens.GoldenError, r"'2.weight' is a Sealed, which cannot be read.*dequantize"):
            self.record(case_of(sealed), LANES)


def quantised(kind, change=None, group=32):
    from torchao import quantization

    groups, int4 = quantization.PerGroup(group), torch.int4
    configs = {
        "int8": lambda: quantization.Int8WeightOnlyConfig(granularity=groups),
        "int4": lambda: quantization.IntxWeightOnlyConfig(int4, groups, quantization.MappingType.ASYMMETRIC),
        "dynamic int8": quantization.Int8DynamicActivationInt8WeightConfig,
        "dynamic int4": lambda: quantization.Int8DynamicActivationIntxWeightConfig(int4, groups),
        "packed int4": lambda: importlib.import_module(
            "torchao.prototype.quantization.int4"
        ).PrototypeInt4WeightOnlyConfig(group),
    }
    model = net()
    quantization.quantize_(model, configs[kind]())
    if change:
        change(model)
    return model


def dequantise_each_call(model):
    for layer in (model[0], model[2], model[4]):
        layer.forward = lambda x, layer=layer: torch.einsum(
            "bi,oi->bo", x, (layer.weight.dequantize() if hasattr(layer.weight, "qdata") else layer.weight).to(x.dtype)
        ).add(layer.bias)


@unittest.skipUnless(importlib.util.find_spec("torchao"), "torchao is not installed")
class TorchaoTest(CoreTest):
    def test_each_kind_records_and_passes(self):
        for kind in ("int8", "int4", "dynamic int8", "dynamic int4"):
            with self.subTest(kind):
                self.path.unlink(missing_ok=True)
                case = case_of(partial(quantised, kind))
                self.assertEqual(self.record(case, LANES).truth, "fp64")
                self.passes(case, LANES)
                self.assertEqual(goldens.record(case, self.path, LANES).status, "unchanged")
                with all_large():
                    self.passes(case, LANES)

    def test_a_kernel_with_no_backward_pass_is_not_left_unchecked(self):
        model = partial(quantised, "packed int4")
        with self.assertRaisesRegex(goldens.GoldenError, "declare gradients='none'"):
            self.record(case_of(model), None)
        self.assertIn("fp32", self.record(case_of(model, gradients="none"), None).precisions)
        self.passes(case_of(model, gradients="none"), LANES[:2])

    def test_another_scale_zero_point_or_group_size_is_placed(self):
        self.record(case_of(partial(quantised, "int4")), LANES)
        faults = [
            ("2", partial(quantised, "int4", lambda model: model[2].weight.scale[5, 1].mul_(1.01))),
            ("4", partial(quantised, "int4", lambda model: model[4].weight.zero_point[0, 0].add_(1))),
            ("0", partial(quantised, "int4", group=64)),
        ]
        for culprit, model in faults:
            for dtype in LANES:
                result = self.verdict("setup", case_of(model), dtype)
                self.assertEqual(result.culprit, culprit)
                self.assertIn(f"weight {culprit}.weight has other values", str(result))

    def test_a_model_that_was_quantised_since_an_older_golden_fails_and_records_again(self):
        self.record(case_of(net).under(Rules(version=3)), LANES)
        case = case_of(partial(quantised, "int8"))
        self.assertFalse(goldens.check(case, self.path).ok)
        self.assertTrue(self.record(case, LANES).rules.quantised)
        self.passes(case, LANES)

    def test_another_kernel_passes(self):
        self.record(case_of(partial(quantised, "int8")), LANES)
        self.passes(case_of(partial(quantised, "int8", dequantise_each_call)), LANES)

    def test_a_float_reference_gives_each_layers_own_loss(self):
        def coarse_middle(model):
            model[2].weight.qdata.div_(16, rounding_mode="trunc").mul_(16)

        def ratios(text):
            return {name: float(ratio) for ratio, name in re.findall(r"([\d.]+) dB .* in module (\d)", text)}

        case = case_of(partial(quantised, "int8"), reference=net)
        self.record(case, LANES)
        self.assertFalse(self.recording.failing)
        fine = ratios(str(self.recording))
        self.assertEqual(fine.keys(), {"0", "2", "4"})
        # Rounding uniform weights to 255 levels leaves noise of 1/255 of the signal.
        self.assertAlmostEqual(fine["0"], 20 * math.log10(255), delta=1)
        self.passes(case, LANES)
        self.assertEqual(goldens.record(case, self.path, LANES).status, "unchanged")
        worse = case_of(partial(quantised, "int8", coarse_middle), reference=net)
        for text in (str(self.verdict("setup", worse)), str(goldens.record(worse, self.path, LANES))):
            self.assertLess(ratios(text)["2"], fine["2"] - 20)
            self.assertAlmostEqual(ratios(text)["4"], fine["4"], delta=1)
