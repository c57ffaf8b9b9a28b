"""`goldens dump`, `goldens compare` and their reports, and the walk-through in the docs."""

import importlib.util
import json
import re
import unittest
from pathlib import Path

import numpy as np

from suite.unit.support.projects import ProjectTest, case_source

PAGE = Path(__file__).parents[3] / "docs" / "ports.md"


class Commands(ProjectTest):
    def test_a_port_passes_and_then_fails_in_every_report(self):
        self.write(case_source(body="def model(self): return torch.nn.Sequential(torch.nn.Linear(8, 9))"))
        self.assertIn("3 arrays", self.goldens("dump", "Net", "-o", "given.npz").out)
        given = np.load(self.folder / "given.npz")
        y = given["input 0"] @ given["weight 0.weight"].T + given["weight 0.bias"]
        np.savez(self.folder / "run.npz", y=y)
        self.assertIn("ok in 1 tensor", self.goldens("compare", "Net", "run.npz", "--dtype", "fp32").out)

        name = "<script>\x1b"
        np.savez(self.folder / "run.npz", **{name: y * 2})
        done = self.goldens("compare", "Net", "run.npz", "--html", "page.html", "--json", status=1)
        data, page = json.loads(done.out), (self.folder / "page.html").read_text()
        self.assertEqual((data["ok"], data["first_wrong"], data["culprit"]), (False, name, "0"))
        self.assertGreater(data["rows"][0]["error"], data["rows"][0]["allowed"])
        self.assertIn("<svg", page)
        self.assertIn("constant factor of 2", page)
        self.assertNotIn("<script", page)
        self.assertNotIn("\x1b", page + done.err)

        self.assertIn(
            "could not be read", self.goldens("compare", "Net", "no.npz", "--html", "page.html", status=2).err
        )
        self.assertFalse((self.folder / "page.html").exists())
        self.assertIn(".safetensors or .npz", self.goldens("dump", "Net", "-o", "given.pt", status=2).err)


@unittest.skipUnless(all(map(importlib.util.find_spec, ["jax", "transformers"])), "needs: pip install jax transformers")
class WalkThrough(unittest.TestCase):
    def test_the_llama_fails_as_shown_and_passes_once_it_is_fixed(self):
        page = PAGE.read_text(encoding="utf-8")
        source = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
        (shown,) = re.findall(r"```text\n(.*?)```", page, re.DOTALL)

        def result_of(source):
            names = {"print": str}
            exec(source, names)
            return names["result"]

        def without_figures(text):
            return {" ".join(re.sub(r" \d[\d.e+-]*", " ", line).split()) for line in text.splitlines()} - {"..."}

        self.assertLessEqual(without_figures(shown), without_figures(str(result_of(source))))
        before, after = re.search(r"Change `(.*?)` to\s`(.*?)`", page).groups()
        fixed = result_of(source.replace(before, after))
        self.assertEqual((fixed.ok, fixed.output_judged, fixed.unpaired), (True, True, []))
