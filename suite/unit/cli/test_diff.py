import math
import os
import shutil
import unittest
from dataclasses import replace
from unittest import mock

import torch
from torch import nn

from goldens import GoldenError
from goldens.cli.git import resolve_revision
from goldens.diff.difference import difference
from goldens.diff.report import describe_difference
from goldens.spec.lanes import FP32
from goldens.store.files import save
from suite.unit.support.cases import golden_of
from suite.unit.support.folders import WIDE, small_case, small_net
from suite.unit.support.review import ProjectTest, command, small_golden, with_bound


def widened(old, new):
    return [(row.column, row.key, round(row.factor, 6)) for row in difference(old, new).widened]


class Differences(unittest.TestCase):
    def test_a_golden_equals_itself(self):
        self.assertFalse(difference(small_golden(), small_golden()))

    def test_every_widened_tolerance_is_flagged_and_no_narrowed_one(self):
        old = small_golden()
        for column in ("fp64", "fp32", "cuda fp32"):
            for key in ("output", "grad 1.bias", "input_grad 0", "input 0"):
                for factor in (1.001, 50, math.inf):
                    new = with_bound(old, column, key, factor)
                    self.assertEqual(widened(old, new), [(column, key, factor)])
                    self.assertEqual(widened(new, old), [])
                    self.assertIn(f"WIDENED {column} {key}:", describe_difference(difference(old, new))[-1])

    def test_the_widen_option_is_flagged(self):
        old = small_golden()
        new = replace(old, options=replace(old.options, widen={"output": 3.0}))
        self.assertCountEqual(widened(old, new), [("fp64", "output", 3), ("fp32", "output", 3)])

    def test_a_slower_stored_time_is_flagged(self):
        old, new = (replace(small_golden(), timings={"cpu": {"cpu fp32 step": [r, r, r]}}) for r in (0.5, 0.75))
        self.assertEqual((widened(old, new), widened(new, old)), ([("cpu fp32 step", "time on cpu", 1.5)], []))

    def test_a_dropped_lane_is_flagged(self):
        old = small_golden()
        new = replace(old, precisions=[FP32])  # The truth's tolerances stay in the file.
        self.assertEqual(describe_difference(difference(old, new)), ["DROPPED the fp64 lane"])
        self.assertEqual(describe_difference(difference(new, old)), ["the fp64 lane is new"])

    def test_a_whole_tensor_is_compared_with_a_sketch(self):
        def golden(budget, shift=0):
            def function(x):
                return (
                    x.tanh() + shift,
                    x > shift,
                    torch.complex(x, x + shift),
                    (x + shift).masked_fill(x > 1, math.inf),
                )

            options = {"budget": budget, "dtypes": [torch.float64], "gradients": "none"}
            return golden_of(small_case(lambda: function, lambda: torch.randn(20, 20), **options))

        whole, sketch, changed = golden(None), golden(0), golden(0, 0.1)
        self.assertIn("output 0 is now stored as a sketch", difference(whole, sketch).facts)
        self.assertEqual(difference(whole, sketch).values + difference(sketch, whole).values, [])
        for old, new in ((whole, changed), (changed, whole)):
            self.assertEqual([value.key for value in difference(old, new).values], [f"output {n}" for n in range(4)])

    def test_names_and_shapes(self):
        new = golden_of(small_case(lambda: nn.Sequential(nn.Linear(8, 4)), dtypes=WIDE))
        facts = difference(small_golden(), new).facts
        self.assertIn("grad 3.weight is gone", facts)
        self.assertIn("output: float64 [4, 16] became float64 [4, 4]", facts)


class TwoFiles(ProjectTest):
    def test_exit_status_and_values(self):
        save(small_golden(), self.folder / "a.h5")
        save(golden_of(small_case(lambda: small_net(eps=0.01), dtypes=WIDE)), self.folder / "b.h5")
        self.assertEqual(command("diff", "a.h5", "a.h5"), (0, "no change beyond rounding\n", ""))
        status, out, _ = command("diff", "a.h5", "b.h5")
        self.assertEqual(status, 1)
        self.assertIn("values changed in 7 tensors", out)
        self.assertEqual(command("diff", "a.h5", "c.h5"), (2, "", "goldens: c.h5 does not exist.\n"))
        self.assertIn("needs a second file", command("diff", "a.h5")[2])


@unittest.skipUnless(shutil.which("git"), "git is not installed")
class Revisions(ProjectTest):
    def put(self, name, golden=None, root="."):
        path = self.folder / root / "data" / "goldens" / f"{name}.h5"
        save(replace(golden or small_golden(), name=name), path)
        return path

    def test_changed_added_removed_and_untracked(self):
        self.put("Same"), self.put("Löser")
        gone = self.put("Gone")
        self.commit()
        self.assertEqual(command("diff"), (0, "Against HEAD: 3 unchanged; 0 tolerances widened\n", ""))
        gone.unlink()
        self.put("Löser", with_bound(small_golden(), "fp32", "output", 2))
        self.git("add", self.put("Staged"))
        self.put("Untracked")
        status, out, _ = command("diff")
        self.assertEqual(status, 1)
        for line in ("Gone: removed", "Löser: changed", "WIDENED fp32 output", "Staged: added", "Untracked: added"):
            self.assertIn(line, out)
        self.assertNotIn("Same", out)
        self.commit()
        self.assertEqual(command("diff")[0], 0)
        self.assertEqual(command("diff", "HEAD~1")[1], out.replace("HEAD", "HEAD~1"))

    def test_a_project_below_the_top_of_the_repository(self):
        path = self.put("Net", root="sub dir")
        (self.folder / "sub dir" / "setup.py").touch()
        self.commit()
        self.put("Net", with_bound(small_golden(), "fp32", "output", 2), root="sub dir")
        os.chdir(path.parent)
        self.assertIn("1 changed; 1 tolerance widened", command("diff")[1])

    def test_a_damaged_golden_does_not_hide_the_others(self):
        damaged = self.put("A")
        self.commit()
        damaged.write_bytes(b"")
        self.put("B")
        status, out, err = command("diff")
        self.assertEqual(status, 2)
        self.assertIn("A.h5 is empty", err)
        self.assertIn("B: added", out)

    def test_what_git_cannot_do_is_named(self):
        self.assertIn("is not in a git repository", command("diff")[2])
        self.git("init", "-q")
        self.assertIn("has no commit yet", command("diff")[2])
        self.commit()
        self.assertIn("There are no goldens", command("diff")[2])
        for rev in ("nowhere", "--all", "--git-dir", "", "HEAD..HEAD", "^HEAD", "HEAD:pyproject.toml", "0" * 40):
            with self.assertRaisesRegex(GoldenError, "is not a revision"):
                resolve_revision(self.folder, rev)
        self.assertEqual(resolve_revision(self.folder, ":/Record"), self.git("rev-parse", "HEAD").strip())
        with mock.patch.dict(os.environ, PATH=str(self.folder)):
            self.assertIn("needs git", command("diff")[2])
