"""What a kernel does with memory: the caller's layouts, state between calls, and scratch=."""

from functools import partial
from unittest import mock

import torch
from torch import nn

import goldens
from goldens import assert_matches
from goldens.kernels.earlier_call import owned_by_cuda_graph
from suite.unit.kernels.test_assertion import DTYPES, AssertionTest, double, doubling, randn
from suite.unit.kernels.test_bounds import scan, scan_as_a_product


class LayoutTest(AssertionTest):
    def test_views_arrive_with_their_offsets_and_shared_memory(self):
        def product(a, b):
            seen.add((a.storage_offset(), b.storage_offset(), b.data_ptr() - a.data_ptr()))
            return a * b

        seen, base = set(), randn(6, 8)
        self.passes(product, torch.mul, (base[1:4], base[2:5]))
        self.assertEqual(seen, {(8, 16, 16)})

    def test_an_unwritten_element_fails_and_is_placed(self):
        def all_but_the_last(x):
            out = torch.empty_like(x)
            out[:, :-1] = x[:, :-1].relu()
            return out

        for dtype in DTYPES:
            self.fails("the last column.*torch.empty", all_but_the_last, torch.relu, -torch.rand(4, 8).to(dtype))


class Table(nn.Module):
    def __init__(self, keeps):
        super().__init__()
        self.keeps, self.cosines = keeps, None

    def forward(self, x, angles):
        if self.cosines is None or not self.keeps:
            self.cosines = angles.cos()
        return x * self.cosines


class History(nn.Module):
    def __init__(self, room=9):
        super().__init__()
        self.rows, self.room = [], room

    def forward(self, x):
        assert len(self.rows) < self.room
        self.rows.append(x.detach())
        return torch.stack(self.rows).sum(0) + x


class StateTest(AssertionTest):
    def test_a_stale_cache_fails_in_a_module_or_outside_one(self):
        inputs = randn(8, 8), randn(8, seed=1).detach()
        self.tells_apart(Table(keeps=False), Table(keeps=True), lambda x, angles: x * angles.cos(), inputs)
        for key in (lambda angles: angles.shape, torch.Tensor.data_ptr):

            def cached(x, angles, cache={}, key=key):  # noqa: B006
                return x * cache.setdefault((key(angles), x.dtype), angles.cos())

            self.fails("the call before it.*cache", cached, Table(keeps=False), inputs)

    def test_a_cache_that_looks_at_versions_passes(self):
        cache = {}

        def cached(x):
            return cache.setdefault((x.data_ptr(), x._version), (x, x.cos()))[1].clone()

        self.passes(cached, torch.cos, torch.randn(8, 8))

    def test_a_workspace_of_the_backward_pass_must_be_cleared_but_may_be_reused(self):
        def kernel(clear):
            workspace = torch.zeros(8, 8, dtype=torch.bfloat16)
            return doubling(lambda upstream: (workspace.zero_() if clear else workspace).add_(2 * upstream))

        self.tells_apart(kernel(clear=True), kernel(clear=False), double, randn(8, 8))

    def test_a_first_call_that_is_wrong_fails(self):
        calls = []

        def tuned(x):
            calls.append(None)
            return x * (6 if len(calls) == 1 else 2)

        self.fails("only in the first call.*autotuning", tuned, double, randn(8, 8))

    def test_state_that_the_reference_keeps_too_is_no_fault(self):
        self.passes(History(), History(), randn(8, 8))
        self.passes(History(room=1), History(room=1), randn(8, 8))
        self.passes(nn.BatchNorm1d(8), nn.BatchNorm1d(8), torch.randn(16, 8))

    def test_a_candidate_may_hold_its_own_form_of_an_input(self):
        x, weight = torch.randn(8, 8), torch.randn(4, 8)
        packed = weight.T.contiguous()
        self.passes(lambda x, _: x @ packed, nn.functional.linear, (x, weight))

    def test_a_passing_call_runs_the_candidate_twice_and_once_more_for_a_strided_gradient(self):
        scanned = randn(96, 4, dtype=torch.float32), -2 * torch.rand(96, 4)
        for function, plain, inputs, calls in [
            (double, double, randn(8, 8).detach(), 2),
            (torch.sum, torch.sum, randn(8, 8), 2),
            (double, double, randn(8, 8), 3),
            (scan_as_a_product, scan, scanned, 3),
        ]:
            counted = mock.Mock(side_effect=function)
            self.passes(counted, plain, inputs)
            self.assertEqual(counted.call_count, calls)


def in_place_square(factor=2):
    """Keeps its gradient in its input."""

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = x * x
            ctx.slope = x.data.mul_(factor)
            return result

        backward = staticmethod(lambda ctx, upstream: ctx.slope * upstream)

    return lambda input: Square.apply(input)


class ScratchTest(AssertionTest):
    def test_an_input_is_named_by_its_position_or_keyword(self):
        x, kernels = randn(8, 8), (in_place_square(), in_place_square(2.1), torch.square)
        self.tells_apart(*kernels, x, scratch=[0])
        self.tells_apart(*kernels, {"input": x}, scratch=["input"])
        self.passes(lambda xs: in_place_square()(xs[0]), lambda xs: xs[0].square(), ([x],), scratch=[0])
        self.fails(
            "writes to input 1", lambda a, b: in_place_square()(b) + a, lambda a, b: b * b + a, (x, -x), scratch=[0]
        )

    def test_the_upstream_gradient_may_be_declared(self):
        kernels = [doubling(partial(torch.Tensor.mul_, other=factor)) for factor in (2, 2.1)]
        self.tells_apart(*kernels, double, randn(8, 8), scratch=["upstream"])

    def test_a_result_that_the_next_call_overwrites_must_be_declared(self):
        def into_buffer(x, factor=2, buffer=torch.zeros(8, 8)):  # noqa: B008
            return buffer.copy_(x * factor)

        x = torch.randn(8, 8)
        self.fails(r"output of the call before.*results are right.*scratch=\['output'\]", into_buffer, double, x)
        self.tells_apart(into_buffer, partial(into_buffer, factor=2.1), double, x, scratch=["output"])
        constant = x.cos()
        self.passes(lambda _: constant, lambda _: x.cos(), x)

    def test_a_result_that_the_backward_pass_overwrites_must_be_declared(self):
        class Exp(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                result = x.exp()
                ctx.result = result.data
                return result

            backward = staticmethod(lambda ctx, upstream: ctx.result.mul_(upstream).clone())

        self.fails("overwrites output in its backward pass", Exp.apply, torch.exp, randn(8, 8))
        self.passes(Exp.apply, torch.exp, randn(8, 8), scratch=["output"])

    def test_the_report_of_a_write_says_whether_the_results_are_right(self):
        self.fails(r"writes to input 0.*results are right.*scratch=\[0\]", in_place_square(), torch.square, randn(8, 8))
        self.fails("writes to input 0.*wrong too.*input_grad 0", in_place_square(2.1), torch.square, randn(8, 8))

    def test_an_entry_that_names_no_tensor_is_refused(self):
        for entry in (1, 2, -1, "x", True, torch.ones(2)):
            with self.subTest(entry), self.assertRaisesRegex(goldens.GoldenError, r"Choose from \[0, 'upstream'"):
                assert_matches(torch.mul, torch.mul, (randn(8), 2.0), scratch=[entry])

    def test_only_a_graphs_own_pool_belongs_to_it(self):
        segments = [{"address": 1000 * pool, "total_size": 100, "segment_pool_id": (0, pool)} for pool in (0, 1)]
        with mock.patch.object(torch.cuda, "memory_snapshot", return_value=segments):
            self.assertEqual([owned_by_cuda_graph(address) for address in (50, 1050, 1100)], [False, True, False])
