"""The pytest plugin."""

import importlib.util
import os
import unittest
from pathlib import Path
from unittest import mock

from goldens.store.files import load
from suite.unit.support.projects import ProjectTest, case_source, needs_pytest

CONFTEST = """
import os, pytest
@pytest.fixture(autouse=True)
def scale(monkeypatch):
    monkeypatch.setenv("SCALE", "{}")
"""
SCALED = "Parts.scale = property(lambda self: float(os.environ.get('SCALE', 1)))\nimport pytest"
FUNCTION = """
@pytest.mark.parametrize("rows", {})
def test_net(check_golden, rows):
    check_golden(model=Parts().model, inputs=lambda: torch.randn(rows, 8), **QUICK)
"""
LOSSY = """
def test_net(check_golden):
    def build():
        return lambda x: x if x.dtype == torch.float64 or os.environ["SCALE"] == "1" else x.bfloat16().float()
    check_golden(build, lambda: torch.randn(4, 8), **QUICK)
"""


@needs_pytest
class PytestProject(ProjectTest):
    def setUp(self):
        super().setUp()
        self.scale(2)

    def scale(self, value):
        self.write(CONFTEST.format(value), file="conftest.py", header="")

    def names(self):
        return sorted(load(file).name for file in self.golden().parent.iterdir())


class Classes(PytestProject):
    def test_the_advice_records_with_the_fixtures_in_force(self):
        self.write(SCALED, case_source())
        self.assertIn("use: pytest --goldens-record test_scratch.py::Net", self.goldens("record").out)
        failed = self.pytest(status=1).out
        self.assertIn("Net: changed", self.follow(failed))
        self.assertIn("2 passed", self.pytest().out)
        self.assertIn("1 case: 1 unchanged", self.pytest("--goldens-record").out)

    def test_a_failure_points_at_the_class_and_shows_its_report_once(self):
        file = self.write(SCALED, case_source())
        self.goldens("record")
        line = file.read_text().splitlines().index("class Net(Parts, Case, **QUICK):") + 1
        out = self.pytest("--junit-xml=r.xml", status=1).out
        self.assertEqual(out.count("If this is intended"), 1)
        self.assertEqual(out.count(f"\ntest_scratch.py:{line}: "), 2)
        self.assertNotRegex(out, r"case\.py|def fail")
        self.assertEqual(Path("r.xml").read_text().count("If this is intended"), 2)
        self.assertEqual(self.pytest("--tb=line", status=1).out.count(f"{file}:{line}: Net [cpu fp32]"), 1)

    def test_only_what_is_selected_and_not_skipped_is_recorded(self):
        variants = case_source(options="variants=[1, 2], **QUICK")
        self.write(SCALED, variants, "@pytest.mark.skip\n" + case_source("Off"), file="checks/test_scratch.py")
        self.follow(self.pytest("-k", "test_2", status=1).out)
        self.assertEqual(self.names(), ["Net.2"])
        self.assertIn("3 cases: 1 new, 1 unchanged, 1 skipped", self.pytest("--goldens-record", cwd="checks").out)

    def test_an_error_in_the_model_shows_where_it_was_raised_and_fails_recording(self):
        self.write(case_source(body="def model(self): raise ValueError('no weights')"))
        out = self.pytest("--goldens-record", status=1).out
        self.assertRegex(out, r'File ".*test_scratch.py", line \d+, in model')
        self.assertIn("1 could not be recorded", out)

    def test_lanes_are_chosen_and_the_page_is_this_runs(self):
        self.write(SCALED, case_source(), FUNCTION.format([2]))
        self.pytest("--goldens-record")
        out = self.pytest("--goldens-dtype=float32", "--goldens-device=cpu", "--goldens-html=r.html").out
        self.assertIn("2 passed, 1 deselected", out)
        self.assertIn("goldens: 2 passed", Path("r.html").read_text())
        self.assertIn("1 skipped, 2 deselected", self.pytest("--goldens-dtype=bf16").out)
        self.write("def", file="test_broken.py")
        self.pytest("--goldens-html=r.html", status=2)
        self.assertIn("pytest exited with status 2", Path("r.html").read_text())
        self.write("def", file="conftest.py")
        self.pytest("--goldens-html=r.html", status=4)
        self.assertFalse(Path("r.html").exists())

    def test_bad_options(self):
        for option, message in (
            ("--goldens-dtype=x", "'x' is not one of"),
            ("--goldens-device=gpu", "'gpu' is not a device"),
            ("--goldens-force", "does nothing without --goldens-record"),
        ):
            self.assertIn(message, self.pytest(option, status=4).out)


class Functions(PytestProject):
    def test_record_fail_and_accept(self):
        self.write(SCALED, FUNCTION.format([2, 3]), file="checks/test_scratch.py")
        self.assertIn("has no golden", self.pytest(status=1).out)
        self.assertIn("2 cases: 2 new", self.pytest("--goldens-record", cwd="checks").out)
        self.assertEqual(self.names(), [f"checks/test_scratch.py::test_net[{rows}]" for rows in (2, 3)])
        self.assertIn("file digest", self.goldens("show", self.names()[0]).out)
        self.pytest()
        self.scale(3)
        out = self.pytest("-k", "3", status=1).out
        self.assertEqual((out.count("If this is intended"), out.count("The same in cpu fp32")), (1, 1))
        self.assertRegex(out, r"\nchecks/test_scratch.py:\d+: AssertionError")
        self.assertIn("1 case: 1 changed", self.follow(out))
        self.assertIn("1 failed, 1 passed", self.pytest(status=1).out)

    def test_lost_precision_takes_the_option_that_the_advice_gives(self):
        self.write(LOSSY)
        self.scale(1)
        self.pytest("--goldens-record")
        self.scale(2)
        self.pytest("--goldens-record", status=1)
        self.follow(self.pytest(status=1).out)
        self.pytest()

    def test_each_call_has_a_golden_and_slips_are_named(self):
        calls = """
        def test_f(check_golden):
            for options in {}:
                check_golden(Parts().model, Parts().inputs, **QUICK, **options)
        """
        self.write(calls.format([{}, {}, {"name": "wide"}]))
        self.pytest("--goldens-record")
        self.assertEqual(self.names(), [f"test_scratch.py::test_f{end}" for end in ("", "::2", "::wide")])
        self.assertIn("Every golden belongs", self.goldens("prune").out)
        for options, message in (([{"name": "wide"}] * 2, "two goldens named"), ([{"trian": 1}], "mean 'train'")):
            self.write(calls.format(options))
            self.assertIn(message, self.pytest(status=1).out)

    def test_prune_finds_orphans_and_keeps_the_goldens_of_tests_that_are_not_run(self):
        self.write(SCALED, FUNCTION.format([2, 3]), case_source())
        self.write(SCALED, FUNCTION.format([4]), file="check_odd.py")
        self.write(SCALED, FUNCTION.format([5]), file="test_gone.py")
        self.pytest("--goldens-record", "test_scratch.py", "check_odd.py", "test_gone.py")
        self.assertIn("only pytest checks the 4 goldens", self.goldens("check", status=1).out)
        (self.folder / "test_gone.py").unlink()
        (self.folder / "pytest.ini").write_text("[pytest]\naddopts = -k nothing\n")
        self.write(SCALED, "@pytest.mark.skip" + FUNCTION.format([2]), case_source())
        before = self.names()
        for source in ("def", "import pytest\npytest.skip(allow_module_level=True)"):
            self.write(source, file="check_odd.py")
            self.assertIn("check_odd.py", self.goldens("prune", "--delete", status=2).err)
            self.assertEqual(self.names(), before)
        self.write(SCALED, FUNCTION.format([]), file="check_odd.py")
        self.goldens("prune", "--delete")
        self.assertEqual(self.names(), ["Net", "check_odd.py::test_net[4]", "test_scratch.py::test_net[2]"])

    def test_prune_keeps_the_goldens_of_parameters_that_are_computed(self):
        self.write(SCALED, FUNCTION.format("[2, 3][: int(os.environ.get('SIZES', 1))]"))
        with mock.patch.dict(os.environ, SIZES="2"):
            self.pytest("--goldens-record")
        self.assertIn("test_scratch.py may use it", self.goldens("prune", "--delete").out)
        self.assertEqual(len(self.names()), 2)

    def test_prune_finds_the_golden_of_a_projects_only_test_after_a_rename(self):
        self.write(SCALED, FUNCTION.format([2]))
        self.pytest("--goldens-record")
        self.write(SCALED, FUNCTION.format([2]).replace("test_net", "test_other"))
        self.assertIn("No case owns 1 file", self.goldens("prune").out)

    def test_prune_works_where_only_pytest_can_import_the_tests(self):
        (self.folder / "pytest.ini").write_text("[pytest]\npythonpath = python\n")
        self.write("", file="python/own_net.py", header="")
        self.write("import own_net", case_source())
        self.pytest("--goldens-record")
        self.golden("Gone").touch()
        self.goldens("prune", "--delete")
        self.assertEqual(self.names(), ["Net"])


class Processes(PytestProject):
    def run_pytest(self, *arguments, status=0):
        process = self.start("-p", "pytest_goldens", "-p", "no:cacheprovider", *arguments, module="pytest")
        out, err = process.communicate(timeout=300)
        self.assertEqual(process.returncode, status, out + err)
        return out

    def test_a_project_that_does_not_use_goldens_never_imports_it_or_torch(self):
        conftest = """
        import sys, pytest
        @pytest.fixture
        def check_golden(): return "theirs"
        def pytest_unconfigure(): print("loaded:", sorted({"goldens", "torch", "pytest_goldens"} & set(sys.modules)))
        """
        self.write(conftest, file="conftest.py", header="")
        self.write("def test_plain(check_golden): assert check_golden == 'theirs'", header="")
        self.assertIn("loaded: ['pytest_goldens']", self.run_pytest())

    @unittest.skipUnless(importlib.util.find_spec("xdist"), "needs: pip install pytest-xdist")
    def test_xdist_records_each_golden_once_and_the_controller_reports(self):
        self.write(SCALED, case_source(), FUNCTION.format([2]))
        self.assertIn("2 cases: 2 new", self.run_pytest("-p", "xdist.plugin", "-n", "2", "--goldens-record"))
        self.scale(3)
        out = self.run_pytest("-p", "xdist.plugin", "-n", "1", status=1)
        self.assertEqual(out.count("If this is intended: python -m pytest --goldens-record"), 2)
