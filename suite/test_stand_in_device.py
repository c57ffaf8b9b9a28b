"""Where there is no GPU, runs the built-in CUDA lanes and suite/on_pretend_cuda/ on the stand-in device."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch

from suite import pretend_cuda

REQUIRE_VARIABLE = "SUITE_REQUIRE_STAND_IN"
"""When it is set, a stand-in that cannot be built is a failure and not a skip."""

DEVICE_TESTS = "suite.on_pretend_cuda."


def outcomes_in_child():
    with tempfile.TemporaryDirectory() as folder:
        report, variables = Path(folder, "outcomes.json"), pretend_cuda.environment()
        variables.pop("GOLDENS_REQUIRE", None)
        command = [sys.executable, "-X", "faulthandler", "-m", "suite.pretend_cuda.child", str(report)]
        root = Path(__file__).parents[1]
        child = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True, errors="replace")
        if child.returncode:
            raise AssertionError(f"The child process ended with status {child.returncode}:\n{child.stderr[-6000:]}")
        return json.loads(report.read_text(encoding="utf-8"))


class OnStandInDevice(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        if torch.cuda.is_available():
            raise unittest.SkipTest("torch sees a CUDA device, so the CUDA tests run in this process")
        try:
            if not (reason := pretend_cuda.why_unavailable()):
                cls.outcomes = outcomes_in_child()
                return
        except pretend_cuda.BuildFailed as error:
            reason = str(error)
        if os.environ.get(REQUIRE_VARIABLE):
            raise AssertionError(f"{REQUIRE_VARIABLE} is set, but {reason}")
        raise unittest.SkipTest(reason)

    def report(self, wanted):
        """Shows each failure and skip of the child as a subtest of its own."""
        for name in filter(wanted, self.outcomes["failed"]):
            with self.subTest(name):
                rerun = f"python -m suite.pretend_cuda python -m unittest {name.partition(' ')[0]}"
                self.fail(f"on the stand-in device\n{self.outcomes['failed'][name]}\nTo run it alone: {rerun}")
        for name in filter(wanted, self.outcomes["skipped"]):
            with self.subTest(name):
                self.skipTest(self.outcomes["skipped"][name])

    def test_the_built_in_goldens(self):
        self.report(lambda name: not name.startswith(DEVICE_TESTS))
        for case in ("test_gpt.GPTTraining", "test_embedding.Embedding", "test_mlp.MLPStandard"):
            for precision in ("fp64", "fp32", "fp16", "bf16"):
                self.assertTrue(f"suite.{case}.test_cuda_{precision}" in self.outcomes["passed"], (case, precision))
        for precision in ("fp32", "fp16"):
            self.assertIn(f"suite.test_training.GPTTrainingLoop.test_cuda_{precision}", self.outcomes["passed"])

    def test_the_tests_that_need_a_device(self):
        self.report(lambda name: name.startswith(DEVICE_TESTS))
        self.assertTrue(any(name.startswith(DEVICE_TESTS) for name in self.outcomes["passed"]))
