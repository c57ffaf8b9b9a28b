"""The report files of `goldens check` are this run's, and whole."""

import errno
import os
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

from suite.unit.support.projects import ProjectTest, case_source

REPORTS = ("--json", "r.json", "--html", "r.html", "--junit", "r.xml")


class Reports(ProjectTest):
    def test_a_check_that_cannot_start_leaves_no_old_report(self):
        self.write(case_source())
        for arguments, required in (
            (["Nett"], ""),
            (["--dtype", "bf16"], ""),
            (["--dtype", "x"], ""),
            ([], "cdua"),
        ):
            with self.subTest(arguments), mock.patch.dict(os.environ, GOLDENS_REQUIRE=required):
                for file in REPORTS[1::2]:
                    Path(file).write_text("green")
                self.goldens("check", *arguments, *REPORTS, status=2)
                self.assertEqual(list(self.folder.glob("r.*")), [])

    def test_a_report_with_another_ending_goes_too_but_help_removes_none(self):
        Path("page").write_text("green")
        Path("r.html").write_text("green")
        self.goldens("check", "--html", "page", status=2)
        self.goldens("check", "--html", "r.html", "--help")
        self.assertEqual((Path("page").exists(), Path("r.html").exists()), (False, True))

    def test_a_failed_write_leaves_no_half_and_costs_nothing_else(self):
        self.write(case_source())
        self.goldens("record")

        def fill_disk(descriptor):
            (temporary,) = self.folder.glob(".goldens-*.tmp")
            if b"<html" in temporary.read_bytes():
                os.truncate(descriptor, temporary.stat().st_size // 2)
                raise OSError(errno.ENOSPC, "No space left on device")

        with mock.patch("os.fsync", fill_disk):
            done = self.goldens("check", *REPORTS, status=2)
        self.assertIn("r.html could not be written: No space left", done.err)
        self.assertIn("2 passed", done.out)
        self.assertEqual(
            {file.name for file in self.folder.iterdir()} - {"data", "pyproject.toml", "test_scratch.py"},
            {"r.json", "r.xml"},
        )

    def test_junit_holds_every_status_and_any_name(self):
        odd = case_source("Odd", options="name='<&\\x07\\u0416>', **QUICK")
        self.write(odd, case_source())
        self.goldens("record")
        self.write(
            odd, case_source(body="scale = 2.0"), case_source("New"), "@unittest.skip('off')\n" + case_source("Off")
        )
        self.goldens("check", "--junit", "out/r.xml", status=2)
        root = ElementTree.parse(self.folder / "out/r.xml").getroot()
        self.assertEqual([root.get(name) for name in ("tests", "failures", "errors", "skipped")], ["8", "2", "2", "2"])
        tags = {test.get("classname"): test[0].tag for test in root.iter("testcase")}
        self.assertEqual(tags, {"<&\\x07\u0416>": "system-out", "Net": "failure", "New": "error", "Off": "skipped"})
        self.assertIn("goldens record Net", root.find(".//failure").text)
