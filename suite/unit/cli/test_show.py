import os
import shlex
import shutil
import sys
import unittest
from dataclasses import replace
from pathlib import Path

import numpy as np

import goldens
from goldens.diff.listing import describe_golden
from goldens.store.files import save
from goldens.store.paths import golden_path
from suite.unit.support.review import ProjectTest, command, small_golden, with_bound

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def nudged(golden, key):
    """One stored value moved by one ulp."""
    values = golden.tensors[key].values.copy()
    values.flat[0] = np.nextafter(values.flat[0], np.inf)
    return replace(golden, tensors=golden.tensors | {key: replace(golden.tensors[key], values=values)})


class Listing(unittest.TestCase):
    def test_any_stored_value_changes_exactly_one_line(self):
        golden = small_golden()
        before = describe_golden(golden).splitlines()
        for key in (key for key, summary in golden.tensors.items() if summary.values is not None):
            after = describe_golden(nudged(golden, key)).splitlines()
            self.assertEqual(sum(a != b for a, b in zip(before, after, strict=True)), 1, key)

    def test_calibrated_widened_and_blind_tolerances_are_marked(self):
        golden = with_bound(small_golden(), "cuda fp32", "grad 1.bias", 1e9)
        golden = replace(
            golden,
            options=replace(golden.options, widen={"output": 2.0}),
            timings={"Some CPU": {"cpu fp32 forward": [0.5, 0.4, 0.6]}},
            notes=["a remark"],
        )
        text = describe_golden(golden)
        self.assertIn(f"recorded with torch {golden.torch_version} on cpu", text)
        self.assertIn("lane cuda fp32 (calibrated): zeros would pass for 1 of 8 tensors", text)
        self.assertIn("time of cpu fp32 forward on Some CPU: 0.500x (0.400 to 0.600)", text)
        self.assertIn("note: a remark", text)
        allowed = 2 * golden.tolerances["fp32"]["output"].distance / golden.tensors["output"].norm
        self.assertRegex(text, rf"\* +{allowed:.1e}\* +{allowed:.1e}\* +output \[4, 16\]")
        self.assertRegex(text, r"\d +\S+! +grad 1.bias \[16\]")


class Command(ProjectTest):
    def test_the_text_is_the_same_by_any_path_or_by_name(self):
        save(small_golden(), golden_path("Small", self.folder / "test_small.py"))
        save(small_golden(), self.folder / "other name")
        status, out, _ = command("show", "Small")
        self.assertEqual((status, out.splitlines()[0]), (0, "case: Small"))
        self.assertEqual(command("show", "other name")[1], out)
        self.assertEqual(command("show", "--textconv", self.folder / "other name")[1], out)

    def test_a_change_below_the_printed_digits_shows(self):
        save(small_golden(), self.path)
        before = command("show", self.path)[1]
        save(with_bound(small_golden(), "fp32", "output", 1 + 1e-12), self.path)
        self.assertNotEqual(command("show", self.path)[1], before)

    def test_a_damaged_file_is_an_error_except_for_git(self):
        self.assertEqual(command("show", "absent.h5"), (2, "", "goldens: absent.h5 does not exist.\n"))
        for content, cause in ((POINTER, "is a Git LFS pointer"), (b"", "is empty"), (b"junk", "is damaged")):
            self.path.write_bytes(content)
            status, _, err = command("show", self.path)
            self.assertEqual(status, 2)
            self.assertIn(f"{self.path} {cause}", err)
            status, out, _ = command("show", "--textconv", self.path)
            self.assertEqual(status, 0)
            self.assertTrue(out.startswith(f"This file {cause}"), out)

    @unittest.skipUnless(shutil.which("git"), "git is not installed")
    def test_git_diff_reads_it(self):
        (self.folder / ".gitattributes").write_text("*.h5 binary diff=goldens\n")
        self.path.write_bytes(POINTER)
        self.commit()
        save(small_golden(), self.path)
        os.environ["PYTHONPATH"] = str(Path(goldens.__file__).parents[1])
        self.git("config", "diff.goldens.textconv", shlex.join([sys.executable, "-m", "goldens", "show", "--textconv"]))
        diff = self.git("diff")
        self.assertIn("\n-This file is a Git LFS pointer", diff)
        self.assertIn("\n+case: Small\n", diff)
