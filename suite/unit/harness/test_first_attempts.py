"""What people write at the first attempt either works or says what to write."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn

import goldens
from suite.unit.support.folders import WIDE, FolderTest, small_case


@dataclass
class Graph:
    x: torch.Tensor


class GraphNet(nn.Linear):
    def forward(self, graph):
        return super().forward(graph.x)


class FirstAttempts(FolderTest):
    def test_an_object_is_one_argument(self):
        for name, model, make in (
            ("dataclass", lambda: GraphNet(8, 4), lambda: Graph(torch.randn(4, 8))),
            ("object", lambda: GraphNet(8, 4), lambda: SimpleNamespace(x=torch.randn(4, 8))),
            ("packed", lambda: nn.GRU(8, 4), lambda: nn.utils.rnn.pack_sequence(list(torch.randn(2, 3, 8)))),
        ):
            with self.subTest(name):
                path = self.folder / f"{name}.h5"
                goldens.record(small_case(model, lambda make=make: (make(),)), path, WIDE)
                self.assertTrue(goldens.check(small_case(model, make), path).ok)

    def test_a_list_is_told_how_to_be_one_argument(self):
        with self.assertRaisesRegex(goldens.GoldenError, r"returned a list.*\(value,\)"):
            goldens.record(small_case(inputs=lambda: [torch.randn(4, 8)]), self.path)

    def test_a_class_is_told_what_to_return(self):
        for kind, remedy in ((nn.Tanh, r"Return Tanh\(\.\.\.\)"), (torch.autograd.Function, r"Return Function\.apply")):
            with self.subTest(kind.__name__), self.assertRaisesRegex(goldens.GoldenError, remedy):
                goldens.record(small_case(lambda kind=kind: kind), self.path)

    def test_a_timestep_that_bf16_cannot_hold_is_told_about_cast(self):
        def model():
            return lambda x, step: x * step.sin().to(x.dtype)

        def inputs():
            return torch.randn(4, 8), torch.tensor(981.0)

        with self.assertRaisesRegex(goldens.GoldenError, r"bf16 lane .* cast\(\)"):
            goldens.record(small_case(model, inputs), self.path)
        case = small_case(model, inputs, cast=lambda key, dtype: torch.float32 if key == "input 1" else dtype)
        goldens.record(case, self.path)
        self.assertTrue(goldens.check(case, self.path, dtype=torch.bfloat16).ok)

    def test_recording_says_when_weights_are_outside_the_model(self):
        def model():
            holder = SimpleNamespace(net=nn.Linear(8, 4))
            return lambda x: holder.net(x)

        self.assertIn("does not hold 2 of the parameters", str(goldens.record(small_case(model), self.path, WIDE)))
        self.assertNotIn("does not hold", str(goldens.record(small_case(), self.folder / "held.h5", WIDE)))

    def test_an_error_is_not_placed_in_the_code_that_calls_the_case(self):
        with self.assertRaisesRegex(goldens.GoldenError, r"inputs\(\) raised TypeError.*'self'$"):
            goldens.record(small_case(inputs=lambda self: None), self.path)

    def test_recording_says_when_no_gradient_flows(self):
        for options, said in (
            ({"loss": lambda output, _: output.detach().sum()}, True),
            ({"outputs": lambda output, _: output.detach()}, True),
            ({"gradients": "none"}, False),
            ({}, False),
        ):
            with self.subTest(list(options)):
                recording = goldens.record(small_case(**options), self.path, WIDE, dry_run=True)
                self.assertEqual("no gradient was computed" in str(recording), said)
