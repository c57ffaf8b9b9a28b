"""The kernels of benchmarks/accuracy/kernels.py are right, and its bugs are real."""

import tempfile
import unittest
from pathlib import Path

import torch

from benchmarks.accuracy import kernels


class KernelBenchmarkTest(unittest.TestCase):
    def setUp(self):
        self.benchmark = kernels
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def test_the_correct_kernels_pass_and_a_logic_bug_fails(self):
        for name, kernel in self.benchmark.KERNELS.items():
            problem = self.benchmark.Problem(kernel, 0, 0, self.folder)
            bug = next(bug for bug in kernel.bugs if "left out" in bug)
            for column in ("rule", "assert"):
                with self.subTest(name, column=column):
                    self.assertTrue(problem.passes(column, "", torch.bfloat16))
                    self.assertFalse(problem.passes(column, bug, torch.bfloat16))

    def test_every_bug_changes_a_result(self):
        def results(problem, change):
            fused, _, inputs = problem.in_dtype(change, torch.float16)
            return self.benchmark.results_of(fused, inputs)

        for name, kernel in self.benchmark.KERNELS.items():
            problem = self.benchmark.Problem(kernel, 0, 0, self.folder)
            correct = results(problem, "")
            for bug in kernel.bugs:
                with self.subTest(name, bug=bug):
                    self.assertFalse(all(map(torch.equal, correct, results(problem, bug))))
