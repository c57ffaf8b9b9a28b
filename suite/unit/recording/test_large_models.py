"""What recording a large model says and leaves out, and what an interruption leaves behind."""

import importlib.util
import io
import itertools
import time
import unittest
from contextlib import redirect_stderr
from dataclasses import replace
from unittest import mock

import torch
from torch import nn

import goldens
from goldens.base.errors import ImpossibleLane
from suite.unit.support.cases import CoreTest, Wired, scaled_gradient
from suite.unit.support.lean import all_large

BF16 = torch.bfloat16


def net():
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 16))


def case_of(model=net, **options):
    return goldens.Case("Net", model, lambda: torch.randn(8, 16), **options)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def room_for_half_precision_only():
    return mock.patch("goldens.run.lean.sizes.machine_memory", return_value=6000)


class RoomTest(CoreTest):
    def test_a_lane_that_does_not_fit_is_left_out_before_any_run(self):
        said, at_first_run = io.StringIO(), []

        def model():
            made = net()
            made.register_forward_hook(lambda *_: at_first_run.append(said.getvalue()))
            return made

        with all_large(), room_for_half_precision_only(), redirect_stderr(said):
            golden = self.record(case_of(model), None)
            self.assertEqual(goldens.record(case_of(model), self.path).status, "unchanged")
        self.assertRegex(at_first_run[0], "^Net: the fp32 lane is left out, since it does not fit in memory: it needs")
        self.assertEqual((golden.truth, golden.precisions), ("fp64", ["fp64", "fp16", "bf16"]))
        self.assertIn("no fp32 lane: it does not fit", str(self.recording))
        with all_large():
            self.passes(case_of(), [torch.float64, BF16])
            with self.assertRaisesRegex(ImpossibleLane, "where it was recorded, it does not fit"):
                goldens.check(case_of(), self.path)
            self.assertIn("fp32", self.record(case_of(), None).precisions)

    def test_a_lane_that_was_asked_for_or_recorded_is_an_error_where_it_does_not_fit(self):
        with (
            all_large(),
            room_for_half_precision_only(),
            self.assertRaisesRegex(goldens.GoldenError, "Leave torch.float32 out"),
        ):
            self.record(case_of(), [torch.float32])
        self.record(case_of(), None)
        with (
            all_large(),
            room_for_half_precision_only(),
            self.assertRaisesRegex(goldens.GoldenError, "does not fit") as raised,
        ):
            goldens.check(case_of(), self.path)
        self.assertNotIsInstance(raised.exception, ImpossibleLane)


class BalanceTest(CoreTest):
    def test_a_small_output_gets_about_the_factor_that_separate_runs_give(self):
        def outputs(m, x):
            y = m.net(x)
            return {"all": y, "mean": y.square().mean()}

        case = case_of(lambda: Wired(outputs, net=net()))
        plain = self.record(case).rules.upstream["mean"]
        with all_large():
            lean = self.record(case, force=True).rules.upstream["mean"]
        self.assertGreater(plain, 1)
        self.assertIn(lean / plain, (0.5, 1, 2))


class BackwardTest(CoreTest):
    def test_recording_remarks_on_a_wrong_backward_pass_only(self):
        def case_with(between):
            return case_of(lambda: Wired(lambda m, x: m.last(between(m.net(x))), net=net(), last=nn.Linear(16, 5000)))

        with all_large(), mock.patch("goldens.run.lean.sources._CPU_BLOCK", 30_001):
            self.record(case_with(torch.clone))
            self.assertNotIn("does not agree", str(self.recording))
            self.path.unlink()
            self.record(case_with(lambda y: scaled_gradient(y, 2)))
            self.assertIn("does not agree", str(self.recording))


class ProgressTest(CoreTest):
    def shown(self, stream, quiet_seconds):
        def slow():
            time.sleep(0.02)
            return net()

        with (
            redirect_stderr(stream),
            mock.patch("goldens.base.progress.QUIET_SECONDS", quiet_seconds),
            mock.patch("goldens.base.progress._TICK_SECONDS", 0.005),
        ):
            self.record(case_of(slow), [BF16], force=True)
            self.verdict("ok", case_of(slow), BF16)
        return stream.getvalue()

    def test_a_terminal_sees_the_case_the_lane_and_the_time_left(self):
        shown = self.shown(Terminal(), 0.001)
        for lane in ("fp64", "bf16"):
            self.assertRegex(shown, rf"Net \[cpu {lane}\]: +\d+%.*\d\d:\d\d left")
        self.assertEqual(shown.rstrip("\r").rpartition("\r")[2].strip(), "")

    def test_short_work_and_a_log_file_see_nothing(self):
        self.assertEqual((self.shown(Terminal(), 3600), self.shown(io.StringIO(), 0.001)), ("", ""))

    def test_ctrl_c_in_any_run_leaves_the_golden_and_the_model_as_they_were(self):
        held = net()
        case = case_of(lambda: held, weights="keep", dtypes=[BF16])
        self.record(case, None)
        before = self.path.read_bytes(), [(p, p.detach().clone()) for p in held.parameters()]
        for last in itertools.count(0, 3):
            calls = itertools.count()

            def interrupt(*_, calls=calls, last=last):
                if next(calls) == last:
                    raise KeyboardInterrupt

            with held[2].register_forward_hook(interrupt), all_large(), redirect_stderr(Terminal()):
                try:
                    goldens.record(replace(case, seed=1), self.path)
                except KeyboardInterrupt:
                    pass
                else:
                    break
            self.assertEqual((self.path.read_bytes(), list(self.path.parent.iterdir())), (before[0], [self.path]))
            for now, (was, values) in zip(held.parameters(), before[1], strict=True):
                self.assertTrue(now is was and type(now) is nn.Parameter and torch.equal(now, values))
        self.assertGreater(last, 10)


class PlacementTest(CoreTest):
    def test_a_seeded_model_may_be_built_on_the_meta_device(self):
        def on_meta(build=net):
            with torch.device("meta"):
                return build()

        self.record(case_of(weights="seeded"))
        self.passes(case_of(on_meta, weights="seeded"))
        with all_large():
            self.passes(case_of(on_meta, weights="seeded"))
        with self.assertRaisesRegex(goldens.GoldenError, "'running_mean' has no values yet"):
            goldens.check(case_of(lambda: on_meta(lambda: nn.BatchNorm1d(16)), weights="seeded"), self.path)

    @unittest.skipUnless(all(map(importlib.util.find_spec, ["accelerate", "transformers"])), "it needs accelerate")
    def test_a_device_map_keeps_its_weights_on_disk(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        folder, lanes, loaded = self.path.parent / "checkpoint", [torch.float64, torch.float32, BF16], []
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 50}
        LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)).save_pretrained(folder)
        places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")

        def case_with(factor):
            def model():
                made = LlamaForCausalLM.from_pretrained(folder, device_map=places | {"model.layers": "disk"})
                first, second = made.model.layers
                second.register_forward_hook(lambda *_: loaded.append(not first.mlp.up_proj.weight.is_meta))
                second.mlp.register_forward_hook(lambda _, x, y: y * factor(y))
                return made

            return goldens.Case("Llama", model, lambda: torch.randint(50, (2, 8)), gradients="none")

        with all_large(), redirect_stderr(io.StringIO()):
            self.assertEqual(self.record(case_with(lambda y: 1), lanes).truth, "fp64")
            self.assertIn("kept 18 weights where device_map put them", str(self.recording))
            self.passes(case_with(lambda y: 1), lanes)
            self.assertEqual(self.verdict("math", case_with(lambda y: 1.1)).culprit, "model.layers.1.mlp")
            in_bf16 = case_with(lambda y: 1.02 if y.dtype is BF16 else 1)
            self.assertEqual(self.verdict("precision", in_bf16, BF16).culprit, "model.layers.1.mlp")
        self.assertEqual(set(loaded), {False})
