"""The commands run the cases that unittest runs, or refuse."""

import re

from suite.unit.support.projects import ProjectTest, case_source, needs_pytest

FACTORY = """
def case_for(layer, **options):
    class Made(Parts, Case, **QUICK, **options):
        def model(self): return layer()
    return Made
"""


class Discovery(ProjectTest):
    def assert_same_tests(self, count):
        self.goldens("record")
        self.assertIn(f"Ran {count} test", self.unittest("discover").out)
        self.assertRegex(self.goldens("check").out, rf": {count} passed\n")

    def test_two_classes_of_one_name_from_a_helper_are_refused_everywhere(self):
        self.write(FACTORY, file="helper.py")
        self.write("from helper import case_for\nA = case_for(torch.nn.Tanh)\nB = case_for(torch.nn.GELU)")
        both = r"Two cases are named 'Made', A in \S+test_scratch.py and B in"
        for command in ("record", "check"):
            self.assertRegex(self.goldens(command, status=2).err, both)
        self.assertEqual(len(re.findall(both, self.unittest("discover", status=1).out)), 4)

    def test_they_are_refused_also_when_the_helper_made_them_all(self):
        self.write(FACTORY, "MADE = [case_for(torch.nn.Tanh), case_for(torch.nn.GELU)]", file="helper.py")
        self.write("from helper import MADE\nA, B = MADE")
        self.assertIn("Two cases are named 'Made'", self.goldens("check", status=2).err)

    def test_with_names_of_their_own_they_all_run(self):
        self.write(FACTORY, file="helper.py")
        self.write("from helper import case_for\nA, B = (case_for(torch.nn.Tanh, name=name) for name in 'AB')")
        self.assert_same_tests(4)

    def test_one_name_in_two_folders_of_goldens_is_refused(self):
        (self.folder / "pyproject.toml").unlink()
        self.write(case_source(), file="a/test_a.py")
        self.write(case_source(), file="b/test_b.py")
        self.assertIn("Two cases are named 'Net'", self.goldens("record", status=2).err)

    def test_a_file_that_is_imported_under_two_names_is_one_case(self):
        self.write(case_source(), file="checks/test_a.py")
        self.write("from checks.test_a import Net", file="test_b.py")
        self.assertIn("1 case: 1 new", self.goldens("record").out)

    def test_load_tests_adds_and_removes_cases(self):
        load = """
        def load_tests(loader, tests, pattern):
            return loader.loadTestsFromTestCase(case_for(torch.nn.Tanh))
        """
        self.write(FACTORY, case_source("Left"), load)
        self.assert_same_tests(2)
        self.assertEqual(list(self.golden().parent.iterdir()), [self.golden("Made")])

    def test_a_packages_own_file_holds_cases(self):
        self.write(case_source(), file="checks/__init__.py")
        self.assert_same_tests(2)

    def test_a_test_that_was_removed_does_not_run(self):
        self.write(case_source(), "del Net.test_cpu_fp64")
        self.assert_same_tests(1)

    def test_an_error_in_a_declaration_comes_first_and_whole(self):
        self.write(case_source(options="variants=[1, '1']"))
        self.assertRegex(self.goldens("record", status=2).err, "^goldens: test_scratch.py .* 1 and '1' would both")

    def test_a_src_layout_imports_and_another_gets_a_hint(self):
        self.write("", file="src/own_net/__init__.py", header="")
        self.write("import own_net", case_source())
        self.goldens("record")
        (self.folder / "src").rename(self.folder / "python")
        self.assertIn("pip install -e", self.goldens("record", status=2).err)


@needs_pytest
class Marks(ProjectTest):
    def test_a_class_that_pytest_skips_is_skipped_everywhere(self):
        crash = "@classmethod\ndef setUpClass(cls): Path('ran').touch()"
        self.write(
            "import pytest",
            "@pytest.mark.skip(reason='plain')\n" + case_source("A", crash),
            "@pytest.mark.skipif('sys.maxsize > 0', reason='conditional')\n" + case_source("B"),
            "@pytest.mark.skipif(False, reason='never')\n" + case_source("C"),
            "class D(B): pass",
        )
        self.write("import pytest\npytestmark = pytest.mark.skip('whole')", case_source("E"), file="test_other.py")
        out = self.goldens("record").out
        for line in ("of A: plain", "of B, D: conditional", "of E: whole", "1 new, 4 skipped"):
            self.assertIn(line, out)
        self.assertFalse((self.folder / "ran").exists())
        self.assertIn("OK (skipped=8)", self.unittest("discover").out)
        self.assertIn("2 passed, 8 skipped", self.pytest().out)

    def test_parametrize_is_refused_everywhere(self):
        self.write("import pytest", "@pytest.mark.parametrize('width', [1, 2])\n" + case_source())
        self.assertIn("variants=[...]", self.goldens("record", status=2).err)
        self.assertIn("variants=[...]", self.unittest("discover", status=1).out)
        self.assertIn("variants=[...]", self.pytest(status=1).out)
