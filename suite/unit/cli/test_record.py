import errno
import subprocess
import sys
from unittest import mock

from goldens.store.files import load
from suite.unit.support.projects import REPOSITORY, ProjectTest, case_source

LOSSY = """
def model(self):
    net = Parts.model(self)
    net.register_forward_hook(lambda module, args, y: y if y.dtype == torch.float64 else y.bfloat16().float())
    return net
"""


class Recording(ProjectTest):
    def test_an_up_to_date_golden_is_not_written_again(self):
        self.write(case_source())
        self.assertIn(f"wrote {self.golden().relative_to(self.folder)}", self.goldens("record").out)
        before = self.golden().read_bytes(), self.golden().stat().st_ino
        self.assertEqual(self.goldens("record").out, "1 case: 1 unchanged\n")
        self.assertEqual((self.golden().read_bytes(), self.golden().stat().st_ino), before)

    def test_a_dry_run_says_would_and_writes_nothing(self):
        self.write(case_source())
        self.assertIn("Net: would be new", self.goldens("record", "--dry-run").out)
        self.assertFalse((self.folder / "data").exists())
        self.goldens("record")
        before = self.golden().read_bytes()
        self.write(case_source(body="scale = 1.5"))
        out = self.goldens("record", "--dry-run").out
        self.assertIn("Net: would change", out)
        self.assertNotIn("wrote", out)
        self.assertEqual(self.golden().read_bytes(), before)
        self.assertIn("values changed", self.goldens("record").out)
        self.goldens("check")

    def test_one_failure_costs_no_other_case_its_file(self):
        self.write(case_source("Bad", "def model(self): raise ValueError('no weights')"), case_source())
        self.write("import absent_module", file="test_broken.py")
        done = self.goldens("record", status=2)
        self.assertIn("ValueError: no weights", done.out)
        self.assertIn("1 new, 1 could not be recorded; 1 problem", done.out)
        self.assertIn("test_broken.py failed to import: ModuleNotFoundError", done.err)
        self.assertEqual(list(self.golden().parent.iterdir()), [self.golden()])

    def test_a_model_unlike_its_reference_exits_1(self):
        self.write(case_source(body="scale = 2.0\ndef reference(self): return Parts().model()"))
        self.assertIn("does not match its reference", self.goldens("record", status=1).out)

    def test_lost_precision_takes_its_own_flag(self):
        self.write(case_source())
        self.goldens("record")
        self.write(case_source(body=LOSSY))
        self.assertIn("--accept-precision", self.goldens("record", status=2).out)
        self.assertIn("WIDENED", self.goldens("record", "--accept-precision").out)

    def test_only_force_replaces_a_damaged_golden(self):
        self.write(case_source())
        self.golden().parent.mkdir(parents=True)
        self.golden().write_bytes(b"damaged")
        self.goldens("record", status=2)
        self.assertEqual(self.golden().read_bytes(), b"damaged")
        self.goldens("record", "--force")
        self.assertEqual(load(self.golden()).name, "Net")

    def test_a_full_disk_leaves_the_old_golden_whole(self):
        self.write(case_source())
        self.goldens("record")
        before = self.golden().read_bytes()
        self.write(case_source(body="scale = 1.5"))
        with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
            self.assertIn("No space left", self.goldens("record", status=2).out)
        self.assertEqual([file.read_bytes() for file in self.golden().parent.iterdir()], [before])

    def test_calibration_reaches_the_file_and_needs_its_device(self):
        self.write(case_source())
        self.assertIn("no cuda:99 device", self.goldens("record", "--calibrate", "cuda:99", status=2).err)
        self.assertFalse(self.golden().exists())
        self.goldens("record", "--calibrate", "cpu")
        self.assertIn("cpu fp32", load(self.golden()).tolerances)

    def test_the_script_records_this_repository_from_anywhere(self):
        command = [sys.executable, REPOSITORY / "scripts" / "regen_goldens.py", "--dry-run", "suite/test_embedding.py"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertIn("2 unchanged", done.stdout)


class Layouts(ProjectTest):
    def test_a_sub_folder_uses_the_roots_goldens(self):
        self.write("SCALE = 1.0", file="own_library.py", header="")
        self.write("import own_library, beside", case_source(), file="checks/test_scratch.py")
        self.write("", file="checks/beside.py", header="")
        (self.folder / "docs").mkdir()
        self.goldens("record", cwd="checks")
        self.assertTrue(self.golden().exists())
        self.assertIn("2 passed", self.goldens("check", cwd="docs").out)

    def test_without_a_marker_goldens_sit_beside_the_test_file(self):
        (self.folder / "pyproject.toml").unlink()
        self.write(case_source(), file="checks/test_scratch.py")
        self.goldens("record")
        self.assertTrue(self.golden(under="checks").exists())
        self.goldens("check", cwd="checks")

    def test_odd_names_stay_text(self):
        names = ["<script>", "a/b", "Сеть", "../up", "-x", "bell\a"]
        self.write(*(case_source(f"Net{i}", options=f"name={name!r}, **QUICK") for i, name in enumerate(names)))
        out = self.goldens("record").out
        self.assertIn("Сеть: new", out)
        self.assertNotIn("\a", out)
        self.assertEqual({load(file).name for file in self.golden().parent.iterdir()}, set(names))
        for name in names:
            self.assertIn("1 case: 2 passed", self.goldens("check", "--", name).out)

    def test_two_cases_of_one_name_record_nothing(self):
        self.write(case_source(), case_source("Other"))
        self.write(case_source(body="scale = 2.0"), file="test_second.py")
        self.assertIn("Two cases are named 'Net'", self.goldens("record", status=2).err)
        self.assertEqual(list(self.golden().parent.iterdir()), [self.golden("Other")])

    def test_an_empty_project_and_an_empty_filter_are_errors(self):
        self.assertIn("No GoldenCase was found", self.goldens("record", status=2).err)
        self.write(case_source())
        for command in ("record", "check"):
            self.assertIn("No case matches 'Nett'. Did you mean 'Net'?", self.goldens(command, "Nett", status=2).err)
