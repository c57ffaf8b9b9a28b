"""The command that a failure prints works, and touches no other case."""

import json
import re
import unittest
from dataclasses import replace

import torch

import goldens
from goldens.base.wording import FunctionAdvice, PytestAdvice, advising, record_command
from goldens.store.files import load
from suite.unit.support.cases import applied, lossy
from suite.unit.support.folders import WIDE, FolderTest
from suite.unit.support.projects import ProjectTest, case_source


class Wording(unittest.TestCase):
    def test_each_way_in_has_its_own_words_and_the_outermost_wins(self):
        flags = ("--calibrate", "cuda", "--accept-precision")
        with advising(FunctionAdvice("it's.h5")):
            expected = """goldens.record(case, "it's.h5", calibrate='cuda', accept_precision=True)"""
            self.assertEqual(record_command("Net", *flags), expected)
        with advising(PytestAdvice("t.py::f[1]")), advising(FunctionAdvice("net.h5")):
            expected = "pytest --goldens-record --goldens-calibrate=cuda --goldens-accept-precision 't.py::f[1]'"
            self.assertEqual(record_command("Net", *flags), expected)
        self.assertEqual(record_command("Net", *flags), "goldens record --calibrate cuda --accept-precision Net")


class PlainFunctions(FolderTest):
    """No command can find the case of `goldens.check`, so the advice is a call of `goldens.record`."""

    def advice(self, function, case, *arguments, **options):
        try:
            text = str(function(case, self.path, *arguments, **options))
        except goldens.GoldenError as error:
            text = str(error)
        self.assertNotIn("goldens record", text)
        (call,) = re.findall(r"goldens\.record\(.*\)", text)
        return call

    def mends(self, case, dtype=torch.float32, call=None):
        call = call or self.advice(goldens.check, case, dtype=dtype)
        eval(call, {"goldens": goldens, "torch": torch, "case": case})
        result = goldens.check(case, self.path, dtype=dtype)
        self.assertTrue(result.ok, str(result))
        return call

    def test_a_missing_a_failing_and_a_damaged_golden(self):
        case = applied(torch.sin, dtypes=WIDE)
        self.mends(applied(torch.tanh, dtypes=WIDE))
        self.mends(case)
        self.path.write_bytes(self.path.read_bytes()[:-1])
        self.assertEqual(self.advice(goldens.record, case), self.mends(case))
        self.assertIn("torch.float16]", self.mends(case, torch.float16))

    def test_lost_precision_and_the_refusal_to_record_it(self):
        goldens.record(applied(torch.sin), self.path, WIDE)
        case = applied(lambda x: lossy(x.sin()))
        self.assertIn("accept_precision=True", self.advice(goldens.check, case))
        self.mends(case, call=self.advice(goldens.record, case, WIDE))
        self.assertEqual(load(self.path).precisions, ["fp64", "fp32"])

    def test_a_port_is_told_to_record_its_original(self):
        self.mends(replace(applied(torch.sin), name="Port", same_as=applied(torch.sin, dtypes=WIDE)))


class Following(ProjectTest):
    def chosen(self, *patterns, cwd="."):
        """The checks that the patterns choose. Having no golden, they end at once."""
        checks = json.loads(self.goldens("check", *patterns, "--json", status=2, cwd=cwd).out)["checks"]
        return [f"{check['case']} {check['lane']}" for check in checks]

    def test_a_printed_command_records_its_own_case_alone(self):
        names = ["Pre", "Pre.fix", "star*", "starB", "-x", "bell\a", "it's", "test_scratch.py"]
        options = "dtypes=[torch.float64], devices=['cpu'], gradients='none'"
        self.write(*(case_source(f"Net{i}", options=f"name={name!r}, {options}") for i, name in enumerate(names)))
        commands = re.findall("goldens record .*", self.goldens("check", status=2).out)
        for count, (name, command) in enumerate(zip(names, commands, strict=True), 1):
            self.assertIn("1 case: 1 new", self.follow(command))
            self.assertTrue(self.golden(name).exists())
            self.assertEqual(len(list(self.golden().parent.iterdir())), count)

    def test_a_refusal_and_a_damaged_golden_name_their_own_case(self):
        self.write(case_source())
        self.goldens("record")
        self.golden().write_bytes(b"")
        for command in ("check", "record", "audit"):
            self.assertIn("goldens record --force Net\n", (out := self.goldens(command, status=2).out))
        self.follow(out)
        self.goldens("check")

    def test_a_class_chooses_its_variants_and_no_case_that_merely_starts_alike(self):
        self.write(case_source(options="variants=['a'], **QUICK"), case_source("B", options="name='Net.b', **QUICK"))
        self.assertEqual(self.chosen("Net"), ["Net.a cpu fp64", "Net.a cpu fp32"])
        self.assertEqual(len(self.chosen("Net.*")), 4)

    def test_paths_and_node_ids_choose_cases(self):
        self.write(case_source("A", options="variants=[1, 2], name='Named', **QUICK"), file="checks/test_a.py")
        self.write(case_source("B"))
        for pattern in ("checks", "checks/test_a.py", "checks/test_a.py::A", str(self.folder / "checks/test_a.py")):
            self.assertEqual({name[:7] for name in self.chosen(pattern)}, {"Named.1", "Named.2"})
        one, two = "test_a.py::A::test_2_cpu_fp32", "checks/test_a.py::A::test_2_cpu_fp64"
        self.assertEqual(self.chosen(one, cwd="checks"), ["Named.2 cpu fp32"])
        self.assertEqual(self.chosen(one, two, cwd="checks"), ["Named.2 cpu fp64", "Named.2 cpu fp32"])
        self.assertIn("pytest --goldens-record", self.goldens("record", "checks/test_a.py::test_f", status=2).err)

    def test_a_case_in_a_file_that_the_commands_do_not_look_for_is_named_with_its_file(self):
        self.write(case_source(), file="check_net.py")
        out = self.unittest("check_net", status=1).out
        self.assertIn("goldens record check_net.py::Net", out)
        self.follow(out)
        self.unittest("check_net")

    def test_a_case_that_a_test_file_imports_needs_no_file(self):
        self.write(case_source(), file="cases.py")
        self.write("from cases import Net")
        self.assertIn("goldens record Net\n", self.unittest("discover", status=1).out)
