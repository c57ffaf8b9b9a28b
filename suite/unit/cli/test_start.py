"""What the package and the command do before any work."""

import ast
import subprocess
import sys
import unittest
from pathlib import Path

import goldens
from suite.unit.support.projects import REPOSITORY


class Starting(unittest.TestCase):
    def test_help_and_version_import_no_torch(self):
        for flag, expected in (("--help", "record the goldens"), ("--version", f"goldens {goldens.__version__}\n")):
            command = [sys.executable, "-X", "importtime", "-m", "goldens", flag]
            done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=True)
            imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
            self.assertIn(expected, done.stdout)
            self.assertEqual(imported & {"goldens", "torch", "numpy"}, {"goldens"})

    def test_type_checkers_see_the_names_that_are_loaded_lazily(self):
        source = ast.parse(Path(goldens.__file__).read_text(encoding="utf-8"))
        block = next(node for node in source.body if isinstance(node, ast.If))
        seen = {alias.name: line.module for line in block.body for alias in line.names}
        self.assertEqual(seen, {name: getattr(goldens, name).__module__ for name in goldens.__all__})
        self.assertLessEqual(set(goldens.__all__), set(dir(goldens)))
        self.assertFalse(hasattr(goldens, "chek"))

    def run_python(self, source):
        done = subprocess.run([sys.executable, "-c", source], cwd=REPOSITORY, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_the_compiler_is_imported_only_by_a_model_that_uses_it(self):
        self.run_python("""
import sys, tempfile, torch, goldens
from suite.unit.support.folders import small_case, small_net

compiled = []

def backend(graph, inputs):
    compiled.append(graph.graph)
    return graph

def model():
    net = torch.compile(small_net(), backend=backend)
    net(torch.zeros(4, 8))
    return net

with tempfile.TemporaryDirectory() as folder:
    path = folder + "/golden.h5"
    goldens.record(small_case(), path)
    assert goldens.check(small_case(), path, dtype=torch.float16)
    assert "torch._dynamo" not in sys.modules
    # Its first call is under a mode. Had that counted, the code would stay uncompiled for good.
    assert goldens.check(small_case(model), path, dtype=torch.float64) and not compiled
    assert goldens.check(small_case(model), path) and compiled
""")
