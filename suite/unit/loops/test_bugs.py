"""A loop's bugs are caught at their step and stage, and its equal forms pass."""

import tempfile
import unittest
import warnings
from dataclasses import replace
from pathlib import Path

import torch

import goldens
from suite.unit.support.loops import BUGS, EQUAL_FORMS, OWN_AUTOCAST, PLAIN, WITH_DROPOUT, Recipe, with_bug

ALL = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class LoopTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.paths = {}
        for right in {bug.right for bug in BUGS.values()}:
            cls.paths[right] = Path(scratch.name, f"{len(cls.paths)}.h5")
            dtypes = ALL if right == PLAIN else {bug.dtype for bug in BUGS.values() if bug.right == right}
            goldens.record(right.case(), cls.paths[right], dtypes)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            cls.results = {
                name: goldens.check(with_bug(name).case(), cls.paths[bug.right], dtype=bug.dtype)
                for name, bug in BUGS.items()
            }

    def held_to(self, right, form, dtype=torch.float32):
        return goldens.check(form.case("Form", same_as=right.case()), self.paths[right], dtype=dtype)

    def test_each_bug_is_caught_at_its_step_and_stage(self):
        for name, bug in BUGS.items():
            with self.subTest(name):
                result = self.results[name]
                self.assertFalse(result.ok)
                self.assertEqual((result.step, result.stage), (bug.step, bug.stage), result)
                self.assertLessEqual(len(str(result).splitlines()), 25)

    def test_a_module_and_a_line_are_named_only_where_the_model_is_at_fault(self):
        for name, bug in BUGS.items():
            with self.subTest(name):
                result = self.results[name]
                self.assertEqual(result.culprit, bug.culprit, result)
                self.assertEqual("loops.py:" in (result.location or ""), bug.culprit is not None, result)

    def test_a_failure_says_what_changed(self):
        for name, words in {
            "a schedule off by one": "lr of group 0 is 0.00666667, was 0.00333333",
            "decay on norms": "weight_decay of norm.bias, norm.weight (in group 0) is 0.1, was 0",
            "a repeated batch": "the model received the batch of step 1 again",
            "a weight is left out of the optimiser": "the optimiser no longer gets gradients for head.bias",
            "clipping before unscaling": "the only difference is a factor of 0.00097",
            "autocast is off": "no longer runs under autocast",
        }.items():
            with self.subTest(name):
                self.assertIn(words, str(self.results[name]))

    def test_equal_forms_pass_in_every_lane(self):
        for name, form in EQUAL_FORMS.items():
            for dtype in ALL:
                with self.subTest(name, dtype=dtype):
                    result = self.held_to(PLAIN, form, dtype)
                    self.assertTrue(result.ok, result)
                    self.assertEqual(result.blind, 0)
                    self.assertGreater(len(result.findings), 100)

    def test_resuming_and_checkpointing_draw_the_same_dropout_masks(self):
        result = self.held_to(WITH_DROPOUT, replace(WITH_DROPOUT, resumes=True, checkpointing=True))
        self.assertTrue(result.ok, result)

    def test_a_bug_in_another_form_is_placed_too(self):
        result = self.held_to(PLAIN, Recipe("a mean of means", micro_batches=4, optimiser="fused"))
        self.assertEqual((result.step, result.stage, result.culprit), (0, "gradients", None), result)
        self.assertIn("It is held to the golden of Loop", str(result))

    def test_a_loop_with_its_own_autocast_passes(self):
        result = goldens.check(OWN_AUTOCAST.case(), self.paths[OWN_AUTOCAST], dtype=torch.bfloat16)
        self.assertTrue(result.ok, result)

    def test_a_loop_that_stops_early_or_takes_no_step_fails(self):
        for steps in (4, 0):

            def loop(model, lane, steps=steps):
                return (value for _, value in zip(range(steps), PLAIN.loop(model, lane), strict=False))

            for same_as in (None, PLAIN.case()):
                with self.subTest(steps=steps, same_as=bool(same_as)):
                    result = goldens.check(replace(PLAIN.case(same_as=same_as), loop=loop), self.paths[PLAIN])
                    self.assertEqual((result.ok, result.step), (False, steps))
                    self.assertIn(f"the loop takes {steps} optimiser steps, was 6", str(result))
