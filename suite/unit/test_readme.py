"""The README's example does what the README says, in an empty folder."""

import importlib.util
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path
from unittest import mock

from suite.unit.support.folders import FolderTest

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def without_figures(text):
    # Tolerances, and so the order of the rows, depend on the machine that measured them.
    return sorted(re.sub(r"\d\.\de-\d\d", "#", line).split() for line in text.strip().splitlines())


class Readme(FolderTest):
    def shell(self, command):
        words = command.partition("#")[0].split()
        arguments = words[1:] if words[0] == "python" else ["-m", *words]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run(
            [sys.executable, *arguments], cwd=self.folder, env=environment, capture_output=True, text=True
        )

    def test_the_first_case_records_passes_and_then_fails_as_shown(self):
        (source,), (_, commands), (shown,) = blocks("python"), blocks("sh"), blocks("text")
        self.assertLessEqual(len([line for line in source.splitlines() if line]), 12)
        (self.folder / "test_net.py").write_text(source)
        record, test = commands.splitlines()
        for command in (record, test):
            done = self.shell(command)
            self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertIn("Ran 8 tests", done.stderr)

        before, after = re.search(r"Change `(.*?)` to `(.*?)`", README).groups()
        (self.folder / "test_net.py").write_text(source.replace(before, after))
        failed = self.shell(test)
        self.assertEqual(failed.returncode, 1)
        message = re.search(r"Net \[cpu fp64\].*?goldens record Net", failed.stderr, re.DOTALL)
        self.assertEqual(without_figures(message[0]), without_figures(shown))

    @unittest.skipUnless(importlib.util.find_spec("pytest"), "pytest is not installed")
    def test_all_three_ways_in_pass_under_pytest(self):
        (self.folder / "test_net.py").write_text(blocks("python")[0])
        for command in ("pytest --goldens-record", "pytest"):
            with mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"):
                done = self.shell(f"{command} -v -p pytest_goldens")
            self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        for test in ("Net::test_cpu_fp32", "test_layer", "test_kernel"):
            self.assertIn(f"::{test} PASSED", done.stdout)

    def test_ci_runs_the_readmes_test_command(self):
        command = blocks("sh")[0].splitlines()[1].partition("#")[0].split("&&")[-1].strip()
        self.assertIn(f"\n{command}\n", (ROOT / ".ci" / "run").read_text())

    def test_every_link_between_pages_leads_somewhere(self):
        for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
            prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
            for target, anchor in re.findall(r"\]\(([\w/.-]+\.md)(?:#([\w-]+))?\)", prose):
                with self.subTest(page=page.name, target=target, anchor=anchor):
                    headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(encoding="utf-8"), re.MULTILINE)
                    slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                    self.assertIn(anchor, ["", *slugs])
