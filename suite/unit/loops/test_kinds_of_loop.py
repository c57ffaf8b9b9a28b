"""Loops that do more than step one optimiser, and loops that cannot be recorded."""

import copy
import itertools
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import goldens
from suite.unit.support.cases import CoreTest
from suite.unit.support.review import Lambda

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def loss_of(model, x):
    return (model(x) - x.sum(-1, keepdim=True)).square().mean()


def plain(model, lr=0.01, steps=3, loss_of=loss_of, optimiser=torch.optim.Adam):
    optimizer = optimiser(model.parameters(), lr=lr)
    for x in torch.randn(steps, 8, 4):
        optimizer.zero_grad()
        loss = loss_of(model, x)
        loss.backward()
        optimizer.step()
        yield {"loss": loss.item()}


def case(loop, model=net, **arguments):
    return goldens.Case("Loop", model, loop=partial(loop, **arguments))


class KindsOfLoopTest(CoreTest):
    def holds(self, right, dtypes=(FP32,)):
        self.assertEqual(self.record(right, dtypes).truth, "fp64")
        self.passes(right, dtypes)

    def fails(self, wrong, step, stage, words, dtype=FP32):
        result = goldens.check(wrong, self.path, dtype=dtype)
        self.assertEqual((result.ok, result.step, result.stage, result.culprit), (False, step, stage, None), result)
        self.assertIn(words, str(result))

    def test_two_optimisers_that_take_turns(self):
        def loop(model, clears=True):
            makes, judges = torch.optim.Adam(model["maker"].parameters()), torch.optim.SGD(model["judge"].parameters())
            for real in torch.randn(2, 8, 4):
                fake = model["maker"](torch.randn(8, 2))
                if clears:
                    judges.zero_grad()
                (F.softplus(model["judge"](fake.detach())) + F.softplus(-model["judge"](real))).mean().backward()
                judges.step()
                makes.zero_grad()
                F.softplus(-model["judge"](fake)).mean().backward()
                makes.step()

        def model():
            return nn.ModuleDict({"maker": nn.Linear(2, 4), "judge": net()})

        self.holds(case(loop, model), [FP32, BF16])
        self.fails(case(loop, model, clears=False), 2, "gradients", "other gradients for judge.")

    def test_sparse_gradients_and_two_optimisers_in_one_step(self):
        def loop(model, lr=0.01):
            both = torch.optim.Adam(model[1].parameters()), torch.optim.SparseAdam(model[0].parameters(), lr)
            for tokens in torch.randint(20, (3, 6)):
                model.zero_grad()
                model(tokens).square().mean().backward()
                for optimizer in both:
                    optimizer.step()

        def model():
            return nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Linear(4, 2))

        self.holds(case(loop, model))
        self.assertIn("3 optimiser steps of 3 weights", str(self.recording))
        self.fails(case(loop, model, lr=0.005), 0, "hyperparameters", "lr of group 0 of SparseAdam is 0.005, was 0.01")

    def test_a_closure_that_is_called_several_times(self):
        def loop(model, clears=True):
            optimizer, x = torch.optim.LBFGS(model.parameters(), lr=0.3, max_iter=3), torch.randn(16, 4)

            def closure():
                if clears:
                    optimizer.zero_grad()
                loss = loss_of(model, x)
                loss.backward()
                return loss

            for _ in range(2):
                yield optimizer.step(closure)

        self.holds(case(loop))
        self.assertIn("2 optimiser steps", str(self.recording))
        self.fails(case(loop, clears=False), 0, "update", "another update")

    def test_frozen_weights_and_weights_with_no_gradient(self):
        def loop(model, freezes=True):
            model["used"][0].requires_grad_(not freezes)
            return plain(model, loss_of=lambda model, x: loss_of(model["used"], x), optimiser=torch.optim.AdamW)

        def model():
            return nn.ModuleDict({"used": net(), "unused": nn.Linear(2, 2)})

        self.holds(case(loop, model))
        self.assertIn("3 optimiser steps of 2 weights", str(self.recording))
        self.fails(case(loop, model, freezes=False), 0, "gradients", "now gets gradients for used.0.weight")

    def test_the_model_is_blamed_for_its_buffers_and_for_a_gradient_that_it_cuts_off(self):
        def model(momentum=0.1, function=lambda self, x: x.tanh()):
            norm = nn.BatchNorm1d(8, momentum=momentum)
            return nn.Sequential(nn.Linear(4, 8, bias=False), norm, Lambda(function), nn.Linear(8, 1))

        self.holds(case(plain, model))
        result = goldens.check(case(plain, partial(model, momentum=0.2)), self.path)
        self.assertEqual((result.step, result.stage, result.culprit), (0, "after step", "1"), result)
        result = goldens.check(case(plain, partial(model, function=lambda self, x: x.tanh().detach())), self.path)
        self.assertEqual((result.step, result.stage, result.operation), (0, "backward", "detach"), result)

    def test_a_scaler_with_dropout_and_a_step_that_it_skips(self):
        def loop(model, fused=False, waits=True, overflows_at=1):
            optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.01, fused=fused), torch.amp.GradScaler("cpu")
            for step, x in enumerate(torch.randn(3, 8, 4)):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, x) * (np.inf if step == overflows_at else 1)).backward()
                scale = scaler.get_scale()
                scaler.step(optimizer)
                scaler.update()
                if scaler.get_scale() >= scale or not waits:
                    optimizer.param_groups[0]["lr"] /= 2

        scaled = partial(case, loop, lambda: nn.Sequential(nn.Dropout(0.2), net()))
        self.holds(scaled(), [FP32, FP16])
        self.assertIn("the scaler skips at step 1", str(self.recording))
        self.assertIn("in fp16, the scaler overflowed at step 0", str(self.recording))
        self.passes(scaled(fused=True), [FP32, FP16])
        self.fails(scaled(waits=False), 2, "hyperparameters", "lr of group 0 is 0.0025, was 0.005", FP16)
        self.fails(scaled(overflows_at=None), 1, "gradients", "no longer skips")

    def test_a_teacher_that_is_a_copy_of_the_model(self):
        def loop(model, each_micro_batch=False):
            teacher, optimizer = copy.deepcopy(model).eval(), torch.optim.Adam(model.parameters(), 0.01)

            def average():
                for own, students in zip(teacher.parameters(), model.parameters(), strict=True):
                    own.data.lerp_(students.data, 0.1)

            for batch in torch.randn(3, 2, 8, 4):
                optimizer.zero_grad()
                for x in batch:
                    with torch.no_grad():
                        target = teacher(x)
                    (model(x) - target - 1).square().mean().backward()
                    if each_micro_batch:
                        average()
                optimizer.step()
                if not each_micro_batch:
                    average()

        self.holds(case(loop))
        self.fails(case(loop, each_micro_batch=True), 0, "after step", "a copy of the model, such as a teacher")

    def test_state_that_is_spoilt_beyond_the_sketched_part_shows_in_the_next_update(self):
        def loop(model, spoils=False):
            optimizer = torch.optim.Adam(model.parameters())
            for x in torch.randn(2, 4, 256):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
                optimizer.state[model.weight]["exp_avg"][-1] *= not spoils

        wide = partial(case, loop, lambda: nn.Linear(256, 257))
        self.holds(wide())
        self.fails(wide(spoils=True), 1, "update", "another update to weight")

    def test_a_checkpoint_that_is_read_from_bytes_keeps_the_truth_in_fp64(self):
        def loop(model):
            for weight in model.parameters():
                stored = torch.frombuffer(bytearray(weight.detach().numpy().tobytes()), dtype=torch.uint8)
                weight.data.copy_(stored.view(weight.dtype).view_as(weight))
            return plain(model)

        self.holds(case(loop))

    def test_half_lanes_keep_fp32_weights_and_compute_in_half(self):
        seen = {}

        def loop(model, lane):
            def note(module, args, output):
                seen[lane.precision] = model.training, module.weight.dtype, output.dtype, lane.dtype

            model[0].register_forward_hook(note)
            return plain(model)

        self.holds(goldens.Case("Loop", lambda: net().eval(), loop=loop), [FP32, FP16, BF16])
        wide = {"fp64": (True, *[torch.float64] * 3), "fp32": (True, FP32, FP32, FP32)}
        self.assertEqual(seen, wide | {"fp16": (True, FP32, FP16, FP16), "bf16": (True, FP32, BF16, BF16)})

    def test_recording_advises_own_autocast(self):
        def loop(model, lane):
            def mixed(model, x):
                with torch.autocast("cpu", lane.dtype, enabled=lane.half):
                    return loss_of(model, x)

            return plain(model, loss_of=mixed)

        self.record(goldens.Case("Loop", net, loop=loop), [BF16])
        self.assertIn("declare own_autocast=True", str(self.recording))

    def test_recording_says_from_which_step_rounding_hides_everything(self):
        chaotic = {"steps": 12, "optimiser": torch.optim.SGD, "loss_of": lambda model, x: (5 * model(x)).sin().mean()}
        self.holds(case(plain, lr=1.0, **chaotic))
        self.assertRegex(str(self.recording), r"fp32 judges nothing from step [1-9]")
        self.fails(case(plain, lr=1.001, **chaotic), 0, "hyperparameters", "fp32 judges nothing from step")


class RefusalTest(CoreTest):
    def refuses(self, words, case, dtypes=(FP32,)):
        with self.assertRaisesRegex(goldens.GoldenError, words):
            self.record(case, dtypes)
        self.assertFalse(self.path.exists())

    def test_a_loop_that_would_protect_nothing(self):
        self.refuses("took no optimiser step", case(lambda model: loss_of(model, torch.randn(8, 4)).backward()))
        self.refuses("took no optimiser step", case(lambda model: torch.optim.SGD(model.parameters()).step()))
        self.refuses("no optimiser step changed a weight", case(plain, lr=0.0))
        self.refuses("holds NaN", case(plain, loss_of=lambda model, x: loss_of(model, x) * np.nan))

    def test_a_loop_that_keeps_state_between_runs(self):
        counter = itertools.count(1)
        self.refuses("two runs give different values", case(lambda model: plain(model, 0.01 * next(counter))))

    def test_a_half_lane_that_never_uses_autocast(self):
        self.refuses("never calls a module", goldens.Case("Loop", net, loop=plain, own_autocast=True), [BF16])

    def test_a_loop_or_a_model_of_the_wrong_form(self):
        self.refuses(r"loop\(\) takes \(\)\. Write loop\(self, model\)", goldens.Case("Loop", net, loop=lambda: None))
        self.refuses(r"model\(\) must return one", case(plain, lambda: net().forward))

    def test_options_that_a_loop_has_no_use_for(self):
        for words, options in {
            "own_autocast=True": {"autocast": True},
            "makes its own batches": {"inputs": tuple},
            "use same_as=": {"reference": net},
            "a training loop to a loop": {"same_as": goldens.Case("Model", net, tuple)},
        }.items():
            with self.subTest(words), self.assertRaisesRegex(goldens.GoldenError, words):
                goldens.Case("Loop", net, loop=plain, **options)

    def test_a_loop_that_raises_leaves_no_hook_behind(self):
        def loop(model):
            next(plain(model))
            model(torch.randn(2, 5))

        before = torch.amp.GradScaler.step
        self.refuses(r"loop\(\) in cpu fp32 raised RuntimeError", case(loop))
        self.assertIs(torch.amp.GradScaler.step, before)
        self.record(case(plain), [FP32])
        self.assertIn("3 optimiser steps", str(self.recording))
