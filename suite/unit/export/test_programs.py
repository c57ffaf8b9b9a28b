"""What export_model returns, used the way its callers use it."""

import ctypes
import json
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from goldens.export import ExportError, WebGPU, export_model
from goldens.export.api import optional_module, write_program
from goldens.export.backends import find_compiler
from suite.unit.export.support import STRICT_C, WARNINGS, Wrapper, needing, normal, run, run_javascript

# For each dtype: the typed array, two values, and those values plus 2.
TYPED = {
    torch.uint8: ("Uint8Array", [1, 255], [3, 1]),
    torch.uint16: ("Uint16Array", [40000, 65535], [40002, 1]),
    torch.uint32: ("Uint32Array", [3_000_000_001, 2**32 - 1], [3_000_000_003, 1]),
    torch.int8: ("Int8Array", [-5, 127], [-3, -127]),
    torch.int16: ("Int16Array", [-300, 32767], [-298, -32767]),
    torch.int32: ("Int32Array", [-70000, 2**31 - 1], [-69998, 1 - 2**31]),
    torch.bool: ("Int8Array", [0, 1], [1, 1]),
    torch.float32: ("Float32Array", [-0.5, 1.25], [1.5, 3.25]),
}


class ThreeInputs:
    def forward(self, a, b, c):
        return a + b + c


def two_outputs(x):
    return x + 2, F.pad(x, (0, 1)) + 1


def add_two(*tensors):
    return [(each + 2).to(each.dtype) for each in tensors]


def build(source):
    with needing("c"), tempfile.TemporaryDirectory() as folder:
        Path(folder, "net.c").write_text(source, encoding="ascii")
        flags = ["-std=c99", "-O1", "-shared", "-fPIC", *WARNINGS]
        subprocess.run([*find_compiler(), *flags, f"{folder}/net.c", "-o", f"{folder}/net.so", "-lm"], check=True)
        return ctypes.CDLL(f"{folder}/net.so")


def execute_manifest(text, state, *inputs):
    """An interpreter that knows nothing but the manifest. Fresh memory holds junk."""
    manifest = json.loads(text)
    library = build("".join(manifest["functions"].values()))
    memory = {name: np.full(each["size"], 0x7B, np.uint8) for name, each in manifest["buffers"].items()}
    given = {f"input{number}": tensor for number, tensor in enumerate(inputs)}
    given |= {name: state[each["id"]] for name, each in manifest["buffers"].items() if each["id"]}
    for name, tensor in given.items():
        memory[name].view(manifest["buffers"][name]["dtype"])[:] = tensor.numpy().reshape(-1)
    for statement in manifest["statements"]:
        assert statement["global_size"] == statement["local_size"] == [1, 1, 1]
        library[statement["kernel"]](*(memory[name].ctypes for name in statement["args"]))
    outputs = enumerate(manifest["outputs"])
    return [torch.from_numpy(memory[f"output{n}"].view(each["dtype"]).reshape(each["shape"])) for n, each in outputs]


class Manifest(unittest.TestCase):
    def test_three_inputs(self):
        example = torch.zeros(2, 2)
        text, inputs, outputs, state = export_model(ThreeInputs(), "", example, example, example)
        self.assertEqual((inputs, outputs, state), ({"input0": 16, "input1": 16, "input2": 16}, {"output0": 16}, {}))
        self.assertEqual(json.loads(text)["inputs"], [{"size": 16, "dtype": "float32", "shape": [2, 2]}] * 3)
        (total,) = execute_manifest(text, state, example + 1, example + 20, torch.tensor([[300.0, 400], [500, 600]]))
        self.assertEqual(total.tolist(), [[321, 421], [521, 621]])

    def test_two_outputs(self):
        text, _, outputs, state = export_model(two_outputs, "json", torch.zeros(2))
        self.assertEqual(outputs, {"output0": 8, "output1": 12})
        results = execute_manifest(text, state, torch.tensor([1.0, 5.0]))
        self.assertEqual([each.tolist() for each in results], [[3, 7], [2, 6, 1]])

    def test_weights_are_named_and_tied_ones_are_stored_once(self):
        model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 9, bias=False))
        model[3].weight = model[0].weight
        text, _, _, state = export_model(model, "json", torch.zeros(3, dtype=torch.long))
        torch.testing.assert_close(state, dict(model.state_dict()), rtol=0, atol=0)
        self.assertEqual(sum(bool(each["id"]) for each in json.loads(text)["buffers"].values()), 3)
        tokens = torch.tensor([8, 0, 5])
        torch.testing.assert_close(execute_manifest(text, state, tokens), [model(tokens)])

    def test_depth_costs_no_more_memory_or_code(self):
        def cost(layers):
            model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(layers)))
            manifest = json.loads(export_model(model, "json", normal(4, 8))[0])
            scratch = [each["size"] for name, each in manifest["buffers"].items() if name.startswith("scratch")]
            return scratch, len(manifest["functions"])

        self.assertEqual([cost(2), cost(6)], [([128, 128], 3)] * 2)


class CFile(unittest.TestCase):
    def test_net_takes_inputs_then_outputs_and_reports_errors_for_each_call(self):
        table = torch.tensor([10.0, 20.0, 30.0])
        source = export_model(lambda i, x: two_outputs(table[i] + x), "clang", torch.tensor([0, 0]), torch.zeros(2))[0]
        library = build(source)
        library.net_error.restype = ctypes.c_char_p
        x, first, second = np.float32([1, 2]), np.zeros(2, np.float32), np.zeros(3, np.float32)
        for positions, error in (([2, 2**40], b"an index is out of range"), ([2, -3], None)):
            library.net(np.int64(positions).ctypes, x.ctypes, first.ctypes, second.ctypes)
            self.assertEqual(library.net_error(), error)
        self.assertEqual((first.tolist(), second.tolist()), ([33, 14], [32, 13, 1]))

    def test_every_dtype(self):
        results = run(STRICT_C, add_two, *(torch.tensor(row[1], dtype=dtype) for dtype, row in TYPED.items()))
        self.assertEqual([(each.dtype, each.tolist()) for each in results], [(d, row[2]) for d, row in TYPED.items()])


class JavaScriptModule(unittest.TestCase):
    def evaluate(self, model, examples, body):
        program, _, _, state = export_model(model, "webgpu", *examples)
        return run_javascript(program, state, f"const net = await program.load(device, weights); {body}")

    def test_three_inputs_in_calls_that_overlap(self):
        body = """const call = (n) => net(Float32Array.of(n, 2), Float32Array.of(10, 20), Float32Array.of(100, 200));
                  return (await Promise.all([call(1), call(5)])).map(show);"""
        results = self.evaluate(ThreeInputs(), [torch.zeros(2)] * 3, body)
        self.assertEqual(results, [[["Float32Array", [111, 222]]], [["Float32Array", [115, 222]]]])

    def test_two_outputs(self):
        results = self.evaluate(two_outputs, [torch.zeros(2)], "return show(await net(Float32Array.of(1, 5)));")
        self.assertEqual(results, [["Float32Array", [3, 7]], ["Float32Array", [2, 6, 1]]])

    def test_every_dtype_comes_back_in_its_typed_array(self):
        arguments = ", ".join(f"new {array}({values})" for array, values, _ in TYPED.values())
        examples = [torch.zeros(2, dtype=dtype) for dtype in TYPED]
        results = self.evaluate(add_two, examples, f"return show(await net({arguments}));")
        self.assertEqual(results, [[array, expected] for array, _, expected in TYPED.values()])

    def test_bad_calls_are_rejected_and_the_next_call_works(self):
        table = torch.tensor([7, 8, 2**30])
        calls = {
            "": "takes 1 typed arrays, not 0",
            "Float32Array.of(0, 1)": "input0 is int64: pass Int32Array or BigInt64Array, not Float32Array",
            "Int32Array.of(0)": "pass 2 elements, not 1",
            "BigInt64Array.of(0n, 2n ** 32n)": "4294967296, which does not fit in 32 bits",
            "Int32Array.of(0, 3)": "an index is out of range",
            "Int32Array.of(0, 2)": "an int64 value does not fit",
        }
        failures = ", ".join(f"await failure(net({arguments}))" for arguments in calls)
        body = f"return [{failures}, show(await net(BigInt64Array.of(1n, -3n)))];"
        *messages, result = self.evaluate(lambda i: table[i] * 2, [torch.tensor([0, 0])], body)
        for message, expected in zip(messages, calls.values(), strict=True):
            self.assertIn(expected, message)
        self.assertEqual(result, [["Int32Array", [16, 14]]])

    def test_weights_come_from_bytes_or_a_url_and_must_match(self):
        model = nn.Linear(2, 1, bias=False)
        model.weight.data = torch.tensor([[3.0, 4.0]])
        body = """const edited = (from, to) => Buffer.from(weights.toString("latin1").replace(from, to), "latin1");
                  const wrong = [weights.subarray(0, -1), edited("[1,2]", "[2,1]"), edited("weight", "height"),
                                 Buffer.from("<html>Not found</html>"), undefined];
                  const messages = [];
                  for (const each of wrong) messages.push(await failure(program.load(device, each)));
                  const fetched = await program.load(device, `data:;base64,${weights.toString("base64")}`);
                  return [...messages, show(await fetched(Float32Array.of(10, 1)))];"""
        *messages, result = self.evaluate(model, [torch.zeros(2)], body)
        causes = ["cut short", "has F32 [2,1]", "nothing of that name", "not a safetensors file", "Pass the weights"]
        for message, cause in zip(messages, causes, strict=True):
            self.assertIn(cause, message)
        self.assertEqual(result, [["Float32Array", [34]]])


class InputsAndOutputs(unittest.TestCase):
    def test_outputs_that_are_inputs_weights_or_each_other(self):
        weight = normal(3)

        def model(x, _unused):
            doubled = x * 2
            x += 1
            return x, weight, doubled, doubled, doubled.T, doubled[0, 0]

        x = normal(3, 2).T
        for backend in (STRICT_C, WebGPU()):
            with self.subTest(backend.name):
                results = run(backend, model, x, torch.zeros(0))
                torch.testing.assert_close(results, list(model(x.clone(), None)), rtol=0, atol=0)


class WriteProgram(unittest.TestCase):
    def test_the_files_hold_the_program_and_the_weights_under_the_models_own_names(self):
        model, x = nn.Linear(3, 2), normal(4, 3)
        with needing("webgpu"), tempfile.TemporaryDirectory() as folder:
            paths = write_program(Wrapper(model), [x], "json", Path(folder, "new"), "net v1.0")
            self.assertEqual([path.name for path in paths], ["net v1.0.json", "net v1.0.safetensors"])
            state = optional_module("safetensors.torch", "safetensors").load(paths[1].read_bytes())
            self.assertEqual(set(state), {"weight", "bias"})
            torch.testing.assert_close(execute_manifest(paths[0].read_text(), state, x), [model(x)])

    def test_a_name_cannot_leave_the_folder(self):
        with tempfile.TemporaryDirectory() as folder, self.assertRaisesRegex(ExportError, "path separators"):
            write_program(Wrapper(nn.ReLU()), [normal(2)], "json", Path(folder, "inner"), "../net")
