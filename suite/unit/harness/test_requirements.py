"""GOLDENS_REQUIRE, and runs that compared nothing."""

import os
from unittest import mock

from goldens import GoldenError
from goldens.harness.requirements import Attempt, Requirements, required_words
from suite.unit.support.projects import ProjectTest, case_source, needs_pytest

SKIPPED = "@unittest.skipUnless(False, 'no library')\n"
BACK_END = """
class Own:
    name = "Own_Runtime"
    def run(self, *arguments): raise goldens.Unavailable("it is not installed")
"""


def requiring(words):
    return mock.patch.dict(os.environ, GOLDENS_REQUIRE=words)


class Words(ProjectTest):
    def test_a_word_that_names_nothing_is_an_error(self):
        for word in ("cdua", "nvidia", "1", "gpu", "cuda:x", "cuda;onnx"):
            with self.subTest(word), requiring(f"cuda,{word}"), self.assertRaisesRegex(GoldenError, f"'{word}', which"):
                required_words(search=False)
        with requiring("CUDA:1, mps onnx,,ddp_4,compiled"):
            self.assertEqual(required_words(search=False), {"cuda:1", "mps", "onnx", "ddp_4", "compiled"})

    def test_a_word_is_met_only_by_a_check_that_it_names(self):
        def unmet(word, *attempts, **options):
            return len(Requirements([word], {word: ""} if "cuda" in word else {}).unmet(attempts, **options))

        cpu, cuda, skipped = Attempt("cpu", "", True), Attempt("cuda", "", True), Attempt("cuda", "")
        self.assertEqual([unmet(word, cpu, skipped) for word in ("cuda", "cuda:0", "cuda:1")], [1, 1, 0])
        self.assertEqual([unmet(word, cuda, skipped) for word in ("cuda", "cuda:0")], [0, 0])
        self.assertEqual([unmet("cuda", cpu, whole_project=whole) for whole in (False, True)], [0, 1])
        self.assertEqual([unmet(word, Attempt("cpu", "ddp_4")) for word in ("ddp", "ddp_4", "fsdp2")], [1, 1, 0])

    def test_a_back_end_of_ones_own_is_a_word_also_in_a_run_that_does_not_import_it(self):
        self.write(BACK_END, case_source("Ported", options="backends=[Own()], **QUICK"), file="test_ported.py")
        self.write(case_source())
        self.goldens("record")
        with requiring("own_runtime"):
            self.assertIn("names own_runtime, but it is not installed", self.goldens("check", status=2).out)
            with mock.patch("goldens.harness.requirements.declared_ways", return_value=set()):
                self.unittest("test_scratch")


class Runs(ProjectTest):
    def setUp(self):
        super().setUp()
        self.write(case_source())
        self.goldens("record")

    def test_an_absent_device_fails_whatever_kept_its_tests_from_running(self):
        self.write(case_source(), SKIPPED + case_source("Kernel", options="devices=['cuda:99']"))
        with requiring("cuda:99"):
            for command in ("check", "audit"):
                out = self.goldens(command, "--dtype", "fp32", status=2).out
                self.assertIn("GOLDENS_REQUIRE names cuda:99, but no cuda:99 device", out)
                self.assertIn("GOLDENS_REQUIRE was not met", out.splitlines()[-1])
            self.assertIn("names cuda:99, but no cuda:99 device", self.unittest("discover", status=1).out)

    def test_a_device_that_is_there_fails_if_all_its_tests_were_skipped(self):
        self.write(SKIPPED + case_source())
        with requiring("cpu"):
            self.assertIn("its 2 tests compared nothing", self.goldens("check", status=2).out)
            self.assertIn("its 2 tests compared nothing", self.unittest("discover", status=1).out)
            self.write(case_source(), SKIPPED + case_source("Other"))
            self.goldens("check")
            self.unittest("discover")

    def test_a_module_that_skips_itself_may_have_held_the_required_tests(self):
        self.write("raise unittest.SkipTest('no library')", file="test_other.py")
        with requiring("onnx"):
            self.assertIn("on it, and test_other.py skipped", self.goldens("check", status=2).out)
            self.assertIn("on it, and test_other skipped", self.unittest("discover", status=1).out)
        with requiring("cpu"):
            self.goldens("check")
            self.unittest("discover")

    def test_unittest_fails_if_no_golden_test_starts(self):
        self.write(case_source(body="@classmethod\ndef setUpClass(cls): raise unittest.SkipTest('no library')"))
        self.write("import goldens, unittest\nraise unittest.SkipTest('no library')", file="test_other.py", header="")
        for pattern in ("test_scratch.py", "test_other.py"):
            with requiring("cpu"):
                process = self.start("discover", "-p", pattern, module="unittest")
            self.assertIn("GOLDENS_REQUIRE names cpu, but nothing was compared", process.communicate()[1])
            self.assertEqual(process.returncode, 1)

    @needs_pytest
    def test_pytest_fails_if_every_module_of_golden_tests_skips_itself(self):
        self.write("import pytest\npytest.importorskip('absent_library')", header="")
        self.write("def test_unrelated(): pass", file="test_other.py", header="")
        self.pytest()
        for word, reason in (("cpu", "and test_scratch.py skipped"), ("cuda:99", "no cuda:99 device")):
            with requiring(word):
                self.assertIn(reason, self.pytest(status=1).out)

    def test_the_last_line_says_when_nothing_was_compared(self):
        for source, idle in ((case_source(), False), (SKIPPED + case_source(), True)):
            self.write(source)
            for done in (self.goldens("check"), self.goldens("audit", "--dtype", "fp32"), self.unittest("discover")):
                self.assertEqual(done.out.endswith("nothing was compared\n"), idle, done.out)
            self.assertEqual(self.goldens("record").out.endswith("nothing was recorded\n"), idle)

    @needs_pytest
    def test_pytest_ends_alike(self):
        self.assertNotIn("nothing was compared", self.pytest().out)
        function = "import pytest\n@pytest.mark.skip\ndef test_f(check_golden): pass"
        for source in (SKIPPED + case_source(), function):
            self.write(source)
            self.assertTrue(self.pytest().out.endswith("goldens: nothing was compared\n"))
            with requiring("cpu"):
                self.assertIn("goldens: GOLDENS_REQUIRE names cpu, but", self.pytest(status=1).out)
        with requiring("cdua"), mock.patch("goldens.harness.requirements._ways_in_project", return_value=set()):
            self.assertIn("Did you mean 'cuda'?", self.pytest(status=1).out)
