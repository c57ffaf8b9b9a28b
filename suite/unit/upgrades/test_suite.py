"""An upgrade of a whole suite, through the commands and pytest."""

import json
import os
from unittest import mock

from suite.unit.support.projects import ProjectTest

LIBRARY = """
import os, torch

__version__ = os.environ["RELEASE"]

def activate(x, kind):
    is_new = __version__ == "2"
    y = torch.nn.functional.leaky_relu(x, 0.2 if is_new and kind == "bug" else 0.1)
    return {"hidden": y} | ({"extra": x * 2} if is_new else {})
"""
CASES = """
import functools, goldens, library, torch

class Net(goldens.GoldenCase, variants=["a", "b", "y bug", "z bug"], dtypes=[torch.float32], devices=["cpu"]):
    def model(self):
        return functools.partial(library.activate, kind=self.variant.split()[-1])

    def inputs(self):
        return torch.randn(4, 8)
"""


class SuiteTest(ProjectTest):
    def setUp(self):
        super().setUp()
        self.write(LIBRARY, file="library.py", header="")
        self.write(CASES, header="")
        with self.release("1"):
            self.goldens("record")
        self.before = self.files()

    def release(self, version):
        return mock.patch.dict(os.environ, RELEASE=version)

    def files(self):
        return {name: self.golden(f"Net.{name}").read_bytes() for name in ("a", "b", "y bug", "z bug")}

    def kept(self):
        return [name for name, data in self.files().items() if data == self.before[name]]

    def test_each_cause_is_told_once_and_changed_numbers_first(self):
        with self.release("2"):
            out = self.goldens("check", "--json", "r.json", "--html", "r.html", status=1).out
        self.assertEqual((out.count("the math changed"), out.count("the numbers are the same")), (1, 1))
        self.assertRegex(out, r"(?s)Net.y bug \[.*library 1, now 2.*same cause in Net.z bug.*2 cases: the structure")
        results = [check["result"] for check in json.loads((self.folder / "r.json").read_text())["checks"]]
        self.assertEqual([result["numbers"] for result in results], ["same", "same", "changed", "changed"])
        self.assertEqual(results[0]["libraries"], {"library": ["1", "2"]})
        self.assertRegex((self.folder / "r.html").read_text(), "(?s)Numbers: <code>changed.*Numbers: <code>same")

    def test_same_numbers_accepts_exactly_those_and_plain_record_says_what_it_accepts(self):
        with self.release("2"):
            self.assertIn("2 not accepted", self.goldens("record", "--same-numbers", status=1).out)
            self.assertEqual(self.kept(), ["y bug", "z bug"])
            self.assertEqual(self.goldens("record").out.count("ACCEPTED a change of the numbers"), 2)
            self.goldens("record", "--same-numbers")
            self.goldens("check")

    def test_the_same_under_pytest(self):
        with self.release("2"):
            self.pytest("--goldens-record", "--goldens-same-numbers", status=1)
        self.assertEqual(self.kept(), ["y bug", "z bug"])

    def test_a_new_version_alone_changes_no_file(self):
        with self.release("1.1"):
            self.goldens("record")
        self.assertEqual(self.files(), self.before)
