"""A green check has compared something, and what no golden can hold is refused after one run."""

from functools import partial
from unittest import mock

import torch
from torch import nn

import goldens
from goldens import GoldenError
from goldens.base.errors import ImpossibleLane
from goldens.store import limits
from suite.unit.support.cases import CoreTest, applied


class Sealed:
    """It holds its tensor where only its own code can reach it."""

    def __init__(self, tensor):
        self.read = lambda: tensor


class Unopened(CoreTest):
    def test_outputs_that_are_all_unopened_or_trivial_are_refused(self):
        for wrap in (lambda x: (Sealed(x), 3), lambda x: {"rows": (row for row in x), "name": "some name"}):
            self.assertRaisesRegex(GoldenError, r"cannot be opened.*outputs\(\)", self.record, applied(wrap))

    def test_a_golden_that_was_recorded_so_no_longer_passes(self):
        case = applied(lambda x: (Sealed(x), 3))
        with (
            mock.patch("goldens.checking.models.unopened_outputs"),
            mock.patch("goldens.recording.model_truth.unopened_outputs"),
        ):
            self.record(case)
        self.assertRaisesRegex(GoldenError, "cannot be opened", goldens.check, case, self.path)

    def test_every_result_names_an_output_that_it_left_out(self):
        case = applied(lambda x: (Sealed(x), x))
        self.record(case)
        self.assertIn("output 0 (Sealed) cannot be opened", str(self.verdict("ok", case)))


def in_fp16(result):
    return applied(lambda x: result(x) if x.dtype is torch.float16 else x.tanh())


class LanesThatCouldNotRun(CoreTest):
    def test_they_are_tried_again_by_check_and_by_record(self):
        self.record(in_fp16(lambda x: 1 / 0), None)
        check = partial(goldens.check, path=self.path, dtype=torch.float16)
        self.assertRaisesRegex(ImpossibleLane, "KeyError", check, in_fp16(lambda x: {}[0]))
        self.record(in_fp16(lambda x: 1 / 0), None)
        self.assertEqual(self.recording.status, "unchanged")
        with self.assertRaisesRegex(GoldenError, "could not at recording") as caught:
            check(in_fp16(torch.zeros_like))
        self.assertNotIsInstance(caught.exception, ImpossibleLane)
        self.assertRaisesRegex(GoldenError, "fp16 lane", self.record, in_fp16(lambda x: x * 0), None)
        self.record(in_fp16(torch.tanh), None)
        self.assertIn("it now runs in fp16", str(self.recording))
        self.verdict("ok", in_fp16(torch.tanh), torch.float16)


class Limits(CoreTest):
    def assert_refused_early(self, message, function, runs_needed=1, **options):
        runs = []
        case = applied(lambda x: runs.append(1) or function(x), **options)
        self.assertRaisesRegex(GoldenError, message, self.record, case)
        self.assertEqual(len(runs), runs_needed)

    def test_too_many_dimensions(self):
        self.assert_refused_early("output 1 has 32 dimensions.* 31", lambda x: (x, x.view(32, *[1] * 31)))

    def test_too_many_tensors(self):
        self.assert_refused_early("at most 250,000 tensors.*up to output 250000", lambda x: [x] * 250_001)

    def test_too_many_bytes(self):
        with mock.patch.object(limits, "MAX_FILE_BYTES", 1000):
            self.assert_refused_early("1,000 bytes, and output alone", lambda x: x.repeat(9, 1), 2, budget=None)

    def test_a_tensor_inside_the_model_may_have_any_shape(self):
        model = partial(nn.Sequential, nn.Unflatten(1, (8, *[1] * 30)), nn.Tanh(), nn.Flatten())
        case = goldens.Case("Deep", model, lambda: torch.randn(4, 8))
        self.record(case)
        self.passes(case)


class ConstantsOfAKernel(CoreTest):
    def test_a_gradient_that_only_the_reference_has_gets_a_hint(self):
        def inputs():
            return torch.randn(4, 8), torch.rand(8)

        self.record(
            case := goldens.Case(
                "Scaled", lambda: lambda x, scale: x * scale.detach(), inputs, reference=lambda: torch.mul
            )
        )
        self.assertIn("only the reference computes input_grad 1", str(self.verdict("structure", case)))
