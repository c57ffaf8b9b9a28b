"""Inputs reach the model with their offsets, strides and shared memory."""

import random
import unittest
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from goldens.run.state import layouts
from suite.unit.support.cases import CoreTest, Wired, lossy
from suite.unit.support.folders import small_case

VIEWS = [
    lambda base: base,
    lambda base: base[2:],
    lambda base: base[:, 1::2],
    lambda base: base.T[3],
    lambda base: base[1:2].expand(5, -1),
    lambda base: base.flatten().unfold(0, 4, 3),
]


def layout(tensor):
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class Copies(unittest.TestCase):
    def test_random_views_keep_their_layouts_their_sharing_and_their_gradients(self):
        for seed in range(40):
            choose, base = random.Random(seed), torch.arange(48.0).view(6, 8)
            views = choose.sample(VIEWS, choose.randint(1, 3))
            given = {str(index): view(base) for index, view in enumerate(views)}
            leaves = layouts.converted(given, lambda name, tensor: tensor.double())
            copies = layouts.copied({name: leaf.requires_grad_() for name, leaf in leaves.items()})
            for name, tensor in given.items():
                self.assertEqual((layout(copies[name]), copies[name].tolist()), (layout(tensor), tensor.tolist()), seed)
            self.assertEqual(len({copy.untyped_storage() for copy in copies.values()}), 1)
            sum(copy.square().sum() for copy in copies.values()).backward()
            whole = base.clone().requires_grad_()
            sum(view(whole).square().sum() for view in views).backward()
            self.assertEqual([leaf.grad.tolist() for leaf in leaves.values()], [v(whole.grad).tolist() for v in views])
            self.assertEqual(base.flatten().tolist(), list(range(48)))

    def test_a_batch_of_a_large_dataset_does_not_copy_the_dataset(self):
        batch = torch.empty(2**25, dtype=torch.uint8)[2**24 + 3 :][:16].fill_(7)
        (copy,) = layouts.copied({"x": batch}).values()
        self.assertEqual((copy.tolist(), copy.storage_offset() % 4096), ([7] * 16, 3))
        self.assertLess(copy.untyped_storage().nbytes(), 2**22)


class InALane(CoreTest):
    def test_a_kernel_that_forgets_an_offset_or_a_broadcast_fails(self):
        def case(view, read):
            return small_case(lambda: lambda x: read(x).sin(), lambda: view(torch.randn(6, 8)))

        def from_the_start(x):
            return x.as_strided(x.shape, x.stride(), 0)

        def as_contiguous(x):
            return x.as_strided(x.shape, (8, 1))

        for view, wrong in ((VIEWS[1], from_the_start), (VIEWS[4], as_contiguous)):
            self.record(case(view, torch.clone), None, force=True)
            self.passes(case(view, torch.clone), (torch.float32, torch.float16))
            self.verdict("math", case(view, wrong))

    def test_a_write_shows_through_an_input_that_shares_its_memory(self):
        def case(late):
            def shift(target, source):
                early = source.clone()
                target.neg_()
                return source.clone() if late else early

            return small_case(lambda: shift, lambda: (lambda x: (x[:3], x[2:]))(torch.randn(5, 8)))

        self.record(case(False), None)
        self.passes(case(False), (torch.float32, torch.bfloat16))
        self.verdict("math", case(True))


class Objects(CoreTest):
    def test_arrays_floats_and_private_tensors_of_an_output_are_judged(self):
        def case(**factors):
            def run(x):
                parts = {"array": np.arange(3.0), "number": 0.5, "_tensor": x.cos()}
                return SimpleNamespace(x=x.sin(), **{name: v * factors.get(name, 1) for name, v in parts.items()})

            return small_case(lambda: run)

        self.record(case())
        for name in ("array", "number", "_tensor"):
            self.verdict("math", case(**{name: 1.5}))

    def test_the_private_tensors_of_an_input_are_cast(self):
        def inputs():
            batch = SimpleNamespace(_x=torch.randn(4, 8))
            batch._owner = batch
            return batch

        def case(last):
            return small_case(lambda: Wired(lambda m, batch: last(m.layer(batch._x)), layer=nn.Linear(8, 8)), inputs)

        self.assertIn("fp16", self.record(case(torch.clone), None).precisions)
        self.verdict("precision", case(lossy), torch.float16)
