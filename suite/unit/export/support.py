"""What the export tests share."""

import contextlib
import json
import os
import tempfile
import unittest
from pathlib import Path

import numpy as np
import torch
from torch import nn

from goldens.base.errors import Unavailable
from goldens.export import C
from goldens.export.api import optional_module
from goldens.export.node import find_node

WARNINGS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
STRICT_C = C(["-O1", *WARNINGS])


@contextlib.contextmanager
def needing(name):
    """Skip if the back end is absent, unless GOLDENS_REQUIRE names it."""
    try:
        yield
    except Unavailable as error:
        if name in (word.strip() for word in os.environ.get("GOLDENS_REQUIRE", "").split(",")):
            raise AssertionError(f"GOLDENS_REQUIRE names {name}: {error}") from error
        raise unittest.SkipTest(str(error)) from error


class Wrapper(nn.Module):
    """A module or function in the form that back ends take."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        outputs = self.model(*inputs)
        return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def run(backend, model, *inputs):
    with needing(backend.name):
        return backend.run(Wrapper(model).eval(), inputs)


def normal(*shape, seed=0):
    """NumPy's legacy generator gives the same values under every torch release."""
    return torch.from_numpy(np.random.RandomState([seed, *shape]).standard_normal(shape)).float()


def distance(a, b):
    return float((a.double() - b.double()).norm())


def assert_as_accurate(test, actual, eager, truth):
    """As a golden would: within 4 times eager's own distance from fp64, and integers and infinities exactly."""
    test.assertEqual((actual.shape, actual.dtype), (eager.shape, eager.dtype))
    exact = ~eager.isfinite() if eager.is_floating_point() else torch.ones(eager.shape, dtype=torch.bool)
    np.testing.assert_array_equal(actual.numpy()[exact.numpy()], eager.numpy()[exact.numpy()])
    if not exact.all():
        actual, eager, truth = actual[~exact], eager[~exact], truth[~exact]
        half_ulp = torch.finfo(eager.dtype).eps / 2 * float(truth.double().norm())
        test.assertLessEqual(distance(actual, truth), 4 * max(distance(eager, truth), half_ulp))


def widened(tensors):
    return [each.double() if each.is_floating_point() else each for each in tensors]


_SCRIPT = """\
import {{ readFileSync }} from "node:fs";
import program from "./net.mjs";
globalThis.gpu = (await import(process.argv[2])).create([]);
const device = await (await gpu.requestAdapter()).requestDevice();
const weights = readFileSync(new URL("net.safetensors", import.meta.url));
const show = (arrays) => arrays.map((values) => [values.constructor.name, [...values]]);
const failure = (promise) => promise.then(() => "no error", (error) => `${{error.name}}: ${{error.message}}`);
console.log(JSON.stringify(await (async () => {{ {body} }})()));
device.destroy();
process.exit();
"""


def run_javascript(program, state, body):
    """What `body` returns when it uses the module as a page would, with `program`, `device` and `weights` at hand."""
    with needing("webgpu"), tempfile.TemporaryDirectory() as name:
        node, folder = find_node(), Path(name)
        optional_module("safetensors.torch", "safetensors").save_file(state, folder / "net.safetensors")
        (folder / "net.mjs").write_text(program, encoding="utf-8")
        (folder / "page.mjs").write_text(_SCRIPT.format(body=body), encoding="utf-8")
        process = node.run(folder / "page.mjs")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)
