"""Tests that need a CUDA device: the stand-in of suite/pretend_cuda/, or a GPU.

Discovery runs them in its own process where torch sees a device. Elsewhere suite/test_stand_in_device.py runs them in
a child process. To run one module:

    python -m suite.pretend_cuda python -m unittest suite.on_pretend_cuda.test_stand_in
"""

from pathlib import Path

import torch


def load_tests(loader, tests, pattern):
    if torch.cuda.is_available():
        tests.addTest(loader.discover(str(Path(__file__).parent), pattern or "test*.py"))
    return tests
