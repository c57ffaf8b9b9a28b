"""Runs the built-in CUDA lanes and the tests of suite/on_pretend_cuda/, and writes each outcome to a file as JSON."""

import json
import sys
import unittest
from pathlib import Path

SUITE = Path(__file__).resolve().parents[1]


class _Outcomes(unittest.TextTestResult):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.passed = []

    def addSuccess(self, test):
        super().addSuccess(test)
        self.passed.append(test.id())


def main(report):
    lanes = unittest.TestLoader()
    lanes.testNamePatterns = ["suite.*.test_*cuda_*"]
    tests = lanes.loadTestsFromNames([f"suite.{file.stem}" for file in sorted(SUITE.glob("test_*.py"))])
    tests.addTest(unittest.TestLoader().discover(str(SUITE / "on_pretend_cuda"), top_level_dir=str(SUITE.parent)))
    result = unittest.TextTestRunner(verbosity=2, resultclass=_Outcomes).run(tests)
    failed = result.failures + result.errors + [(test, "unexpected success") for test in result.unexpectedSuccesses]
    outcomes = {
        "passed": result.passed,
        "failed": {test.id(): text for test, text in failed},
        "skipped": {test.id(): reason for test, reason in result.skipped},
    }
    Path(report).write_text(json.dumps(outcomes), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
