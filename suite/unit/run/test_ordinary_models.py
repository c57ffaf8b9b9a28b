"""Models that need help before they can run: lazy ones, and those with an input that takes no gradient."""

import torch
from torch import nn

import goldens
from goldens.base.errors import ModelError
from goldens.run.execution import execute
from goldens.run.subject.builder import with_subject
from goldens.spec.lanes import Lane
from suite.unit.support.cases import CoreTest, applied, scaled_gradient
from suite.unit.support.folders import small_case


class TrainingHead(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, x):
        return self.head(x) if self.training else x


def network(lazy):
    linear, norm = (nn.LazyLinear(6), nn.LazyBatchNorm1d()) if lazy else (nn.Linear(8, 6), nn.BatchNorm1d(6))
    return nn.Sequential(nn.BatchNorm1d(8), linear, nn.Tanh(), norm, nn.Dropout(0.2))


class LazyTest(CoreTest):
    def test_a_lazy_model_matches_the_golden_of_its_sized_twin(self):
        for train in (False, True):
            self.record(small_case(lambda: network(False), train=train), None, force=True)
            self.passes(small_case(lambda: network(True), train=train), (torch.float64, torch.float32, torch.bfloat16))

    def test_kept_weights_are_the_same_in_every_lane(self):
        self.record(case := small_case(lambda: network(True), weights="keep", train=True))
        self.passes(case)

    def test_a_lazy_reference(self):
        self.record(case := small_case(lambda: network(False), reference=lambda: network(True)))
        self.passes(case)

    def test_a_module_must_be_reached_in_the_cases_mode(self):
        self.record(small_case(lambda: TrainingHead(nn.LazyLinear(3)), train=True))
        with self.assertRaisesRegex(goldens.GoldenError, "'head.weight' has no shape, since these inputs never reach"):
            self.record(small_case(lambda: TrainingHead(nn.LazyLinear(3))), force=True)


def margins():
    return torch.randn(4, 8), torch.randn(4, 8).sign()


class ConstantInputsTest(CoreTest):
    def gradients(self, function, count):
        case = small_case(lambda: function, lambda: tuple(torch.rand(4, 8) + 1 for _ in range(count)))
        capture = with_subject(case, Lane("cpu", "fp32"), lambda subject: execute(subject, draws=False))
        taken = {key.name for key, tensor in capture.tensors.items() if key.kind == "input_grad" and tensor is not None}
        self.assertEqual(taken | capture.facts.constant_inputs, set(map(str, range(count))))
        return sorted(taken)

    def test_a_target_without_a_derivative_is_recorded_and_the_other_gradient_is_checked(self):
        self.record(case := small_case(nn.SoftMarginLoss, margins), None)
        self.passes(case, (torch.float64, torch.float32, torch.bfloat16))
        wrong = small_case(lambda: lambda x, y: nn.functional.soft_margin_loss(scaled_gradient(x, 1.01), y), margins)
        self.verdict("math", wrong)

    def test_only_the_inputs_that_refuse_lose_their_gradient(self):
        for function, count, expected in (
            (lambda x, y: torch.igamma(x, y), 2, ["1"]),
            (lambda x, y: x * float(y.numpy().sum()), 2, ["0"]),
            (lambda x, y, z: x * torch.add(y, 1, out=torch.empty_like(y)) * z, 3, ["0", "2"]),
            (lambda m, x, v, w: nn.functional.batch_norm(x, m[0], v[0], w[0]), 4, ["1", "3"]),
        ):
            self.assertEqual(self.gradients(function, count), expected)

    def test_a_model_with_no_backward_pass_at_all_is_still_refused(self):
        for function, count in ((lambda x: x // 2, 1), (lambda x, y: x // y, 2)):
            self.assertRaisesRegex(ModelError, "not implemented", self.gradients, function, count)
        self.assertRaisesRegex(ModelError, "not implemented", self.record, applied(lambda x: x // 2))

    def test_an_input_that_stops_taking_a_gradient_fails(self):
        self.record(small_case(lambda: lambda x, y: (x * y).neg().exp().log1p().mean(), margins))
        self.assertIn("input_grad 1 is gone", str(self.verdict("structure", small_case(nn.SoftMarginLoss, margins))))


class OutOfMemoryTest(CoreTest):
    def test_it_is_never_stored_as_a_lane_that_cannot_run(self):
        def wrapped(x):
            raise ValueError("the kernel failed") from MemoryError()

        def on_a_gpu(x):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

        for exhaust in (lambda x: x.new_empty(2**58), wrapped, on_a_gpu):
            for dtype in (torch.float64, torch.float16):
                case = applied(lambda x, exhaust=exhaust, dtype=dtype: exhaust(x) if x.dtype is dtype else x)
                with self.assertRaisesRegex(goldens.GoldenError, "ran out of memory.*smaller inputs") as caught:
                    self.record(case, None)
                self.assertNotIsInstance(caught.exception, ModelError)
                self.assertFalse(self.path.exists())

    def test_it_is_reported_from_outside_the_model_too(self):
        with self.assertRaisesRegex(goldens.GoldenError, "the run in cpu fp32 ran out of memory"):
            with_subject(small_case(), Lane("cpu", "fp32"), lambda subject: torch.empty(2**58))
