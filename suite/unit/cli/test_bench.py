import importlib
import importlib.util
import shutil
import sys
import tempfile
import types
import unittest
from pathlib import Path
from unittest import mock

from goldens import GoldenError
from goldens.cli.revision import Tree, extract
from suite.unit.support.projects import ProjectTest, case_source

MODEL = """
import time
def build(seconds={}):
    def model(x):
        time.sleep(seconds)
        return x * 2
    return model
"""
CASES = [
    "import own_net",
    case_source("Slower", "def model(self): return own_net.build()"),
    case_source("Faster", "def model(self): return own_net.build(0.021 - own_net.build.__defaults__[0])"),
]


@unittest.skipUnless(shutil.which("git"), "needs git")
class Benching(ProjectTest):
    def files(self):
        return {file: file.read_bytes() for file in self.folder.rglob("*") if file.is_file()}

    def test_each_side_times_its_own_code_and_the_checkout_is_untouched(self):
        self.write(MODEL.format(0.001), file="src/own_net/__init__.py", header="")
        self.write(*CASES, file="checks/test_scratch.py")
        (self.folder / ".gitattributes").write_text("checks export-ignore\n")
        self.commit()
        self.write(MODEL.format(0.02), file="src/own_net/__init__.py", header="")
        self.write(*CASES, case_source("Added"), file="checks/test_scratch.py")
        before = self.files()
        with mock.patch.object(sys, "path", [*sys.path, str(self.folder / "src")]):  # As `pip install -e` does.
            out = self.goldens("bench", "--against", "HEAD", status=1, processes=True).out
        for part in ("forward", "forward+backward"):
            self.assertIn(f"Slower [cpu fp32 {part}]: slower", out)
            self.assertIn(f"Faster [cpu fp32 {part}]: ok", out)
        self.assertIn("Added: skipped: there is no such case at HEAD", out)
        self.assertEqual(self.files(), before)

    def test_a_bad_revision_is_named(self):
        self.commit()
        self.assertIn("'nowhere' is not a revision", self.goldens("bench", "--against", "nowhere", status=2).err)

    def test_a_project_below_the_repositorys_top_is_copied_alone(self):
        self.write("", file="inner/setup.py", header="")
        self.commit()
        copy = self.folder / "copy"
        extract(self.folder / "inner", "HEAD", copy)
        self.assertEqual({file.name for file in copy.iterdir()}, {"setup.py", ".git"})


class Imports(ProjectTest):
    def setUp(self):
        super().setUp()
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.copy = Path(scratch.name).resolve()
        self.tree = Tree(self.folder, self.copy)
        (self.copy / "lib/own_net").mkdir(parents=True)
        (self.copy / "lib/own_net/__init__.py").write_text("SIDE = 'old'")

    def loaded_from(self, file):
        module = types.ModuleType("own_net")
        module.__file__ = str(file)
        return mock.patch.dict(sys.modules, own_net=module)

    def test_an_editable_installs_finder_is_redirected(self):
        files = {name: self.write("SIDE = 'new'", file=f"lib/{name}/__init__.py") for name in ("own_net", "own_added")}

        class Editable:
            def find_spec(self, name, path, target=None):
                return importlib.util.spec_from_file_location(name, files[name]) if name in files else None

        self.addCleanup(sys.modules.pop, "own_net", None)
        with self.inside(), mock.patch.object(sys, "meta_path", [*sys.meta_path, Editable()]):
            self.tree.enter()
            self.assertEqual(importlib.import_module("own_net").SIDE, "old")
            self.assertEqual(Path.cwd(), self.copy)
            self.tree.require_own_modules()
            with self.assertRaisesRegex(ImportError, "not in the revision"):
                importlib.import_module("own_added")

    def test_code_from_elsewhere_is_refused(self):
        for file in ("lib/own_net/__init__.py", ".venv/lib/site-packages/own_net/__init__.py"):
            with self.loaded_from(self.folder / file), self.assertRaisesRegex(GoldenError, "rather than from the rev"):
                self.tree.require_own_modules()

    def test_an_environment_inside_the_project_stays_on_the_path(self):
        packages = str(self.folder / ".venv/lib/site-packages")
        with mock.patch.object(sys, "path", [str(self.folder / "src"), packages]):
            self.assertEqual(self.tree.search_path(), [str(self.copy / "src"), packages])
