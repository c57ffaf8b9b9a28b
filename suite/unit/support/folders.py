"""What the unit tests share."""

import tempfile
import unittest
from pathlib import Path

import torch
from torch import nn

import goldens

WIDE = (torch.float64, torch.float32)


class FolderTest(unittest.TestCase):
    """Gives each test an empty `self.folder`, and `self.path` for a golden in it."""

    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name).resolve()
        self.path = self.folder / "golden.h5"


def small_net(eps=1e-5):
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16, eps=eps), nn.Tanh(), nn.Linear(16, 16))


def small_case(model=small_net, inputs=lambda: torch.randn(4, 8), name="Small", **options):
    return goldens.Case(name, model, inputs, **options)
