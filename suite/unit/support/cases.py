"""What the tests of the core share."""

from contextlib import contextmanager

import torch
from torch import nn

import goldens
from goldens.recording.new_golden import measure
from goldens.run.randomness.portable import portable_randomness
from goldens.store.files import load
from goldens.verbs.kinds import kind_of
from suite.unit.support.folders import WIDE, FolderTest


class CoreTest(FolderTest):
    def record(self, case, dtypes=WIDE, **flags):
        """Records at `self.path`, and gives the golden as it was read back."""
        self.recording = goldens.record(case, self.path, dtypes, **flags)
        return load(self.path)

    def verdict(self, expected, case, dtype=torch.float32, **options):
        result = goldens.check(case, self.path, dtype=dtype, **options)
        self.assertEqual(result.verdict, expected, str(result))
        self.assertLessEqual(len(str(result).splitlines()), 25)
        return result

    def passes(self, case, dtypes=WIDE):
        for dtype in dtypes:
            self.verdict("ok", case, dtype)


class Applied(nn.Module):
    """A linear layer, whose result goes through a function."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.linear(x))


def applied(function, **options):
    return goldens.Case("Applied", lambda: Applied(function), lambda: torch.randn(4, 8), **options)


def scaled_gradient(tensor, factor):
    """The same values, with a wrong backward pass."""
    return tensor.detach() + (tensor - tensor.detach()) * factor


def lossy(tensor):
    """Exact in fp64, and a bug in every other lane."""
    return tensor if tensor.dtype is torch.float64 else tensor.bfloat16().to(tensor.dtype)


@contextmanager
def portable(seed=0):
    with torch.random.fork_rng(devices=[]), portable_randomness() as mode:
        torch.manual_seed(seed)
        yield mode


class Wired(nn.Module):
    """A module whose forward pass is `wiring(self, *inputs)`, over the named layers, weights and buffers."""

    def __init__(self, wiring, **members):
        super().__init__()
        self.wiring = wiring
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.wiring(self, *inputs)


def golden_of(case):
    return measure(kind_of(case)(case))
