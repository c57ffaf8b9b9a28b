import dataclasses
import importlib
import os
import sys
import typing
import unittest
from unittest import mock

import torch

from goldens import GoldenCase, GoldenError
from goldens.harness.cases.classes import declared_by
from goldens.harness.cases.options import CaseOptions, ClassOptions
from goldens.spec.case import HOOKS, Case
from suite.unit.support.projects import ProjectTest, case_source

ABSENT = "dtypes=[torch.float32], devices=['cpu', 'cuda:99']"


def names_of(cls):
    return set(unittest.TestLoader().getTestCaseNames(cls))


def declare(base=GoldenCase, attributes=(), **options):
    hooks = {"model": lambda self: torch.tanh, "inputs": lambda self: torch.randn(4)}
    return type("Declared", (base,), hooks | dict(attributes), **options)


class Declaring(unittest.TestCase):
    def test_each_lane_is_a_test(self):
        lanes = {f"test_{device}_{dtype}" for device in ("cpu", "cuda") for dtype in ("fp64", "fp32", "fp16", "bf16")}
        self.assertEqual(names_of(declare()), lanes)

    def test_typos_raise(self):
        for message, arguments in {
            "Did you mean 'train'": {"trian": True},
            "model is a method": {"model": torch.tanh},
            "options are class keywords": {"attributes": {"train": True}},
            "did you mean reference": {"attributes": {"referense": lambda self: None}},
            "variants must be a list": {"variants": "ab"},
            "backends must be a list": {"backends": ["c"]},
            "both give the test 'cpu fp64'": {"devices": ["cpu", "cpu"]},
        }.items():
            with self.subTest(message), self.assertRaisesRegex(GoldenError, message):
                declare(**arguments)

    def test_editors_see_the_options_of_a_case(self):
        fields = {field.name for field in dataclasses.fields(Case)}
        self.assertEqual(set(CaseOptions.__annotations__), fields - {*HOOKS, "loop", "same_as"})
        self.assertEqual(
            set(typing.get_type_hints(ClassOptions)) - set(CaseOptions.__annotations__),
            {"variants", "backends", "parallel", "same_as", "invariants"},
        )
        self.assertEqual(GoldenCase.__init_subclass__.__annotations__["options"], "Unpack[ClassOptions]")

    def test_a_list_of_variants_is_named_by_its_values(self):
        variants = [(2, 3), 16, 0.5, "gelu", torch.float16, torch.nn.Tanh, ((1, 2), True), {"heads": 4}, None]
        names = ["2x3", "16", "0.5", "gelu", "float16", "Tanh", "1x2-True", "heads=4", "None"]
        owner = declare(variants=variants)
        self.assertEqual([each.case.name for each in declared_by(owner)], [f"Declared.{name}" for name in names])
        self.assertEqual(owner("test_2x3_cpu_fp32").variant, (2, 3))

    def test_variants_without_lasting_names_of_their_own_are_refused_by_name(self):
        for message, variants in {
            "1 and '1' would both be named": [1, "1"],
            "type object has no name": [object()],
            "type function has no name": [lambda: 1],
            r"'\\xe9' and 'e\\u0301' would share one golden": {"\xe9": 1, "e\u0301": 2},
        }.items():
            with self.subTest(message), self.assertRaisesRegex(GoldenError, message):
                declare(variants=variants)

    def test_variants_whose_names_escape_alike_each_get_their_tests(self):
        owner = declare(variants={"a.b": 1, "a-b": 2, "a_b_2": 3}, devices=["cpu"], dtypes=[torch.float32])
        self.assertCountEqual([owner(name).variant for name in names_of(owner)], [1, 2, 3])

    def test_a_subclass_inherits_options_but_not_lanes_that_it_drops(self):
        base = declare(devices=["cpu"], dtypes=[torch.float32, torch.float16])
        self.assertEqual(names_of(declare(base, dtypes=[torch.float64])), {"test_cpu_fp64"})
        self.assertEqual(names_of(base), {"test_cpu_fp32", "test_cpu_fp16"})

    def test_an_incomplete_class_fails_unless_it_is_a_base(self):
        base = type("Base", (GoldenCase,), {"model": lambda self: torch.tanh})
        result = unittest.TestLoader().loadTestsFromTestCase(base).run(unittest.TestResult())
        self.assertIn("Base tests nothing: define inputs()", result.failures[0][1])
        child = declare(base)
        self.assertEqual(names_of(base), set())
        self.assertNotIn("test_is_complete", names_of(child))


class Running(ProjectTest):
    def run_tests(self):
        with self.inside():
            module = importlib.import_module("test_scratch")
            return unittest.TestLoader().loadTestsFromModule(module).run(unittest.TestResult())

    def setUp(self):
        super().setUp()
        path = mock.patch("sys.path", [str(self.folder), *sys.path])
        path.start()
        self.addCleanup(path.stop)

    def test_a_missing_golden_fails_even_where_the_device_is_absent(self):
        self.write(case_source(options=ABSENT))
        result = self.run_tests()
        self.assertEqual((len(result.failures), result.skipped), (2, []))
        self.assertTrue(all("goldens record Net" in text for _, text in result.failures))
        self.assertFalse(self.golden().exists())

    def test_an_absent_device_skips_unless_it_is_required(self):
        self.write(case_source(options=ABSENT))
        self.goldens("record")
        result = self.run_tests()
        self.assertEqual((result.wasSuccessful(), len(result.skipped)), (True, 1))
        with mock.patch.dict(os.environ, GOLDENS_REQUIRE="cuda"):
            [(_, text)] = self.run_tests().failures
        self.assertIn("GOLDENS_REQUIRE names cuda", text)

    def test_variants_have_goldens_of_their_own_and_set_up_reaches_the_model(self):
        body = "def setUp(self): self.scale = self.variant"
        self.write(case_source(body=body, options="variants={'a': 1.0, 'b': 2.0}, **QUICK"))
        self.goldens("record")
        result = self.run_tests()
        self.assertEqual((result.wasSuccessful(), result.testsRun), (True, 4))
        self.write(case_source(body=body, options="variants={'a': 1.0, 'b': 3.0}, **QUICK"))
        failures = self.run_tests().failures
        self.assertEqual([test.id().split(".")[-1] for test, _ in failures], ["test_b_cpu_fp32", "test_b_cpu_fp64"])
        self.assertIn("Net.b [cpu fp32]: the math changed", failures[0][1])

    def test_a_name_is_not_inherited(self):
        self.write(case_source(options="name='First', **QUICK"), "class Second(Net): pass")
        self.goldens("record")
        self.assertEqual(set(self.golden().parent.iterdir()), {self.golden("First"), self.golden("Second")})

    def test_two_cases_of_one_name_fail(self):
        self.write(case_source(), case_source("Other", options="name='Net', **QUICK"))
        self.assertEqual(["Two cases are named" in text for _, text in self.run_tests().failures], [True] * 4)
