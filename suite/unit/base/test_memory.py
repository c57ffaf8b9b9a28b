"""A run puts off garbage collection, and leaves the collector as it found it."""

import gc
import weakref

import torch
from torch import nn

import goldens
from suite.unit.support.cases import CoreTest, applied


class Collection(CoreTest):
    def setUp(self):
        super().setUp()
        self.addCleanup(gc.set_threshold, *gc.get_threshold())
        self.addCleanup(gc.enable)

    def test_a_model_that_holds_a_cycle_is_freed_before_the_next_is_built(self):
        built, alive = [], []

        def model():
            alive.append(sum(each() is not None for each in built))
            layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(30)))
            layers.itself = [layers]
            built.append(weakref.ref(layers))
            return layers

        self.record(goldens.Case("Cycle", model, lambda: torch.randn(8, 4)))
        self.assertEqual(set(alive), {0})

    def test_the_settings_come_back_even_if_the_model_raises(self):
        self.record(applied(torch.tanh))
        gc.set_threshold(123, 7, 5)
        before = gc.get_threshold()
        self.passes(applied(torch.tanh))
        with self.assertRaises(goldens.GoldenError):
            self.passes(applied(lambda x: 1 / 0))
        self.assertEqual(gc.get_threshold(), before)

    def test_nothing_is_collected_while_the_user_has_turned_that_off(self):
        self.record(applied(torch.tanh))
        collections = []
        gc.disable()
        gc.callbacks.append(lambda phase, info: collections.append(phase))
        self.addCleanup(gc.callbacks.pop)
        self.passes(applied(torch.tanh))
        self.assertEqual(collections, [])
