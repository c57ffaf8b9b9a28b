"""Code that a model compiles by itself runs compiled below fp64."""

import shutil
import unittest

import torch
from torch import nn

from goldens import GoldenError
from suite.unit.support.cases import CoreTest, Wired, applied
from suite.unit.support.folders import small_case


def miscompiling(offset):
    def backend(graph, example_inputs):
        return lambda *inputs: [result + offset() for result in graph(*inputs)]

    return backend


def dropping(backend):
    def build():
        block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.Tanh())
        return Wired(
            lambda m, x: m.after(m.block(x)), block=torch.compile(block, backend=backend), after=nn.Dropout(0.3)
        )

    return small_case(build, train=True)


class OwnCompiledCode(CoreTest):
    def setUp(self):
        super().setUp()
        torch.compiler.reset()
        self.addCleanup(torch.compiler.reset)

    def test_with_dropout_inside_and_beside_it(self):
        self.record(dropping("aot_eager"), (torch.float32, torch.bfloat16))
        for dtype in (torch.float32, torch.bfloat16):
            self.verdict("ok", dropping("aot_eager"), dtype)
            self.assertIn("compiled run alone", str(self.verdict("math", dropping(miscompiling(lambda: 1)), dtype)))

    @unittest.skipUnless(shutil.which("g++"), "needs a C++ compiler")
    def test_inductor_draws_the_recorded_masks_even_if_it_compiled_the_code_before(self):
        self.record(dropping("eager"))
        dropping("inductor").model()(torch.ones(4, 8, requires_grad=True).clone())
        self.verdict("ok", dropping("inductor"))

    def test_after_other_code_has_used_up_the_recompile_limit(self):
        offset = 0
        function = torch.compile(lambda x: x.sin(), backend=miscompiling(lambda: offset), dynamic=False)
        self.record(applied(function))
        torch.compiler.reset()
        for length in range(2, 14):
            function(torch.ones(length))
        offset = 1
        self.verdict("math", applied(function))

    def test_with_many_shapes_in_one_run(self):
        def case(offset):
            def backend(graph, inputs):
                return miscompiling(lambda: offset if len(inputs[0]) == 12 else 0)(graph, inputs)

            function = torch.compile(lambda x: x.sin(), backend=backend, dynamic=False)
            return applied(lambda x: torch.cat([function(x.flatten()[:length].clone()) for length in range(2, 13)]))

        self.record(case(0), [torch.float32])
        self.verdict("math", case(1))

    def test_a_compiler_that_raises_is_not_passed_over(self):
        self.record(applied(torch.sin))
        with torch._dynamo.config.patch(suppress_errors=True), self.assertRaisesRegex(GoldenError, "ZeroDivision"):
            self.verdict("ok", applied(torch.compile(lambda x: x.sin(), backend=lambda graph, inputs: 1 / 0)))

    def test_recording_does_not_take_a_miscompilation_for_noise(self):
        wrong = applied(torch.compile(lambda x: x.sin(), backend=miscompiling(lambda: 0.01)))
        self.assertRaisesRegex(GoldenError, "compiled code puts output off", self.record, wrong)
