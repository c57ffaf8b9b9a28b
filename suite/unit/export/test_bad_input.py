"""What cannot be exported or run gets an error that names the cause, never a wrong program."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import unittest
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

from goldens import Case
from goldens.base.errors import GoldenError, Unavailable
from goldens.export import C, ExportError, OnnxRuntime, TorchExport, WebGPU, export_model
from goldens.export.backends import find_compiler
from goldens.run.executors.deployed import Deployed
from goldens.run.runner import Runner
from goldens.spec.lanes import Lane
from suite.unit.export.support import STRICT_C, Wrapper, needing, normal, run


class Sorted(nn.Module):
    def forward(self, x):
        return x.sort().values


class LogGamma(nn.Module):
    def forward(self, x):
        return x.lgamma()


class Refusals(unittest.TestCase):
    def assert_refused(self, model, inputs, *phrases, target="clang"):
        with self.assertRaises(GoldenError) as caught, contextlib.redirect_stderr(io.StringIO()) as noise:
            export_model(model, target, *inputs)
        for phrase in phrases:
            self.assertIn(phrase, str(caught.exception))
        self.assertEqual(noise.getvalue(), "")

    def test_unknown_target(self):
        for target in ("wgpu", "JSON", None, normal(2)):
            self.assert_refused(nn.ReLU(), [normal(2)], "Unknown target", '"webgpu"', target=target)

    def test_every_unsupported_operator_is_listed_with_its_module(self):
        model = nn.Sequential(Sorted(), nn.ReLU(), nn.Sequential(LogGamma(), Sorted()))
        lines = ("aten.sort.default, in 0 (Sorted), 2.1 (Sorted)", "aten.lgamma.default, in 2.0 (LogGamma)")
        self.assert_refused(model, [normal(3)], *lines)

    def test_dtypes_that_the_target_lacks(self):
        half = nn.Linear(2, 2).half()
        self.assert_refused(half, [normal(2).half()], "no float16, in weight weight, weight bias, input0")
        self.assert_refused(lambda x: x.double().exp().float(), [normal(2)], "no float64", target="webgpu")
        self.assert_refused(lambda x: x.bfloat16(), [normal(2)], "no bfloat16", target="json")

    def test_int64_values_beyond_32_bits_in_webgpu(self):
        large = torch.tensor([2**31])
        self.assert_refused(lambda x: x + 2**31, [large * 0], "constant 2147483648", target="webgpu")
        self.assert_refused(lambda x: x + large, [large * 0], "int64 weight", target="webgpu")

    def test_data_dependent_control_flow_names_the_line(self):
        def branch(x):
            return x + 1 if x.sum() > 0 else x - 1

        self.assert_refused(branch, [normal(3)], "data-dependent", "test_bad_input.py", "if x.sum() > 0", "torch.where")

    def test_data_dependent_control_flow_in_a_case_names_the_line(self):
        def branch(x):
            return x + 1 if x.sum() > 0 else x - 1

        runner = Runner(Case("Branch", lambda: branch, lambda: normal(3)), executor=Deployed(TorchExport()))
        with self.assertRaisesRegex(ExportError, r"control flow at .*test_bad_input.py:\d+\n.*x.sum.*\n.*torch.where"):
            runner(Lane("cpu", "fp32"))

    def test_data_dependent_shapes_and_numbers(self):
        for model in (lambda x: x[x > 0].sum(), lambda x: x.nonzero() + 1, lambda x: x * x.argmax().item()):
            self.assert_refused(model, [normal(3)], "data-dependent")

    def test_training_mode(self):
        self.assert_refused(nn.Dropout(), [normal(3)], "dropout", "model.eval()")
        norm = nn.BatchNorm1d(2)
        self.assert_refused(norm, [normal(3, 2)], "running_mean", "model.eval()")
        self.assertEqual(norm.running_mean.tolist(), [0, 0])

    def test_what_is_not_a_model_an_input_or_an_output(self):
        self.assert_refused(nn.ReLU, [normal(2)], "pass an nn.Module")
        self.assert_refused(nn.ReLU(), [[normal(2)]], "input0 is a list")
        self.assert_refused(lambda x: {"y": x}, [normal(2)], "returned dict")
        self.assert_refused(nn.Linear(3, 3), [normal(2)], "could not trace")


class Named(nn.Module):
    NAMES = ('*/ #error "x" /*', "`${x}` \\", "</script>\n", "??/", "__proto__", "__metadata__", "net", "вес\u2028")

    def __init__(self):
        super().__init__()
        for number, name in enumerate(self.NAMES):
            self.register_parameter(name, nn.Parameter(torch.tensor([float(number)])))

    def forward(self, x):
        return torch.cat(list(self.parameters())) + x


class WhileRunning(unittest.TestCase):
    def test_no_name_breaks_the_program(self):
        for backend in (STRICT_C, WebGPU()):
            with self.subTest(backend.name):
                self.assertEqual(run(backend, Named(), torch.ones(1))[0].tolist(), list(range(1, 9)))

    def test_an_index_out_of_range_is_reported_and_reads_nothing_outside(self):
        def model(x, i):
            return F.embedding(i, x), x.gather(0, i[:, None]), x[i], x.index_select(1, i), F.pad(x, (1, 1, 1, 1))

        for backend in (C(["-O0", *sanitizers()]), WebGPU()):
            with self.subTest(backend.name), self.assertRaisesRegex(ExportError, r"\n.*an index is out of range\.$"):
                run(backend, model, normal(3, 3), torch.tensor([3, -4, 2**31 - 1, -(2**31)]))

    def test_integer_division_by_zero(self):
        a, b = torch.tensor([[1, -(2**31)], [0, -1]], dtype=torch.int32)
        for backend in (STRICT_C, WebGPU()):
            with self.subTest(backend.name), self.assertRaisesRegex(ExportError, "divided by zero"):
                run(backend, lambda a, b: a // b, a, b)


def sanitizers():
    """The flags that make a stray read fatal, if this compiler has them."""
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    with needing("c"), tempfile.TemporaryDirectory() as folder:
        command = [*find_compiler(), *flags, "-xc", "-", "-o", f"{folder}/probe"]
        built = subprocess.run(command, input=b"int main(void) { return 0; }", capture_output=True).returncode == 0
        return flags if built and subprocess.run([f"{folder}/probe"], capture_output=True).returncode == 0 else []


class AbsentBackEnds(unittest.TestCase):
    def test_each_names_its_install_command(self):
        commands = {C: "apt-get install gcc", WebGPU: "npm install", OnnxRuntime: "pip install onnx onnxscript"}
        with mock.patch.dict(os.environ, PATH="", CC=""), mock.patch.dict(sys.modules, onnx=None):
            for backend, command in commands.items():
                with self.subTest(backend.name), self.assertRaisesRegex(Unavailable, command):
                    backend().run(Wrapper(nn.ReLU()), [normal(2)])

    def test_cc_is_obeyed(self):
        with mock.patch.dict(os.environ, CC="no-such-cc -m64"), self.assertRaisesRegex(Unavailable, "no-such-cc"):
            C().run(Wrapper(nn.ReLU()), [normal(2)])

    def test_a_failed_build_shows_the_compilers_words(self):
        with self.assertRaisesRegex(ExportError, "no-such-flag"):
            run(C("--no-such-flag"), nn.ReLU(), normal(2))
