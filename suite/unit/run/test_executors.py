"""Compiled runs and back ends answer to the eager golden."""

import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

from goldens import GoldenError, Unavailable
from goldens.run.state.stances import eager_stance
from suite.unit.support.cases import CoreTest, applied, scaled_gradient
from suite.unit.support.folders import small_case


class Stateful(nn.Module):
    """Each call changes a buffer in place, rebinds another, writes to a weight, counts, and fills a cache."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.calls = nn.Linear(8, 8), nn.BatchNorm1d(8), 0
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, cache):
        self.calls += 1
        self.total = self.total + x.detach().sum(0)
        self.norm.bias.detach().add_(1)
        cache.past.append(x)
        return self.norm(self.linear(sum(cache.past))) * self.calls


class CompiledTest(CoreTest):
    """Dynamo captures real graphs. A stand-in runs them, since Inductor takes seconds for each."""

    def setUp(self):
        super().setUp()
        self.case, self.modes, self.graphs_run, self.fault = applied(torch.sin, compile="max-autotune"), [], 0, None
        for module in ("run.executors.compiled", "diagnosis.partly_compiled"):
            patch = mock.patch(f"goldens.{module}.inductor_backend", self.backend)
            patch.start()
            self.addCleanup(patch.stop)
        self.addCleanup(torch.compiler.reset)
        self.record(self.case)

    def backend(self, mode):
        def run(graph, args):
            self.graphs_run += 1
            return tuple(self.fault(result) if self.fault else result for result in graph(*args))

        self.modes.append(mode)
        return lambda graph, _: lambda *args: run(graph, args)

    def test_a_graph_runs_in_the_cases_mode_even_after_a_dispatch_mode(self):
        self.verdict("ok", self.case, torch.float64)
        self.assertIn("compiled", str(self.verdict("ok", self.case, compiled=True)))
        self.assertEqual((self.modes, self.graphs_run), (["max-autotune"] * 2, 6))  # With gradients, and without.

    def test_a_fault_in_compiled_code_alone_is_blamed_on_its_module(self):
        self.fault = lambda result: scaled_gradient(result, 1.01)
        self.verdict("ok", self.case)
        self.assertEqual(self.verdict("math", self.case, compiled=True).culprit, "linear")

    def test_a_fault_that_only_a_replay_has_fails(self):
        self.fault = lambda result: result * 1.01 if self.graphs_run > 2 else result
        self.verdict("math", self.case, compiled=True)

    def test_rehearsals_leave_no_trace_in_the_run_that_is_judged(self):
        def inputs():
            return torch.randn(4, 8), SimpleNamespace(past=[])

        self.record(case := small_case(Stateful, inputs, train=True), force=True)
        self.verdict("ok", case, compiled=True)
        self.assertIn((len(self.modes), self.graphs_run), [(1, 3), (1, 6)])  # torch 2.6 makes two graphs of it.

    def test_switching_the_stance_does_not_use_up_none(self):
        before = sys.getrefcount(None)
        for _ in range(500):
            with eager_stance():
                pass
        self.assertGreater(sys.getrefcount(None), before - 250)

    def test_a_compilers_error_keeps_its_cause(self):
        for raised, words in (
            (ValueError("no such layout"), "raised ValueError: no such layout .test_executors.py"),
            (OSError("C++ compile error\n\nOutput:\n/tmp/x.cpp:3:1: error: no vec"), "compile error: error: no vec"),
            (OSError("at 3:4:\n  x = tl.dot(a)\n  ^\nTypeError('no b')"), "at 3:4: TypeError..no b"),
        ):

            def compiler(graph, inputs, raised=raised):
                raise raised

            with mock.patch("goldens.run.executors.compiled.inductor_backend", return_value=compiler):
                self.assertRaisesRegex(GoldenError, words, self.verdict, "ok", self.case, compiled=True)

    def test_a_fault_that_eager_shares_is_math(self):
        self.verdict("math", applied(torch.cos), compiled=True)

    def test_running_no_graph_is_an_error(self):
        with self.assertRaisesRegex(GoldenError, "ran no compiled graph"), torch.compiler.set_stance("force_eager"):
            self.verdict("ok", self.case, compiled=True)

    def test_active_dropout_draws_the_recorded_masks(self):
        self.record(case := applied(nn.Dropout(0.5), train=True))
        self.verdict("ok", case, compiled=True)
        self.verdict("math", applied(nn.Dropout(0.4), train=True), compiled=True)

    def test_fp64_says_why_it_cannot_be_compiled(self):
        self.assertRaisesRegex(
            GoldenError, "compiled run in fp32", self.verdict, "ok", self.case, torch.float64, compiled=True
        )


class Runtime:
    name = "mine"

    def __init__(self, finish=lambda outputs: outputs):
        self.finish = finish

    def run(self, model, inputs):
        return self.finish([output.clone() for output in model(*inputs)])


class BackendTest(CoreTest):
    def setUp(self):
        super().setUp()
        case = applied(lambda x: {"y": x.sin(), "none": None, "best": x.argmax(1)})
        self.case = replace(case, inputs=lambda: {"x": torch.randn(4, 8)})
        self.record(self.case)

    def test_a_faithful_runtime_passes_on_outputs_alone(self):
        self.assertIn("[cpu fp32 mine]", str(self.verdict("ok", self.case, backend=Runtime())))

    def test_wrong_values_and_shapes_fail(self):
        self.verdict("math", self.case, backend=Runtime(lambda outputs: [outputs[0] * 1.001, outputs[1]]))
        self.verdict("math", self.case, backend=Runtime(lambda outputs: [outputs[0], outputs[1] + 1]))
        self.verdict("structure", self.case, backend=Runtime(lambda outputs: [outputs[0].T, outputs[1]]))

    def test_a_runtime_that_cannot_answer(self):
        for finish, error, message in (
            (lambda outputs: outputs[:1], GoldenError, "must return 2 tensors"),
            (lambda outputs: [output.numpy() for output in outputs], GoldenError, "must return 2 tensors"),
            (lambda outputs: 1 / 0, GoldenError, "mine back end raised ZeroDivisionError"),
            (mock.Mock(side_effect=Unavailable("install it")), Unavailable, "install it"),
        ):
            self.assertRaisesRegex(error, message, self.verdict, "ok", self.case, backend=Runtime(finish))
