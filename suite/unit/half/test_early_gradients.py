"""A half lane's check measures large gradients as they are made. That must change no figure and no verdict."""

import warnings
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import goldens
from goldens.half.segmented_run import SegmentedRun
from goldens.run.runner import Runner
from goldens.spec.lanes import Lane
from suite.unit.support.cases import CoreTest

FP16, WIDTH, ROWS = torch.float16, 256, 300


class Net(nn.Module):
    def __init__(self, change=None):
        super().__init__()
        self.table, self.layer = nn.Embedding(ROWS, WIDTH, padding_idx=0), nn.Linear(WIDTH, WIDTH)
        self.head, self.body = nn.Linear(WIDTH, ROWS), lambda x: self.layer(x)
        if change:
            change(self)

    def forward(self, tokens):
        return self.head(self.body(self.table(tokens)))


def case_of(change=None):
    return goldens.Case("Net", partial(Net, change), lambda: torch.randint(40, (4, 8)))


def tie(net):
    net.head.weight = net.table.weight


def share_under_reentrant_checkpoints(net):
    block = partial(checkpoint, net.layer, use_reentrant=True)
    net.body = lambda x: block(block(x))


def refuse_sparse_gradients(net):
    net.table.weight.register_hook(lambda gradient: gradient.view(-1).view_as(gradient))


def halve_a_gradient_afterwards(net):
    def halve(_):
        if net.head.weight.grad is not None:
            net.head.weight.grad.mul_(0.5)

    net.table.weight.register_post_accumulate_grad_hook(halve)


class EarlyGradientsTest(CoreTest):
    def measured(self, case, golden):
        run = SegmentedRun.of(Runner.of(case, golden), golden, Lane.of("cpu", FP16))
        self.assertIsNone(run.measure())
        self.assertEqual(run.failures(golden.segments_for(run.lane)), [])
        return run.errors

    def test_every_step_has_the_error_that_it_has_at_the_end(self):
        changes = (None, tie, share_under_reentrant_checkpoints, refuse_sparse_gradients, halve_a_gradient_afterwards)
        for change in changes:
            with self.subTest(change=change):
                case = case_of(change)
                golden = self.record(case, [FP16], force=True, accept_precision=True)
                early = self.measured(case, golden)
                with mock.patch("goldens.run.lean.sizes.LARGE_WEIGHT", 2**60):
                    late = self.measured(case, golden)
                self.assertIn("grad layer.weight", late)
                self.assertEqual(list(early), list(late))
                torch.testing.assert_close(list(early.values()), list(late.values()), rtol=1e-6, atol=1e-6)

    def test_the_fp64_run_holds_no_large_gradient_and_no_dense_one_of_an_embedding(self):
        seen = {}

        def look(net):
            def note(weight):
                seen[weight.dtype] = (weight.grad.is_sparse, net.head.weight.grad is None)

            net.table.weight.register_post_accumulate_grad_hook(note)

        self.record(case_of(), [FP16])
        self.verdict("ok", case_of(look), FP16)
        self.assertEqual(seen, {FP16: (False, False), torch.float64: (True, True)})

    def test_an_ordinary_model_is_followed_once_and_without_a_warning(self):
        for change in (None, tie):
            self.record(case_of(change), [FP16], force=True)
            built = mock.Mock(wraps=change)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                self.verdict("ok", case_of(built), FP16)
            self.assertEqual(built.call_count, 3)  # The lane, its fp64 shadow, and the lane under no_grad.

    def test_a_small_fault_fails_in_a_row_that_was_read_and_in_one_that_was_not(self):
        def spoil(rows, net):
            def hook(gradient):
                if gradient.dtype is FP16:
                    gradient = gradient.clone()
                    gradient[rows] += 3e-3 * gradient[1:40]
                return gradient

            net.table.weight.register_hook(hook)

        self.record(case_of(), [FP16])
        for rows in (slice(1, 40), slice(101, 140)):
            result = self.verdict("precision", case_of(partial(spoil, rows)), FP16)
            self.assertEqual([finding.segment for finding in result.failed_segments], ["grad table.weight"])

    def test_a_model_that_the_user_holds_stays_dense(self):
        net = Net()
        case = goldens.Case("Net", lambda: net, case_of().inputs)
        self.record(case, [FP16])
        self.verdict("ok", case, FP16)
        net(case.inputs()).sum().backward()
        self.assertEqual([weight.grad.layout for weight in net.parameters()], 5 * [torch.strided])
